#pragma once

#include "seqfuse/operator.h"

namespace seqfuse {

// sum = x + residual;  y = (sum - mean) / sqrt(variance + epsilon) * scale + shift, over each row.
//
// In inference, y or sum may be x or residual. Training refuses that, since backward reads both.
// grad.x may be grad.y or grad.sum.
struct SEQFUSE_API LayerNormTensors {
  Tensor x;               // [..., width]
  Tensor residual;        // [..., width], optional
  Tensor scale;           // [width], optional
  Tensor shift;           // [width], optional
  Tensor given_mean;      // [...], float32, optional: statistics to use as constants
  Tensor given_variance;  // [...], float32, optional

  Tensor y;    // [..., width]
  Tensor sum;  // [..., width], optional

  // Optional, and not for use with given statistics. Backward recomputes them if they are left out.
  Tensor mean;      // [...], float32; zero with rms
  Tensor variance;  // [...], float32; biased, without epsilon; the mean square with rms
};

struct LayerNormOptions {
  double epsilon = 1e-5;
  bool rms = false;            // Takes the mean to be zero.
  bool zero_centered = false;  // Multiplies by 1 + scale.
};

using LayerNorm = Operator<LayerNormTensors, LayerNormOptions>;
using LayerNormBackward = Operator<Backward<LayerNormTensors>, LayerNormOptions>;

}  // namespace seqfuse
