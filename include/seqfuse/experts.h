#pragma once

#include "seqfuse/operator.h"
#include "seqfuse/options.h"

namespace seqfuse {

// Feed-forward blocks for tokens that a router has sent to them:
//
//   y = the sum over j of scores[j] * expert[chosen[j]](x)
//   expert(x) = activation(x · weight1' + bias1) · weight2' + bias2
//
// Each weight is the experts' [out, in] matrices, one below the other, so it can be packed as one.
struct SEQFUSE_API ExpertsTensors {
  Tensor x;        // [..., width]
  Tensor chosen;   // [..., top_k], int32 or int64. num_experts itself stands for none.
  Tensor scores;   // [..., top_k]
  Tensor weight1;  // [num_experts * hidden, width]
  Tensor bias1;    // [num_experts * hidden], optional
  Tensor weight2;  // [num_experts * width, hidden]
  Tensor bias2;    // [num_experts * width], optional

  Tensor y;  // [..., width]

  Tensor saved_hidden;
  Tensor saved_gate;
  Tensor saved_outputs;
  Tensor saved_plan;  // [], int64 in host memory, optional: backward refuses another plan's state
};

struct ExpertsOptions {
  int64_t num_experts = 0;  // Required.
  Activation activation = Activation::kSilu;
  // Each expert has 2 * hidden rows of weight1 and bias1. The first half is activated, and then
  // multiplies the second, as with FeedForward's stacked_gate.
  bool gated = true;
  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.
};

using Experts = Operator<ExpertsTensors, ExpertsOptions>;
using ExpertsBackward = Operator<Backward<ExpertsTensors>, ExpertsOptions>;

}  // namespace seqfuse
