// Whether this CPU has all that Highway compiles a target with. Asking Highway itself would mean
// linking its library.
#pragma once

namespace seqfuse::cpu {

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
