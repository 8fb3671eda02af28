// The sizes of a recurrent operator and the order in which it takes its steps, for every kind of
// cell and every back end.
#pragma once

#include "base/arithmetic.h"
#include "base/dropout.h"
#include "base/scalar.h"
#include "seqfuse/lstm.h"

namespace seqfuse {

// An LSTM has every tensor that any kind of cell has, so the code that they share takes its struct.
using RecurrentTensors = LstmTensors;

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): no caller has a temporary.
inline const RecurrentTensors& AsRecurrent(const LstmTensors& t) { return t; }
template <class Options>
RecurrentTensors AsRecurrent(const SingleStateTensors<Options>& t) {
  return {.x = t.x,
          .hx = t.hx,
          .weight_ih = t.weight_ih,
          .weight_hh = t.weight_hh,
          .bias_ih = t.bias_ih,
          .bias_hh = t.bias_hh,
          .gate_norm_scale = t.gate_norm_scale,
          .gate_norm_shift = t.gate_norm_shift,
          .recurrent_norm_scale = t.recurrent_norm_scale,
          .recurrent_norm_shift = t.recurrent_norm_shift,
          .lengths = t.lengths,
          .packed_lengths = t.packed_lengths,
          .resets = t.resets,
          .seed = t.seed,
          .y = t.y,
          .hy = t.hy,
          .saved_products = t.saved_products,
          .saved_outputs = t.saved_outputs};
}

// All that the time loops know of a cell's form. One step of one sample is
//
//   products[input_gates]     = x · weight_ih'
//   products[recurrent_gates] = h · weight_hh', or += that if the two ranges are the same
//   h, c                      = cell(products, c)
//
// c is whatever reaches the next step directly, through no product and no dropout.
struct CellShape {
  // The same or disjoint, since the threads pass no barrier between the two products.
  Range input_gates;
  Range recurrent_gates;
  int64_t h_size;
  int64_t c_size = 0;
  bool c_is_h = false;  // It is a copy of h, and no state of its own.
  // If this is not 0, the cell gives so many values to a second product, and then makes h of that.
  // Its weight is the rows of weight_hh that the first one leaves, or if there are none weight_hr.
  int64_t unprojected_size = 0;
  int64_t apart_biases = 0;  // For so many of the last gates, the two biases do not simply add up.
  bool normed = false;
  int64_t saved_width = 0;  // Of saved_products.
  bool recomputes = false;  // Backward takes the products again.

  int64_t gates() const { return input_gates.size(); }
  int64_t product_width() const { return std::max(input_gates.end, recurrent_gates.end); }
  bool sums_products() const { return recurrent_gates.begin == input_gates.begin; }
  bool projects() const { return unprojected_size > 0; }
  bool splits_weight_hh() const { return recurrent_gates.size() < gates(); }
};

// The layers, the sequences and the dropout of one call.
struct Recurrence {
  CellShape cell;
  int64_t steps;  // At most; packed sequences may have as many as they have tokens.
  int64_t batch;
  int64_t positions;  // The tokens, padding included.
  int64_t input_size;
  int64_t layers, directions;
  bool reverse;
  const Tensor& lengths;           // Packed or not.
  std::optional<Packing> packing;  // Unset for a padded batch.
  const Tensor& resets;
  const Tensor& seed;
  double input_dropout, recurrent_dropout;
  bool training;

  int64_t output_size() const { return directions * cell.h_size; }  // Of a layer.
  int64_t widest_input() const { return std::max(input_size, layers > 1 ? output_size() : 0); }
  int64_t Length(int64_t sample) const { return lengths ? IndexAt(lengths, sample) : steps; }

  // Of a layer's input; its mask's rows are {step, sample}.
  Dropout InputDropout(int64_t layer) const {
    return {seed, DropoutSite::kBetweenLayers, layer, layer > 0 ? input_dropout : 0, training};
  }
  // Of h as it enters a unit's recurrent product; its mask's rows are {0, sample}.
  Dropout RecurrentDropout(int64_t unit) const {
    return {seed, DropoutSite::kRecurrent, unit, recurrent_dropout, training};
  }
};

// Each kind of cell has a CellShapeOf() its options.
template <class Options>
Recurrence RecurrenceOf(const RecurrentTensors& t, const Options& options) {
  const bool packed = bool(t.packed_lengths);
  return {.cell = CellShapeOf(options),
          .steps = t.x.shape[packed ? 1 : 0],
          .batch = packed ? t.packed_lengths.shape[0] : t.x.shape[1],
          .positions = t.x.shape[0] * t.x.shape[1],
          .input_size = t.x.shape[2],
          .layers = options.num_layers,
          .directions = options.bidirectional ? 2 : 1,
          .reverse = options.reverse,
          .lengths = packed ? t.packed_lengths : t.lengths,
          .packing = packed ? std::optional(options.packing) : std::nullopt,
          .resets = t.resets,
          .seed = t.seed,
          .input_dropout = options.p,
          .recurrent_dropout = options.recurrent_dropout,
          .training = options.training};
}

// One sample's way through its steps.
struct SequenceWalk {
  int64_t length;
  bool reversed;

  // The step that it takes after `taken` others.
  constexpr int64_t Step(int64_t taken) const { return reversed ? length - 1 - taken : taken; }
  // The reset that zeroes the state on its way into `step`, if that is below the length. A reset at
  // t cuts the sequence between t - 1 and t, and a reversed walk crosses that cut into t - 1.
  constexpr int64_t Cut(int64_t step) const { return reversed ? step + 1 : step; }
};

// One direction of one layer.
struct RecurrentUnit {
  RecurrentUnit(const Recurrence& recurrence, int64_t layer, int64_t direction)
      : recurrence(recurrence),
        index(layer * recurrence.directions + direction),
        column(direction * recurrence.cell.h_size),
        reversed(direction == 1 || recurrence.reverse) {}

  SequenceWalk Walk(int64_t sample) const { return {recurrence.Length(sample), reversed}; }
  int64_t Previous(int64_t step) const { return reversed ? step + 1 : step - 1; }
  int64_t Next(int64_t step) const { return reversed ? step - 1 : step + 1; }

  const Recurrence& recurrence;
  int64_t index;   // In the lists and the states.
  int64_t column;  // Where its output starts in the layer's.
  bool reversed;
};

}  // namespace seqfuse
