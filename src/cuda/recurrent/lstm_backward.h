// The backward recurrence of one layer: where its operands lie, whatever drives its steps.
#pragma once

#include "cuda/recurrent/lstm_layer.h"

namespace seqfuse::cuda {

struct LstmBackwardPass {
  // The gradient that h or c gets from after the step number `taken`, which is -1 for the initial
  // state: the final state's, or else `from_next` unless a reset lies between.
  SEQFUSE_DEVICE float Carried(const StateElement& at, int64_t taken, float from_next,
                               const View& last) const {
    if (taken + 1 == at.walk.length) return last.Get(at.unit, at.sample, at.column);
    return layer.Carries(at.walk, taken, at.sample) ? from_next : 0;
  }

  // The whole gradients of a step's h and c.
  SEQFUSE_DEVICE float OfH(const StateElement& at, int64_t taken, float from_next) const {
    return Carried(at, taken, from_next, grad_hy) +
           grad_outputs.Get(at.walk.Step(taken), at.sample,
                            at.direction * layer.output + at.column);
  }
  SEQFUSE_DEVICE float OfC(const StateElement& at, int64_t taken, float from_next) const {
    return Carried(at, taken, from_next, grad_cy) +
           grad_cells.Get(at.unit, at.walk.Step(taken), at.sample, at.column);
  }

  // The cell state that went into a step, as a vector. It is left out if it was zero.
  SEQFUSE_DEVICE View CellBefore(int64_t unit, int64_t sample, SequenceWalk walk,
                                 int64_t taken) const {
    if (layer.Resets(walk, taken, sample)) return {};
    return taken == 0 ? cx.From(unit, sample, 0)
                      : saved_cells.From(unit, walk.Step(taken - 1), sample, 0);
  }

  LstmLayer layer;
  View cx, saved_cells;
  View products[2];   // [directions, steps, batch, 4 hidden], float32. The second may be left out.
  View grad_outputs;  // [steps, batch, outputs]
  View grad_hy, grad_cy, grad_cells;

  // Results. The first is zero for padding; the others are [directions, batch, width] in float32.
  View grad_products[2];  // Of the input's product, and of the state's if that is another.
  View grad_vectors;      // Summed over the steps.
  View grad_h, grad_c;    // Of what the first step got; h's is before dropout.
};

}  // namespace seqfuse::cuda
