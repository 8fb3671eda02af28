// Highway, and what its oldest release that we build with, 1.0.3, lacks or gets wrong.
#if defined(SEQFUSE_CPU_HIGHWAY_GAPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_HIGHWAY_GAPS_INL_H_
#undef SEQFUSE_CPU_HIGHWAY_GAPS_INL_H_
#else
#define SEQFUSE_CPU_HIGHWAY_GAPS_INL_H_
#endif

#include <hwy/highway.h>

#include <cstdint>

#include "base/scalar.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Rounds to nearest even. Highway truncates before 1.2.
template <class Tag>
HWY_INLINE void StoreBFloat16(Tag, BFloat16* to, hn::Vec<Tag> v) {
  const hn::Rebind<uint32_t, Tag> words;
  const hn::Repartition<uint16_t, Tag> halves;
  const auto bits = hn::BitCast(words, v);
  const auto odd = hn::TestBit(bits, hn::Set(words, 0x10000));
  const auto rounded = bits + hn::IfThenElse(odd, hn::Set(words, 0x8000), hn::Set(words, 0x7FFF));
  const auto both = hn::BitCast(halves, hn::IfThenElse(hn::RebindMask(words, hn::Eq(v, v)), rounded,
                                                       hn::Set(words, 0x7FC00000)));
  hn::StoreU(hn::LowerHalf(hn::ConcatOdd(halves, both, both)), hn::Half<decltype(halves)>(),
             &to->bits);
}

// On SSE4, Highway's emulation of float16 has no infinities.

template <class Tag>
HWY_INLINE hn::Vec<Tag> LoadFloat16(Tag tag, const Float16* from) {
  if constexpr (HWY_TARGET == HWY_SSE4) {
    const float lanes[] = {Widen(from[0]), Widen(from[1]), Widen(from[2]), Widen(from[3])};
    return hn::LoadU(tag, lanes);
  } else {
    const hn::Rebind<hwy::float16_t, Tag> halves;
    return hn::PromoteTo(tag, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from)));
  }
}

template <class Tag>
HWY_INLINE void StoreFloat16(Tag tag, Float16* to, hn::Vec<Tag> v) {
  if constexpr (HWY_TARGET == HWY_SSE4) {
    float lanes[4];
    hn::StoreU(v, tag, lanes);
    for (int lane = 0; lane < 4; ++lane) to[lane] = ToFloat16(lanes[lane]);
  } else {
    const hn::Rebind<hwy::float16_t, Tag> halves;
    hn::StoreU(hn::DemoteTo(halves, v), halves, reinterpret_cast<hwy::float16_t*>(to));
  }
}

// The first `count` lanes, where the target has instructions for that. Highway's masked load may
// touch the other lanes' memory, so we name them.

inline constexpr bool kMasksFloats = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2;
inline constexpr bool kMasksNarrowLanes = HWY_TARGET == HWY_AVX3;

#if HWY_TARGET == HWY_AVX3
template <class Tag>
HWY_INLINE hn::Vec<Tag> LoadFirst(Tag tag, const float* from, int64_t count) {
  return hn::Vec<Tag>{_mm512_maskz_loadu_ps(hn::FirstN(tag, count).raw, from)};
}
template <class Tag>
HWY_INLINE void StoreFirst(Tag tag, float* to, int64_t count, hn::Vec<Tag> v) {
  _mm512_mask_storeu_ps(to, hn::FirstN(tag, count).raw, v.raw);
}

// `lanes` has 32 bytes.
template <class T>
HWY_INLINE void LoadFirstNarrow(const T* from, int64_t count, T* lanes) {
  _mm256_storeu_epi8(lanes, _mm256_maskz_loadu_epi8((1U << count * sizeof(T)) - 1, from));
}
HWY_INLINE void StoreFirstNarrow(const void* lanes, int64_t count, void* to) {
  _mm256_mask_storeu_epi16(to, (1U << count) - 1, _mm256_loadu_epi16(lanes));
}
#elif HWY_TARGET == HWY_AVX2
template <class Tag>
HWY_INLINE hn::Vec<Tag> LoadFirst(Tag tag, const float* from, int64_t count) {
  return hn::Vec<Tag>{_mm256_maskload_ps(from, _mm256_castps_si256(hn::FirstN(tag, count).raw))};
}
template <class Tag>
HWY_INLINE void StoreFirst(Tag tag, float* to, int64_t count, hn::Vec<Tag> v) {
  _mm256_maskstore_ps(to, _mm256_castps_si256(hn::FirstN(tag, count).raw), v.raw);
}
#endif

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
