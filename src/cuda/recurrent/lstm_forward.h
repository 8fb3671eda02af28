// The forward recurrence of one layer: where its results go, whatever drives its steps.
#pragma once

#include "cuda/recurrent/lstm_layer.h"

namespace seqfuse::cuda {

struct LstmForward {
  // Hands h or c on from a sample's step number `taken`, which is -1 for the initial state: to the
  // final state after the last step. Returns what the next step is to get.
  SEQFUSE_DEVICE float Carry(const StateElement& at, int64_t taken, float value,
                             const View& last) const {
    if (taken + 1 == at.walk.length)
      last.Set(value + layer.lengths.Poison(), at.unit, at.sample, at.column);
    return layer.Carries(at.walk, taken, at.sample) ? value : 0;
  }

  // These two write a step's results, and return what the next step is to get, before dropout.
  SEQFUSE_DEVICE float EmitH(const StateElement& at, int64_t taken, float value) const {
    const int64_t step = at.walk.Step(taken), column = at.direction * layer.output + at.column;
    outputs.Set(value, step, at.sample, column);
    y.Set(value, step, at.sample, column);
    return Carry(at, taken, value, hy);
  }
  SEQFUSE_DEVICE float EmitC(const StateElement& at, int64_t taken, float value) const {
    cells.Set(value, at.unit, at.walk.Step(taken), at.sample, at.column);
    saved_cells.Set(value, at.unit, at.walk.Step(taken), at.sample, at.column);
    return Carry(at, taken, value, cy);
  }
  // In the rounds after a sample has ended, which are as many as its steps of padding.
  SEQFUSE_DEVICE void EmitPadding(const StateElement& at, int64_t step) const {
    const float padding = layer.lengths.Poison();
    cells.Set(padding, at.unit, step, at.sample, at.column);
    if (at.column < layer.output)
      y.Set(padding, step, at.sample, at.direction * layer.output + at.column);
  }

  LstmLayer layer;
  View from_x;   // [directions, steps, batch, 4 hidden], float32
  View h, c;     // [directions, batch, width]: what the first step gets. c is float32.
  View outputs;  // [steps, batch, outputs], float32, if it is saved or another layer follows.
  View y;        // In the last layer.
  View hy, cy, cells, saved_products, saved_cells;
};

}  // namespace seqfuse::cuda
