#pragma once

#include "seqfuse/operator.h"

namespace seqfuse {

// y = dropout(x), for where no other operator has it inside. The mask is the one that Linear gives
// its output. It runs on the cpu only.
struct SEQFUSE_API DropoutTensors {
  Tensor x;     // [..., width]
  Tensor seed;  // [], int64; needed when dropout is active

  Tensor y;  // [..., width]
};

struct DropoutOptions {
  double dropout = 0.0;
  bool training = false;      // Turns dropout on.
  int64_t dropout_layer = 0;  // Calls that share a seed get independent masks if this differs.
};

using ApplyDropout = Operator<DropoutTensors, DropoutOptions>;
using ApplyDropoutBackward = Operator<Backward<DropoutTensors>, DropoutOptions>;

}  // namespace seqfuse
