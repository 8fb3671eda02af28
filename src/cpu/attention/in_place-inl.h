// Attention's two products for a few rows, as in decoding. Their time is that in which the keys and
// values arrive, so those are read where they lie, once, and not packed first. Each sum has the
// order and the bits that it has in the matrix product.
#if defined(SEQFUSE_CPU_ATTENTION_IN_PLACE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_ATTENTION_IN_PLACE_INL_H_
#undef SEQFUSE_CPU_ATTENTION_IN_PLACE_INL_H_
#else
#define SEQFUSE_CPU_ATTENTION_IN_PLACE_INL_H_
#endif

#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Both take a row for each key, of any float dtype. As they near its end they start to fetch what
// lies at `then`, unless that is null.

inline bool ScoresTakeInPlace(const Matrix& keys) {
  return keys.columns % 8 == 0 && keys.columns <= kDepthBlock && keys.row_stride % 2 == 0;
}
// scores = queries · keys'. It may write to the end of a vector.
void ScoreInPlace(const Matrix& queries, const Matrix& keys, const Matrix& scores,
                  const void* then);

inline bool SumsTakeInPlace(const Matrix& values) { return values.columns % kLanes == 0; }
// sums = weights · values, for at most kDepthBlock keys. Zeros pad the weights to a whole panel.
void SumInPlace(const Matrix& weights, const Matrix& values, const Matrix& sums, bool in_bfloat16,
                const void* then);

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
