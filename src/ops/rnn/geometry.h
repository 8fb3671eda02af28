// The RNN as a Recurrence.
#pragma once

#include "ops/recurrence.h"
#include "seqfuse/rnn.h"

namespace seqfuse {

// The nonlinearity's slope follows from h, so only a norm needs the products in backward.
inline CellShape CellShapeOf(const RnnOptions& options) {
  const Range gates = {0, options.state_size};
  const Range recurrent = options.norm == RecurrentNorm::kEachProduct ? gates + gates.end : gates;
  const bool normed = options.norm != RecurrentNorm::kNone;
  return {.input_gates = gates,
          .recurrent_gates = recurrent,
          .h_size = options.state_size,
          .normed = normed,
          .saved_width = normed && !options.low_memory ? recurrent.end : 0,
          .recomputes = normed && options.low_memory};
}

}  // namespace seqfuse
