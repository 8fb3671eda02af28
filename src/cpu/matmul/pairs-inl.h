// AVX-512's bfloat16 dot product, and the pairs that it takes.
//
// The instruction is two fused multiply-adds, of the high halves and then of the low ones. So it
// gives the very bits of the float32 product of the rounded operands. A pair has the earlier depth
// in its high half, and an odd depth ends in a zero.
#if defined(SEQFUSE_CPU_PAIRS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_PAIRS_INL_H_
#undef SEQFUSE_CPU_PAIRS_INL_H_
#else
#define SEQFUSE_CPU_PAIRS_INL_H_
#endif

#include "cpu/matmul/stream-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

struct PairDot : DotDefaults {
  static constexpr int64_t kRunWords = PanelLines(Layout::kPairs, kDepthBlock);

  // Highway has it only from 1.2 on, and then only in a target that would double our code.
  static HWY_INLINE Vec MulAdd(Vec left, Vec right, Vec sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(left.raw), "v"(right.raw));
    return sums;
  }
};

// The 32 values of two vectors in order, each rounded to nearest even.
HWY_INLINE __m512i Rounded(Vec first, Vec second) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first.raw), "v"(second.raw));
  return halves;
}

// Pairs the neighbours among 32 steps of depth.
HWY_INLINE Vec PairedAlong(__m512i halves) {
  return Vec{_mm512_castsi512_ps(_mm512_maskz_rol_epi32(0xFFFF, halves, 16))};
}
HWY_INLINE Vec PairedAlong(Vec first, Vec second) { return PairedAlong(Rounded(first, second)); }

// Pairs two steps of depth in each lane.
HWY_INLINE Vec PairedAcross(Vec earlier, Vec later) {
  const hn::RebindToUnsigned<FloatTag> words;
  const auto places = hn::Iota(words, 0) * hn::Set(words, 0x10001) + hn::Set(words, 16);
  return Vec{_mm512_castsi512_ps(_mm512_permutexvar_epi16(places.raw, Rounded(earlier, later)))};
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
