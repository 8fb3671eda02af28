#pragma once

#include "seqfuse/operator.h"
#include "seqfuse/options.h"

namespace seqfuse {

//   u = normalize_before ? norm(x) : x
//   h = activation(u · weight1' + bias1)
//       or, gated: activation(u · gate_weight' + gate_bias) * (u · weight1' + bias1)
//   r = x + output_scale * dropout(dropout(h) · weight2' + bias2)
//   y = normalize_before ? r : norm(r)
//
// Weights are [out, in]; pass Transposed() of an [in, out] weight.
struct SEQFUSE_API FeedForwardTensors {
  Tensor x;                  // [..., width]
  Tensor weight1;            // [hidden, width]
  Tensor bias1;              // [hidden], optional
  Tensor gate_weight;        // [hidden, width], optional: SwiGLU with kSilu, GeGLU with kGelu
  Tensor gate_bias;          // [hidden], optional
  Tensor weight2;            // [width, hidden]
  Tensor bias2;              // [width], optional
  Tensor norm_scale;         // [width], optional
  Tensor norm_shift;         // [width], optional
  Tensor output_scale;       // [width], optional: a layer scale
  Tensor output_norm_scale;  // [width], optional: an RMS norm in the place of output_scale
  Tensor seed;               // [], int64; needed when dropout is active

  // Each weight may have a low-rank adapter, as in Linear, with a rank of its own.
  Tensor lora_a1, lora_b1;
  Tensor gate_lora_a, gate_lora_b;
  Tensor lora_a2, lora_b2;

  Tensor y;  // [..., width]

  Tensor saved_hidden;
  Tensor saved_gate;
  Tensor saved_sum;
  Tensor saved_unscaled;
  Tensor saved_plan;  // [], int64 in host memory, optional: backward refuses another plan's state
};

enum class DropoutMode : uint8_t {
  kUpscaleInTrain,    // Training divides the kept values by 1 - p.
  kDownscaleInInfer,  // Inference multiplies all values by 1 - p.
};

struct FeedForwardOptions {
  Activation activation = Activation::kRelu;
  double dropout_rate = 0.1;               // After the second product.
  std::optional<double> act_dropout_rate;  // After the activation. By default, dropout_rate.
  DropoutMode mode = DropoutMode::kUpscaleInTrain;
  Norm norm = Norm::kLayer;
  double epsilon = 1e-5;
  bool normalize_before = false;
  bool add_residual = true;
  bool training = false;      // Turns dropout on.
  int64_t dropout_layer = 0;  // Calls that share a seed get independent masks if this differs.

  // Each rank holds its block of the `hidden` axis, and the whole of everything else.
  int64_t nranks = 1;
  int64_t ring_id = -1;

  // weight1 is [2 * hidden, width]: gate_weight, and then weight1 proper. So are bias1 and lora_b1.
  bool stacked_gate = false;

  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.
  bool zero_centered = false;   // Each norm multiplies by 1 + its scale.

  double lora_scale = 1;  // Of every adapter.
  double lora_dropout = 0;
};

using FeedForward = Operator<FeedForwardTensors, FeedForwardOptions>;
using FeedForwardBackward = Operator<Backward<FeedForwardTensors>, FeedForwardOptions>;

}  // namespace seqfuse
