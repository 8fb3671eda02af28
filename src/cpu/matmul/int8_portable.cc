// The int8 microkernel for any other CPU, in Highway's own operations.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/int8_portable.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/stream-inl.h"

#if HWY_TARGET != HWY_AVX3 && HWY_TARGET != HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

struct WideningMultiply : Int8WithoutDot {
  // Two products of at most 127^2 fit in 16 bits.
  static HWY_INLINE Vec MulAdd(Vec left, Vec right, Vec sums) {
    const hn::Repartition<int16_t, FloatTag> halves;
    const hn::RebindToSigned<FloatTag> words;
    const auto a = hn::BitCast(halves, left), b = hn::BitCast(halves, right);
    const auto even =
        hn::ShiftRight<8>(hn::ShiftLeft<8>(a)) * hn::ShiftRight<8>(hn::ShiftLeft<8>(b));
    const auto pairs = hn::BitCast(words, even + hn::ShiftRight<8>(a) * hn::ShiftRight<8>(b));
    const auto quads = hn::ShiftRight<16>(hn::ShiftLeft<16>(pairs)) + hn::ShiftRight<16>(pairs);
    return hn::BitCast(kFloats, hn::BitCast(words, sums) + quads);
  }
};

constinit const Microkernel kInt8Portable = Int8Microkernel<WideningMultiply>();

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
