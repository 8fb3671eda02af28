#pragma once

#include "seqfuse/recurrent.h"

namespace seqfuse {

// Gates are in the order i, f, g, o. Below, `hidden` is state_size, `output` is projection_size if
// that is set and else state_size, and `units` is layers x directions. Lists have an entry per
// unit, at layer * directions + direction; an optional list may be empty. Weights are [out, in].
// For a single step of a single unit, x, y and the states may leave out their first axis.
struct SEQFUSE_API LstmTensors {
  Tensor x;   // [steps, batch, input]
  Tensor hx;  // [units, batch, output], optional; may be float32 with 16-bit data
  Tensor cx;  // [units, batch, hidden], optional; likewise

  TensorList weight_ih;  // [4 hidden, input] in layer 0, then [4 hidden, directions x output]
  TensorList weight_hh;  // [4 hidden, output]
  TensorList weight_hr;  // [output, hidden], with a projection
  TensorList bias_ih;    // [4 hidden], optional
  TensorList bias_hh;    // [4 hidden], optional

  // The parameters of a layer-norm cell, all optional.
  TensorList gate_norm_scale;       // [4 hidden]: of the input product, or of the summed products
  TensorList gate_norm_shift;       // [4 hidden]
  TensorList recurrent_norm_scale;  // [4 hidden]: of the recurrent product, for kEachProduct
  TensorList recurrent_norm_shift;  // [4 hidden]
  TensorList cell_norm_scale;       // [hidden]
  TensorList cell_norm_shift;       // [hidden]

  Tensor lengths;         // [batch], optional, in any order, from 0 to steps; y is zero past them
  Tensor packed_lengths;  // [batch], optional, in the place of lengths; see Packing
  Tensor resets;  // [steps, batch], bool or 0/1 floats, optional: true starts a new sequence
  Tensor seed;    // [], int64; needed when dropout is active

  Tensor y;      // [steps, batch, directions x output]
  Tensor hy;     // Like hx, optional. May be hx itself, unless state is saved.
  Tensor cy;     // Like cx, optional. May be cx itself, likewise.
  Tensor cells;  // [units, steps, batch, hidden], optional: every step's cell state

  Tensor saved_products;
  Tensor saved_cells;
  Tensor saved_outputs;
  Tensor saved_plan;  // [], int64 in host memory, optional: backward refuses another plan's state
};

// Either kind also normalises the cell state: kEachProduct on its way to the output alone, and
// kSummedGates for the next step too.
using LstmNorm = RecurrentNorm;

struct LstmOptions {
  int64_t state_size = 0;  // Required.
  int64_t num_layers = 1;
  bool bidirectional = false;
  bool reverse = false;  // One direction, from each sample's last step to its first.
  std::optional<int64_t> projection_size;

  double p = 0.0;                  // Dropout between layers.
  double recurrent_dropout = 0.0;  // On h as it enters the recurrent product; one mask per sample.
  bool training = false;           // Turns both on.

  std::optional<double> lstm_state_clip_min;  // Both or neither.
  std::optional<double> lstm_state_clip_max;
  bool lstm_state_clip_nan = false;  // A NaN cell state becomes the minimum.

  LstmNorm norm = LstmNorm::kNone;
  double epsilon = 1e-5;

  bool low_memory = false;  // Backward recomputes the gates, and forward does not save them.
  Packing packing = Packing::kBySample;

  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.

  int64_t directions() const { return bidirectional ? 2 : 1; }
  int64_t output_size() const { return projection_size.value_or(state_size); }
};

using Lstm = Operator<LstmTensors, LstmOptions>;
using LstmBackward = Operator<Backward<LstmTensors>, LstmOptions>;

}  // namespace seqfuse

#include "seqfuse/compat/flat_lstm_weights.h"
