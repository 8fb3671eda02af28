// The int8 microkernel of AVX2 and AVX-512 without VNNI.
//
// vpmaddubsw multiplies unsigned bytes by signed ones, and adds neighbours in 16 bits, where it
// saturates. So the weight's sign is moved to the activation: two products of at most 127^2 fit.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/int8_madd.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/stream-inl.h"

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

struct SignedMadd : Int8WithoutDot {
  static HWY_INLINE Vec MulAdd(Vec left, Vec right, Vec sums) {
    const hn::Repartition<int8_t, FloatTag> bytes;
    const hn::RebindToSigned<FloatTag> words;
    const auto a = hn::BitCast(bytes, left), b = hn::BitCast(bytes, right);
    const auto size = hn::Abs(b);
#if HWY_TARGET == HWY_AVX3
    const auto signed_a = hn::IfThenElse(b < hn::Zero(bytes), hn::Neg(a), a);
    const auto pairs = _mm512_maddubs_epi16(size.raw, signed_a.raw);
    hn::Vec<decltype(words)> quads = {_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))};
#else
    const auto pairs = _mm256_maddubs_epi16(size.raw, _mm256_sign_epi8(a.raw, b.raw));
    hn::Vec<decltype(words)> quads = {_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))};
#endif
    // Named, or GCC regroups the additions of an unrolled loop and runs out of registers.
    asm("vpaddd %1, %0, %0" : "+v"(sums.raw) : "v"(quads.raw));
    return sums;
  }
};

constinit const Microkernel kInt8Madd = Int8Microkernel<SignedMadd>();

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
