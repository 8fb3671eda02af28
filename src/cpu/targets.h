// The instruction sets that Highway compiles each kernel for. A kernel's file includes this first,
// sets HWY_TARGET_INCLUDE to its own name and includes hwy/foreach_target.h.
#pragma once

#include <array>
#include <vector>

#include "cpu/kernels.h"

// The one list of them, the widest first: Highway's target, `function` as it is compiled for that
// target, the back end's name, and whether this CPU has the very features that Highway names to
// the compiler. A sanitizer's build defines SEQFUSE_ONE_TARGET, to compile only for the CPU that
// -march names.
#if defined(SEQFUSE_ONE_TARGET)
#define SEQFUSE_TARGETS(ROW, function) \
  ROW(HWY_STATIC_TARGET, HWY_STATIC_DISPATCH(function), "native", true)
#elif defined(__x86_64__)
#define SEQFUSE_TARGETS(ROW, function)                                           \
  ROW(HWY_AVX3, N_AVX3::function, "avx512", ThisCpu().Runs(HWY_TARGET_STR_AVX3)) \
  ROW(HWY_AVX2, N_AVX2::function, "avx2", ThisCpu().Runs(HWY_TARGET_STR_AVX2))   \
  ROW(HWY_SSE4, N_SSE4::function, "sse4", ThisCpu().Runs(HWY_TARGET_STR_SSE4))
#else
#define SEQFUSE_TARGETS(ROW, function) \
  ROW(HWY_STATIC_TARGET, HWY_STATIC_DISPATCH(function), "neon", true)
#endif

#if defined(__x86_64__) && !defined(SEQFUSE_ONE_TARGET)
#define HWY_WANT_SSE4 1
#define HWY_DISABLE_PCLMUL_AES  // No kernel uses them.
#define HWY_COMPILE_ALL_ATTAINABLE
#define SEQFUSE_TARGET_BIT(target, ...) | (target)
#define HWY_DISABLED_TARGETS (~(0 SEQFUSE_TARGETS(SEQFUSE_TARGET_BIT, )))
#else
// The kernels keep vectors in arrays, which SVE's cannot be in. The bits below HWY_AVX3 are its
// later variants.
#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | (HWY_AVX3 - 1))
#endif

#define SEQFUSE_TARGET_ADDRESS(target, function, ...) &(function),
#define SEQFUSE_ON_EACH_TARGET(function) SEQFUSE_TARGETS(SEQFUSE_TARGET_ADDRESS, function)

// Makes `kernel` the operator's tuned implementation. The other arguments are its Abilities.
#define SEQFUSE_EXPORT(Op, kernel, ...)                                        \
  template <>                                                                  \
  std::vector<seqfuse::Implementation> seqfuse::cpu::Implementations<Op>() {   \
    return OnEachBackend<Op>({SEQFUSE_ON_EACH_TARGET(kernel)}, {__VA_ARGS__}); \
  }

namespace seqfuse::cpu {

template <class Op>
std::vector<Implementation> OnEachBackend(std::initializer_list<Kernel<Op>> kernels,
                                          const Abilities& abilities) {
  std::vector<Implementation> implementations;
  for (const Kernel<Op> kernel : kernels) {
    implementations.push_back(Implement<Op>(Backends()[implementations.size()], kernel, abilities));
  }
  return implementations;
}

}  // namespace seqfuse::cpu
