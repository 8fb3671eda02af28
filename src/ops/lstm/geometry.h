// The sizes of an LSTM and the order in which it walks a sequence, for every back end.
#pragma once

#include "base/dropout.h"
#include "base/scalar.h"
#include "seqfuse/lstm.h"

namespace seqfuse {

// Floats of gate products that each step has: one per gate, or the input's and the state's apart.
inline int64_t ProductWidth(const LstmOptions& options) {
  return (options.norm == LstmNorm::kEachProduct ? 8 : 4) * options.state_size;
}

// One sample's way through its steps.
struct LstmWalk {
  int64_t length;
  bool reversed;

  // The step that it takes after `taken` others.
  constexpr int64_t Step(int64_t taken) const { return reversed ? length - 1 - taken : taken; }
  // The reset that zeroes the state on its way into `step`, if that is below the length. A reset at
  // t cuts the sequence between t - 1 and t, and a reversed walk crosses that cut into t - 1.
  constexpr int64_t Cut(int64_t step) const { return reversed ? step + 1 : step; }
};

// One direction of one layer.
struct LstmUnit {
  LstmUnit(const LstmTensors& t, const LstmOptions& options, int64_t layer, int64_t direction)
      : tensors(t),
        index(layer * options.directions() + direction),
        column(direction * options.output_size()),
        reversed(direction == 1 || options.reverse) {}

  int64_t Length(int64_t sample) const {
    return tensors.lengths ? IndexAt(tensors.lengths, sample) : tensors.x.shape[0];
  }
  LstmWalk Walk(int64_t sample) const { return {Length(sample), reversed}; }
  int64_t FirstStep(int64_t sample) const { return Walk(sample).Step(0); }
  int64_t LastStep(int64_t sample) const { return reversed ? 0 : Length(sample) - 1; }
  int64_t Previous(int64_t step) const { return reversed ? step + 1 : step - 1; }
  int64_t Next(int64_t step) const { return reversed ? step - 1 : step + 1; }

  // Whether the state is zeroed on its way into `step`.
  bool Resets(int64_t step, int64_t sample) const {
    if (!tensors.resets) return false;
    const int64_t cut = Walk(sample).Cut(step);
    return cut < Length(sample) && tensors.resets.at<bool>(cut, sample);
  }

  const LstmTensors& tensors;
  int64_t index;   // In the lists and the states.
  int64_t column;  // Where its output starts in the layer's.
  bool reversed;
};

// Of a layer's input; its mask's rows are {step, sample}.
inline Dropout InputDropout(const LstmTensors& t, const LstmOptions& options, int64_t layer) {
  return {t.seed, DropoutSite::kBetweenLayers, layer, layer > 0 ? options.p : 0, options.training};
}

// Of h as it enters a unit's recurrent product; its mask's rows are {0, sample}.
inline Dropout RecurrentDropout(const LstmTensors& t, const LstmOptions& options, int64_t unit) {
  return {t.seed, DropoutSite::kRecurrent, unit, options.recurrent_dropout, options.training};
}

}  // namespace seqfuse
