#include "platform/instruction_sets.h"

#include <cstdlib>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

namespace seqfuse::cpu {
namespace {

int DetectDotProducts() {
#if defined(__x86_64__)
  if (!HasAvx2()) return kNoDots;
  unsigned extended = 0, ignored = 0;  // Older compilers have no name for AVX-VNNI.
  __get_cpuid_count(7, 1, &extended, &ignored, &ignored, &ignored);
  // Intel's cores have the bfloat16 one too, but take longer over it than over two multiply-adds.
  return (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd") ? kBFloat16Dot : 0) |
         (__builtin_cpu_supports("avx512vnni") ? kInt8Dot512 : 0) |
         ((extended & 1U << 4) != 0 ? kInt8Dot256 : 0);
#else
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? kInt8Dot128 : kNoDots;
#endif
}

}  // namespace

DotProducts& UsableDotProducts() {
  static DotProducts usable = [] {
    const char* refusal = std::getenv("SEQFUSE_NO_DOT_PRODUCTS");
    if (refusal != nullptr && std::string_view(refusal) == "1") return kNoDots;
    return static_cast<DotProducts>(DetectDotProducts());
  }();
  return usable;
}

}  // namespace seqfuse::cpu
