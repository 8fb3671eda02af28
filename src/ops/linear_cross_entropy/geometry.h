// What the implementations of LinearCrossEntropy share. Their tensors are staged.
#pragma once

#include <algorithm>

#include "seqfuse/linear_cross_entropy.h"

namespace seqfuse {

// What the sum of the losses is divided by.
inline double LossDivisor(const LinearCrossEntropyTensors& t,
                          const LinearCrossEntropyOptions& options) {
  if (options.reduction == Reduction::kSum) return 1;
  if (t.count) return double(t.count.at<int64_t>());
  const int64_t* labels = t.labels.pointer<int64_t>();
  const int64_t rows = t.labels.shape[0];
  return double(rows - std::count(labels, labels + rows, options.ignore_index));
}

}  // namespace seqfuse
