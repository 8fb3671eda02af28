// The recurrence of a layer as one kernel, whose blocks keep the recurrent weights in shared memory
// for all steps. A block takes 16 samples and up to 32 hidden units of one direction. The blocks
// that share samples form a group: at each step they publish their part of an operand and wait for
// the rest. The launch is cooperative, so they are all running and cannot deadlock.
#pragma once

#include <optional>

#include "cuda/recurrent/lstm_backward.h"
#include "cuda/recurrent/lstm_forward.h"

namespace seqfuse::cuda {

struct Persistence {
  static constexpr int kSamples = 16;
  static constexpr int kMaxUnits = 32;
  static constexpr int kDepthStep = 32;  // A quad reads this much of a row at once.

  // Nothing if the layer has a norm or a projection, is float32, or does not fit the GPU.
  static std::optional<Persistence> For(Context& context, const LstmLayer& layer, bool backward);

  // [directions, batch, hidden]: where forward takes its first h from.
  Tensor first_operand() const { return operands.Select(0, 0).Slice(2, 0, depth); }
  // Before each layer.
  void Reset(Queue queue) const;

  // `weights` is weight_hh as [directions, 4 hidden, hidden].
  void Forward(Queue queue, const LstmForward& pass, const Tensor& weights) const;
  void Backward(Queue queue, const LstmBackwardPass& pass, const Tensor& weights) const;

  int units;               // Of a block.
  int columns;             // Of its product: 4 units going forward, and units going backward.
  int64_t depth;           // Of its product: hidden going forward, and 4 hidden going backward.
  int64_t group_size;      // Blocks.
  int64_t groups;          // Directions times slices of the batch.
  int64_t groups_at_once;  // In one launch.
  int64_t shared_bytes;
  Tensor operands;  // [2, directions, batch, depth], padded with zeros. The steps take turns.
  Tensor counters;  // [groups, 32]: a cache line each.
};

}  // namespace seqfuse::cuda
