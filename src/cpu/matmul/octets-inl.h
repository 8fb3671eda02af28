// Decoding 4-bit weights, as base/int4_format.h lays down.
#if defined(SEQFUSE_CPU_OCTETS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_OCTETS_INL_H_
#undef SEQFUSE_CPU_OCTETS_INL_H_
#else
#define SEQFUSE_CPU_OCTETS_INL_H_
#endif

#include "base/int4_format.h"
#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// The first or the second vector of quads that a vector of octets stands for.
HWY_INLINE Vec QuadsIn(Vec octets, int which) {
  const hn::Repartition<int8_t, FloatTag> bytes;
  const auto words = hn::BitCast(hn::RebindToUnsigned<FloatTag>(), octets);
  const auto indices = hn::BitCast(bytes, which == 0 ? words : hn::ShiftRight<4>(words));
  return hn::BitCast(kFloats, hn::TableLookupBytes(hn::LoadDup128(bytes, kInt4Levels.data()),
                                                   indices & hn::Set(bytes, 15)));
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
