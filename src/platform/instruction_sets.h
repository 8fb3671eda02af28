// What this CPU can run.
#pragma once

#include <cstdint>
#include <string_view>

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

#if defined(__x86_64__)
// What an x86 CPU says of itself. Asking Highway would mean linking its library.
struct Cpu {
  // CPUID's words, by leaf and register, and XCR0: the registers that Linux saves.
  enum Word : uint8_t { kLeaf1Ecx, kLeaf1Edx, kLeaf7Ebx, kLeaf7Ecx, kLeaf7Sub1Eax, kXcr0, kWords };

  // Whether it runs all that a compiler may emit under `target(features)`, such as "avx2,fma".
  // False for a name that we do not know.
  bool Runs(std::string_view features) const;
  DotProducts dot_products() const;

  uint32_t words[kWords] = {};
  bool amd = false;
};

// Tests take features away from it, as a hypervisor may.
Cpu& ThisCpu();
#endif

}  // namespace seqfuse::cpu
