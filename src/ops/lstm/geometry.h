// The LSTM as a Recurrence.
#pragma once

#include "ops/recurrence.h"
#include "seqfuse/lstm.h"

namespace seqfuse {

// The two products stay apart only if each has a norm of its own.
inline CellShape CellShapeOf(const LstmOptions& options) {
  const Range gates = {0, 4 * options.state_size};
  return {.input_gates = gates,
          .recurrent_gates = options.norm == LstmNorm::kEachProduct ? gates + gates.end : gates,
          .h_size = options.output_size(),
          .c_size = options.state_size,
          .unprojected_size = options.projection_size ? options.state_size : 0};
}

inline Recurrence RecurrenceOf(const LstmTensors& t, const LstmOptions& options) {
  return {.cell = CellShapeOf(options),
          .steps = t.x.shape[0],
          .batch = t.x.shape[1],
          .input_size = t.x.shape[2],
          .layers = options.num_layers,
          .directions = options.directions(),
          .reverse = options.reverse,
          .lengths = t.lengths,
          .resets = t.resets,
          .seed = t.seed,
          .input_dropout = options.p,
          .recurrent_dropout = options.recurrent_dropout,
          .training = options.training,
          .low_memory = options.low_memory};
}

}  // namespace seqfuse
