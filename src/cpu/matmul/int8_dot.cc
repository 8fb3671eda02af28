// The int8 microkernel of CPUs that add four products of bytes to each 32-bit lane at once. Highway
// has these instructions only in late releases, and only in targets that would double our code.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/int8_dot.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/stream-inl.h"

#if HWY_TARGET != HWY_SSE4
HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

struct QuadDot : Int8Defaults {
  static constexpr bool kUnsignedLeft = HWY_ARCH_X86;

  static HWY_INLINE Vec MulAdd(Vec left, Vec right, Vec sums) {
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(left.raw), "v"(right.raw));
#elif HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(left.raw), "x"(right.raw));
#elif defined(__ARM_FEATURE_DOTPROD)
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums.raw) : "w"(left.raw), "w"(right.raw));
#else  // Only the assembler is told of it, so that the compiler uses nothing else from Armv8.2.
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums.raw)
        : "w"(left.raw), "w"(right.raw));
#endif
    return sums;
  }
};

constinit const Microkernel kInt8Dot = Int8Microkernel<QuadDot>(kLanes == 16  ? kInt8Dot512
                                                                : kLanes == 8 ? kInt8Dot256
                                                                              : kInt8Dot128);

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
