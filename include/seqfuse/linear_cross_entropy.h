#pragma once

#include "seqfuse/operator.h"

namespace seqfuse {

// An output head with its loss:
//   logits = x · weight' + bias
//   losses = logsumexp(logits) - (1 - smoothing) * logits[label] - smoothing * mean(logits)
//   y = the sum of the losses, or their mean over the rows that are not ignored
struct SEQFUSE_API LinearCrossEntropyTensors {
  Tensor x;       // [..., in]
  Tensor weight;  // [classes, in]; it may be float32 with 16-bit x
  Tensor bias;    // [classes], optional
  Tensor labels;  // [...], int32 or int64: a class, or ignore_index
  Tensor count;   // [], int64, optional: what the mean divides by

  Tensor y;       // [], float32, or float64 with float64 x
  Tensor losses;  // [...], likewise, optional: 0 in a row that is ignored
  Tensor logits;  // [..., classes], optional. Backward computes them again if it is not given them.

  Tensor saved_softmax;  // [..., 2]: a row's largest logit, and its sum of exp(logit - largest).

  Tensor saved_plan;  // [], int64 in host memory, optional: backward refuses another plan's state
};

enum class Reduction : uint8_t { kMean, kSum };

struct LinearCrossEntropyOptions {
  Reduction reduction = Reduction::kMean;
  int64_t ignore_index = -100;
  double label_smoothing = 0.0;
  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.
};

using LinearCrossEntropy = Operator<LinearCrossEntropyTensors, LinearCrossEntropyOptions>;
using LinearCrossEntropyBackward =
    Operator<Backward<LinearCrossEntropyTensors>, LinearCrossEntropyOptions>;

}  // namespace seqfuse
