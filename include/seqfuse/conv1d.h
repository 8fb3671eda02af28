#pragma once

#include "seqfuse/operator.h"
#include "seqfuse/options.h"

namespace seqfuse {

// y[t, o] = activation(bias[o] + the sum over i and k of
//                      weight[o, i * kernel_size + k] * x[t * stride + k * dilation - padding, i])
//
// where i runs over the inputs of o's group, and x is zero outside its steps.
struct SEQFUSE_API Conv1dTensors {
  Tensor x;       // [batch, steps, in], or with channels_first [batch, in, steps]
  Tensor weight;  // [out, in / groups * kernel_size]: PyTorch's, with its last two axes as one
  Tensor bias;    // [out], optional
  // Optional, and for a causal one: the steps before x, in the place of its padding. It is laid out
  // like x, and has at least (kernel_size - 1) * dilation of them.
  Tensor history;

  Tensor y;  // [batch, output steps, out], or with channels_first [batch, out, output steps]
  Tensor next_history;  // Like history, optional: the last steps of it and x. It may be `history`.

  Tensor saved_pre_activation;  // Needed by backward when there is an activation.

  Tensor saved_plan;  // [], int64 in host memory, optional: backward refuses another plan's state
};

struct Conv1dOptions {
  int64_t kernel_size = 0;  // Required.
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;
  std::optional<int64_t> padding_end;  // By default, as much as at the start.
  bool causal = false;                 // Pads only the start, by (kernel_size - 1) * dilation.
  int64_t groups = 1;
  Activation activation = Activation::kNone;
  bool channels_first = false;
  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.
};

using Conv1d = Operator<Conv1dTensors, Conv1dOptions>;
using Conv1dBackward = Operator<Backward<Conv1dTensors>, Conv1dOptions>;

}  // namespace seqfuse
