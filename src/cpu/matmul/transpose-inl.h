// Transposing in registers, for a right operand that is stored by columns.
#if defined(SEQFUSE_CPU_TRANSPOSE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_TRANSPOSE_INL_H_
#undef SEQFUSE_CPU_TRANSPOSE_INL_H_
#else
#define SEQFUSE_CPU_TRANSPOSE_INL_H_
#endif

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Four neighbouring elements from each of `lanes / 4` rows that lie `stride` apart.
template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> LoadQuads(Tag tag, const T* first, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return LoadAs(tag, first);
  } else {
    const hn::Half<Tag> half;
    constexpr int64_t kLowerQuads = hn::MaxLanes(hn::Half<Tag>()) / 4;
    return hn::Combine(tag, LoadQuads(half, first + kLowerQuads * stride, stride),
                       LoadQuads(half, first, stride));
  }
}

// Reads kLanes rows of 4 elements as 4 vectors, one for each of those elements. The loads place
// the 128-bit blocks, so that only the cheap shuffles within a block remain.
template <class T>
HWY_INLINE void LoadTransposed(const T* first, int64_t stride, Vec (&columns)[4]) {
  Vec rows[4];
  for (int row = 0; row < 4; ++row)
    rows[row] = LoadQuads(kFloats, first + row * stride, 4 * stride);
  const Vec low02 = hn::InterleaveLower(kFloats, rows[0], rows[2]);
  const Vec low13 = hn::InterleaveLower(kFloats, rows[1], rows[3]);
  const Vec high02 = hn::InterleaveUpper(kFloats, rows[0], rows[2]);
  const Vec high13 = hn::InterleaveUpper(kFloats, rows[1], rows[3]);
  columns[0] = hn::InterleaveLower(kFloats, low02, low13);
  columns[1] = hn::InterleaveUpper(kFloats, low02, low13);
  columns[2] = hn::InterleaveLower(kFloats, high02, high13);
  columns[3] = hn::InterleaveUpper(kFloats, high02, high13);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
