// Rotary positions. It is a part of MultiHeadAttention, not public.
#pragma once

#include "seqfuse/operator.h"

namespace seqfuse {

// With (a, b) the two halves of a head, y = (a, b) * cos + (-b, a) * sin. It may be x.
struct RotateTensors {
  Tensor x;    // [batch, tokens, heads, width]; the width is even
  Tensor cos;  // [batch, tokens, width]; any axis may have extent 1
  Tensor sin;  // Likewise.
  Tensor y;    // [batch, tokens, heads, width]
};

struct RotateOptions {
  bool transposed = false;  // Applies the map's transpose, which is its backward pass.
};

using Rotate = Operator<RotateTensors, RotateOptions>;

}  // namespace seqfuse
