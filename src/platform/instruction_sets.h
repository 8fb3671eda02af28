// What this CPU can run.
#pragma once

#include <cstdint>

namespace seqfuse::cpu {

// The dot products that microkernels use, beyond what their Highway target has. A set of bits.
enum DotProducts : uint8_t {
  kNoDots = 0,
  kBFloat16Dot = 1,  // AVX512-BF16, where it is faster than multiply-adds.
  kInt8Dot512 = 2,   // AVX512-VNNI
  kInt8Dot256 = 4,   // AVX-VNNI
  kInt8Dot128 = 8,   // NEON's
};

// SEQFUSE_NO_DOT_PRODUCTS=1 empties it, and tests do, to run as an older CPU would.
DotProducts& UsableDotProducts();
inline bool Has(DotProducts wanted) { return (UsableDotProducts() & wanted) == wanted; }

// Whether it has all that Highway compiles a target with. Asking Highway itself would mean linking
// its library.
#if defined(__x86_64__)
inline bool HasSse4() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul") &&
         __builtin_cpu_supports("aes");
}

inline bool HasAvx2() {
  return HasSse4() && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi2");
}

inline bool HasAvx512() {
  return HasAvx2() && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw");
}
#endif

}  // namespace seqfuse::cpu
