// The step that both backward kernels take for each tile.
#pragma once

#include "cuda/attention/tiles.h"

namespace seqfuse::cuda {

// Turns masked scores into the weights that dropout kept, not yet scaled up, and the gradients of
// the weights into those of the scores. totals_of(own row, own column) gives a QueryTotals.
template <class Work, class TotalsOf>
SEQFUSE_DEVICE void ThroughSoftmax(const AttentionProblem& problem, const AttentionGradients& grad,
                                   const Work& work, int64_t head, int64_t start,
                                   typename Work::Scores& scores, typename Work::Scores& gradients,
                                   const TotalsOf& totals_of) {
  const auto step = [&](int row, int column, bool kept, float factor) {
    const QueryTotals totals = totals_of(row, column);
    const float softmax =
        Exp2((scores(row, column) - totals.maximum) * problem.to_exponent + totals.log_inverse_sum);
    gradients(row, column) =
        softmax * (gradients(row, column) * (kept ? factor : 0) - totals.expectation);
    scores(row, column) = kept ? softmax : softmax * 0;  // Dropout does not hide a NaN.
  };
  if (problem.dropout.active()) {
    const auto factor = static_cast<float>(problem.dropout.kept);
    work.ForEachDraw(head, start,
                     [&](int row, int column, bool kept) { step(row, column, kept, factor); });
  } else {
    Work::Scores::ForEach([&](int row, int column) { step(row, column, true, 1); });
  }
  work.WithMatrix(gradients, grad.other_scores, head, start,
                  [](float& gradient, float other) { gradient += other; });
}

}  // namespace seqfuse::cuda
