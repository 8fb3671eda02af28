#pragma once

#include "seqfuse/operator.h"
#include "seqfuse/options.h"

namespace seqfuse {

// y = residual + output_scale * dropout(activation(x · weight' + bias))
//
// A low-rank adapter (LoRA) adds lora_scale * dropout(x) · lora_a' · lora_b' to the product.
struct SEQFUSE_API LinearTensors {
  Tensor x;             // [..., in]
  Tensor weight;        // [out, in]; pass Transposed() of an [in, out] weight
  Tensor bias;          // [out], optional
  Tensor residual;      // [..., out], optional
  Tensor output_scale;  // [out], optional: a layer scale
  Tensor seed;          // [], int64; needed when dropout is active
  Tensor lora_a;        // [rank, in], optional
  Tensor lora_b;        // [out, rank], with lora_a

  Tensor y;  // [..., out]

  Tensor saved_pre_activation;  // Needed by backward when there is an activation or a scale.

  Tensor saved_plan;  // [], int64 in host memory, optional: backward refuses another plan's state
};

struct LinearOptions {
  Activation activation = Activation::kNone;
  double dropout = 0.0;
  bool training = false;      // Turns dropout on.
  int64_t dropout_layer = 0;  // Calls that share a seed get independent masks if this differs.

  // Each rank holds its block of the `in` axis of x and weight, and gets the whole of y.
  int64_t nranks = 1;
  int64_t ring_id = -1;

  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.

  double lora_scale = 1;
  double lora_dropout = 0;
  int64_t lora_index = 0;  // Adapters that share a seed get independent masks if this differs.
};

using Linear = Operator<LinearTensors, LinearOptions>;
using LinearBackward = Operator<Backward<LinearTensors>, LinearOptions>;

}  // namespace seqfuse
