// The sizes of a recurrent operator and the order in which it takes its steps, for every kind of
// cell and every back end.
#pragma once

#include "base/arithmetic.h"
#include "base/dropout.h"
#include "base/scalar.h"

namespace seqfuse {

// All that the time loops know of a cell's form. One step of one sample is
//
//   products[input_gates]     = x · weight_ih'
//   products[recurrent_gates] = h · weight_hh', or += that if the two ranges are the same
//   h, c                      = cell(products, c)
//
// c is whatever reaches the next step directly, through no product and no dropout. That is an
// LSTM's cell state, but it may as well be a copy of h, or have no elements.
struct CellShape {
  // The same or disjoint, since the threads pass no barrier between the two products.
  Range input_gates;
  Range recurrent_gates;
  int64_t h_size;
  int64_t c_size;
  // If this is not 0, the cell gives so many values instead of h, and weight_hr projects them.
  int64_t unprojected_size;

  int64_t product_width() const { return std::max(input_gates.end, recurrent_gates.end); }
  bool sums_products() const { return recurrent_gates.begin == input_gates.begin; }
  bool projects() const { return unprojected_size > 0; }
};

// The layers, the sequences and the dropout of one call.
struct Recurrence {
  CellShape cell;
  int64_t steps, batch, input_size;
  int64_t layers, directions;
  bool reverse;
  const Tensor& lengths;
  const Tensor& resets;
  const Tensor& seed;
  double input_dropout, recurrent_dropout;
  bool training;
  bool low_memory;  // Backward takes the products again.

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

  int64_t Length(int64_t sample) const { return recurrence.Length(sample); }
  SequenceWalk Walk(int64_t sample) const { return {Length(sample), reversed}; }
  int64_t FirstStep(int64_t sample) const { return Walk(sample).Step(0); }
  int64_t LastStep(int64_t sample) const { return reversed ? 0 : Length(sample) - 1; }
  int64_t Previous(int64_t step) const { return reversed ? step + 1 : step - 1; }
  int64_t Next(int64_t step) const { return reversed ? step - 1 : step + 1; }

  // Whether the state is zeroed on its way into `step`.
  bool Resets(int64_t step, int64_t sample) const {
    if (!recurrence.resets) return false;
    const int64_t cut = Walk(sample).Cut(step);
    return cut < Length(sample) && recurrence.resets.at<bool>(cut, sample);
  }

  const Recurrence& recurrence;
  int64_t index;   // In the lists and the states.
  int64_t column;  // Where its output starts in the layer's.
  bool reversed;
};

}  // namespace seqfuse
