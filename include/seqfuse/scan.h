// Linear recurrences. Each channel has a state s of `state_size` values, to which every token
// writes along its key, and which it reads along its query. Neither saves anything for backward.
#pragma once

#include "seqfuse/operator.h"

namespace seqfuse {

// Mamba's and Mamba-2's. The channels are cut evenly into heads, and the heads into groups.
//
//   step = clamp(softplus(dt + dt_bias), dt_min, dt_max)
//   s = exp(step * a) * s + step * x * b
//   y = (c · s + d * x) * silu(z)
struct SEQFUSE_API SelectiveScanTensors {
  Tensor x;        // [batch, steps, channels]
  Tensor dt;       // [batch, steps, heads]. In Mamba, each channel is a head.
  Tensor a;        // [heads, state_size], or as in Mamba-2 [heads, 1]
  Tensor b;        // [batch, steps, groups, state_size]
  Tensor c;        // Likewise.
  Tensor d;        // [heads], optional
  Tensor dt_bias;  // [heads], optional
  Tensor z;        // Like x, optional: without it there is no gate
  Tensor state;    // [samples, state_size, channels], optional: by default zeros

  Tensor lengths;         // [batch], optional; y is zero past them
  Tensor packed_lengths;  // [samples], optional: the samples lie end to end in a batch of 1
  Tensor resets;          // [batch, steps], optional: non-zero clears the state before that token

  Tensor y;  // Like x.
  Tensor
      next_state;  // Like state, optional; float32, or float64 with float64 x. It may be `state`.
};

struct SelectiveScanOptions {
  bool softplus = true;
  std::optional<double> dt_min;
  std::optional<double> dt_max;
};

using SelectiveScan = Operator<SelectiveScanTensors, SelectiveScanOptions>;
using SelectiveScanBackward = Operator<Backward<SelectiveScanTensors>, SelectiveScanOptions>;

// Gated DeltaNet's. A head's channels are its values, and `key_heads` divides `heads`.
//
//   s = exp(g) * s
//   s = s + beta * (value - key · s) * key
//   y = scale * query · s
struct SEQFUSE_API GatedDeltaRuleTensors {
  Tensor query;  // [batch, steps, key_heads, state_size]
  Tensor key;    // Likewise.
  Tensor value;  // [batch, steps, heads, width]
  Tensor g;      // [batch, steps, heads]: the logarithm of the decay
  Tensor beta;   // Likewise.
  Tensor state;  // [samples, heads, state_size, width], optional

  Tensor lengths;  // These three are as above.
  Tensor packed_lengths;
  Tensor resets;

  Tensor y;           // Like value.
  Tensor next_state;  // As above.
};

struct GatedDeltaRuleOptions {
  std::optional<double> scale;  // By default, 1 / sqrt(state_size).
  bool normalize = false;       // Each query and key is first divided by sqrt(|it|^2 + epsilon).
  double epsilon = 1e-6;
};

using GatedDeltaRule = Operator<GatedDeltaRuleTensors, GatedDeltaRuleOptions>;
using GatedDeltaRuleBackward = Operator<Backward<GatedDeltaRuleTensors>, GatedDeltaRuleOptions>;

}  // namespace seqfuse
