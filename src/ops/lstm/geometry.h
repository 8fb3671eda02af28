// The LSTM as a Recurrence.
#pragma once

#include "ops/recurrence.h"
#include "seqfuse/lstm.h"

namespace seqfuse {

// The two products stay apart only if each has a norm of its own. It saves the gates, or with a
// norm the products.
inline CellShape CellShapeOf(const LstmOptions& options) {
  const Range gates = {0, 4 * options.state_size};
  const Range recurrent = options.norm == LstmNorm::kEachProduct ? gates + gates.end : gates;
  return {.input_gates = gates,
          .recurrent_gates = recurrent,
          .h_size = options.output_size(),
          .c_size = options.state_size,
          .unprojected_size = options.projection_size ? options.state_size : 0,
          .normed = options.norm != LstmNorm::kNone,
          .saved_width = options.low_memory ? 0 : recurrent.end,
          .recomputes = options.low_memory};
}

}  // namespace seqfuse
