#include <algorithm>
#include <cmath>
#include <vector>

#include "ops/formulas.h"
#include "ops/lstm/geometry.h"
#include "ops/reference.h"
#include "seqfuse/lstm.h"

namespace seqfuse::reference {
namespace {

using Sequence = std::vector<Row>;  // A row for each step of one sample.

std::slice Columns(int64_t first, int64_t count) { return {size_t(first), size_t(count), 1}; }

// A unit's entry in one of the lists of parameters, or of their gradients.
struct Parameters {
  const LstmTensors& tensors;
  int64_t unit;
  const Tensor& operator[](TensorList LstmTensors::* list) const {
    return Entry(tensors.*list, unit);
  }
};
using T = LstmTensors;

// One step of one sample. `h_in` has been through dropout.
struct Step {
  Step(const Parameters& p, const LstmOptions& options, const Row& input, const Row& h,
       const Row& c)
      : options(options), x(input), h_in(h), c_in(c) {
    const int64_t hidden = options.state_size;
    from_x = Affine(x, p[&T::weight_ih]);
    from_h = Affine(h_in, p[&T::weight_hh]);
    Row gates = from_x + from_h;
    if (options.norm == LstmNorm::kSummedGates) {
      gates = Normed(gates).Forward(p[&T::gate_norm_scale], p[&T::gate_norm_shift]);
    } else if (options.norm == LstmNorm::kEachProduct) {
      gates = Normed(from_x).Forward(p[&T::gate_norm_scale], p[&T::gate_norm_shift]) +
              Normed(from_h).Forward(p[&T::recurrent_norm_scale], p[&T::recurrent_norm_shift]);
    }
    gates += Read(p[&T::bias_ih], {}, 4 * hidden) + Read(p[&T::bias_hh], {}, 4 * hidden);
    i = Sigmoid(gates[Columns(0, hidden)]);
    f = Sigmoid(gates[Columns(hidden, hidden)]);
    g = std::tanh(Row(gates[Columns(2 * hidden, hidden)]));
    o = Sigmoid(gates[Columns(3 * hidden, hidden)]);

    cell = f * c_in + i * g;
    clipped.resize(hidden);
    if (options.lstm_state_clip_min && options.lstm_state_clip_max) {
      const double low = *options.lstm_state_clip_min, high = *options.lstm_state_clip_max;
      for (int64_t j = 0; j < hidden; ++j) {
        const bool replaces_nan = options.lstm_state_clip_nan && std::isnan(cell[j]);
        clipped[j] = replaces_nan || cell[j] < low || cell[j] > high;
        cell[j] = replaces_nan ? low : std::clamp(cell[j], low, high);
      }
    }
    const Row shown = options.norm == LstmNorm::kNone
                          ? cell
                          : Normed(cell).Forward(p[&T::cell_norm_scale], p[&T::cell_norm_shift]);
    c_out = options.norm == LstmNorm::kSummedGates ? shown : cell;
    squashed = std::tanh(shown);
    h_out = options.projection_size ? Affine(o * squashed, p[&T::weight_hr]) : Row(o * squashed);
  }

  // Turns the gradients of h_out and c_out into those of h_in and c_in, and returns that of x.
  Row Backward(const Parameters& p, const Parameters& grad, Row& grad_h, Row& grad_c) const {
    const int64_t hidden = options.state_size;
    if (options.projection_size) {
      grad_h = AffineBackward(o * squashed, p[&T::weight_hr], grad_h, grad[&T::weight_hr]);
    }
    const auto through_norm = [&](const Row& row, const Row& gradient, auto scale, auto shift) {
      if (options.norm == LstmNorm::kNone) return gradient;
      return Normed(row).Backward(p[scale], gradient, grad[scale], grad[shift]);
    };
    const bool carries_normed = options.norm == LstmNorm::kSummedGates;
    Row grad_cell = grad_h * o * (1.0 - squashed * squashed);
    if (carries_normed) grad_cell += grad_c;
    grad_cell = through_norm(cell, grad_cell, &T::cell_norm_scale, &T::cell_norm_shift);
    if (!carries_normed) grad_cell += grad_c;

    const auto unless_clipped = [&](Row gradient) {
      gradient[clipped] = 0;
      return gradient;
    };
    Row grad_gates(4 * hidden);
    grad_gates[Columns(0, hidden)] = unless_clipped(grad_cell * g * i * (1.0 - i));
    grad_gates[Columns(hidden, hidden)] = unless_clipped(grad_cell * c_in * f * (1.0 - f));
    grad_gates[Columns(2 * hidden, hidden)] = unless_clipped(grad_cell * i * (1.0 - g * g));
    grad_gates[Columns(3 * hidden, hidden)] = grad_h * squashed * o * (1.0 - o);
    grad_c = unless_clipped(grad_cell * f);
    Add(grad[&T::bias_ih], {}, grad_gates);
    Add(grad[&T::bias_hh], {}, grad_gates);

    const bool each = options.norm == LstmNorm::kEachProduct;
    const Row grad_from_x = through_norm(each ? from_x : Row(from_x + from_h), grad_gates,
                                         &T::gate_norm_scale, &T::gate_norm_shift);
    const Row grad_from_h =
        each ? through_norm(from_h, grad_gates, &T::recurrent_norm_scale, &T::recurrent_norm_shift)
             : grad_from_x;
    grad_h = AffineBackward(h_in, p[&T::weight_hh], grad_from_h, grad[&T::weight_hh]);
    return AffineBackward(x, p[&T::weight_ih], grad_from_x, grad[&T::weight_ih]);
  }

  // The gates, or with a norm the products.
  Row ToSave() const {
    if (options.norm == LstmNorm::kSummedGates) return from_x + from_h;
    Row joined(CellShapeOf(options).product_width());
    int64_t column = 0;
    for (const Row& part :
         options.norm == LstmNorm::kNone ? Sequence{i, f, g, o} : Sequence{from_x, from_h}) {
      joined[Columns(column, std::ssize(part))] = part;
      column += std::ssize(part);
    }
    return joined;
  }
  Normalization Normed(const Row& row) const { return {row, options.epsilon}; }

  const LstmOptions& options;
  Row x, h_in, c_in;
  Row from_x, from_h, i, f, g, o, cell, squashed;
  std::valarray<bool> clipped;
  Row h_out, c_out;
};

// All layers on one sample. Backward runs it again, and keeps nothing from the forward call.
class SamplePass {
 public:
  SamplePass(const LstmTensors& t, const LstmOptions& options, int64_t sample)
      : t_(t),
        options_(options),
        recurrence_(RecurrenceOf(t, options)),
        sample_(sample),
        length_(recurrence_.Length(sample)) {}

  void Forward(const LstmTensors& out) {
    Sequence below;
    for (int64_t step = 0; step < length_; ++step) below.push_back(Read(t_.x, {step, sample_}));
    for (int64_t layer = 0; layer < options_.num_layers; ++layer) {
      Drop(layer, below);
      Sequence above(length_, Filled(options_.directions() * options_.output_size()));
      for (int64_t direction = 0; direction < options_.directions(); ++direction) {
        ForwardUnit(Unit(layer, direction), below, above, out);
      }
      below = above;
      for (int64_t step = 0; step < length_; ++step) {
        Save(out.saved_outputs, layer, step, above[step]);
      }
    }
    for (int64_t step = 0; step < length_; ++step) Write(out.y, {step, sample_}, below[step]);
  }

  void Backward(const LstmTensors& grad) const {
    Sequence above;
    for (int64_t step = 0; step < length_; ++step) above.push_back(Read(grad.y, {step, sample_}));
    for (int64_t layer = options_.num_layers - 1; layer >= 0; --layer) {
      Sequence below(length_, Filled(t_.weight_ih[Unit(layer, 0).index].shape[1]));
      for (int64_t direction = 0; direction < options_.directions(); ++direction) {
        BackwardUnit(Unit(layer, direction), above, below, grad);
      }
      Drop(layer, below);
      above = below;
    }
    for (int64_t step = 0; step < length_; ++step) Write(grad.x, {step, sample_}, above[step]);
  }

 private:
  RecurrentUnit Unit(int64_t layer, int64_t direction) const {
    return {recurrence_, layer, direction};
  }

  // Where the CPU's kernels look for it: with no gaps, by plane, step and then falling length.
  void Save(const Tensor& saved, int64_t plane, int64_t step, const Row& values) const {
    const int64_t steps = t_.x.shape[0], batch = t_.x.shape[1];
    int64_t row = 0;
    for (int64_t other = 0; saved && other < batch; ++other) {
      const int64_t length = recurrence_.Length(other);
      const bool comes_first = length > length_ || (length == length_ && other < sample_);
      row += plane * length + std::min(length, step) + (comes_first ? 1 : 0);
    }
    Write(saved, {row / batch / steps, row / batch % steps, row % batch}, values);
  }

  void Drop(int64_t layer, Sequence& rows) const {
    for (int64_t step = 0; step < length_; ++step) {
      rows[step] *=
          DropoutFactors(recurrence_.InputDropout(layer), {step, sample_}, std::ssize(rows[step]));
    }
  }
  Row RecurrentMask(const RecurrentUnit& unit) const {
    return DropoutFactors(recurrence_.RecurrentDropout(unit.index), {0, sample_},
                          options_.output_size());
  }

  void ForwardUnit(const RecurrentUnit& unit, const Sequence& below, Sequence& above,
                   const LstmTensors& out) {
    Row h = Read(t_.hx, {unit.index, sample_}, options_.output_size());
    Row c = Read(t_.cx, {unit.index, sample_}, options_.state_size);
    for (int64_t n = 0, step = unit.FirstStep(sample_); n < length_; ++n, step = unit.Next(step)) {
      if (unit.Resets(step, sample_)) h = 0, c = 0;
      const Step& taken = steps_.emplace_back(Parameters{t_, unit.index}, options_, below[step],
                                              h * RecurrentMask(unit), c);
      h = taken.h_out, c = taken.c_out;
      above[step][Columns(unit.column, options_.output_size())] = h;
      Write(out.cells, {unit.index, step, sample_}, c);
      Save(out.saved_cells, unit.index, step, c);
      Save(out.saved_products, unit.index, step, taken.ToSave());
    }
    Write(out.hy, {unit.index, sample_}, h);
    Write(out.cy, {unit.index, sample_}, c);
  }

  void BackwardUnit(const RecurrentUnit& unit, const Sequence& above, Sequence& below,
                    const LstmTensors& grad) const {
    Row grad_h = Read(grad.hy, {unit.index, sample_}, options_.output_size());
    Row grad_c = Read(grad.cy, {unit.index, sample_}, options_.state_size);
    for (int64_t n = length_, step = unit.LastStep(sample_); n-- > 0; step = unit.Previous(step)) {
      grad_h += above[step][Columns(unit.column, options_.output_size())];
      grad_c += Read(grad.cells, {unit.index, step, sample_}, options_.state_size);
      below[step] += steps_[unit.index * length_ + n].Backward({t_, unit.index}, {grad, unit.index},
                                                               grad_h, grad_c);
      grad_h *= RecurrentMask(unit);
      if (unit.Resets(step, sample_)) grad_h = 0, grad_c = 0;
    }
    Write(grad.hx, {unit.index, sample_}, grad_h);
    Write(grad.cx, {unit.index, sample_}, grad_c);
  }

  const LstmTensors& t_;
  const LstmOptions& options_;
  Recurrence recurrence_;
  int64_t sample_;
  int64_t length_;
  std::vector<Step> steps_;  // By unit, and then in the order taken.
};

}  // namespace

template <>
void Run(Context& context, const LstmTensors& t, const LstmOptions& options) {
  if (context.planning()) return;
  Zero({t.y, t.cells, t.saved_products, t.saved_cells, t.saved_outputs});
  for (int64_t sample = 0; sample < t.x.shape[1]; ++sample)
    SamplePass(t, options, sample).Forward(t);
}

template <>
void Run(Context& context, const Backward<LstmTensors>& t, const LstmOptions& options) {
  if (context.planning()) return;
  const auto& [forward, grad] = t;
  Zero({grad.x});
  Zero({grad.weight_ih, grad.weight_hh, grad.weight_hr, grad.bias_ih, grad.bias_hh,
        grad.gate_norm_scale, grad.gate_norm_shift, grad.recurrent_norm_scale,
        grad.recurrent_norm_shift, grad.cell_norm_scale, grad.cell_norm_shift});
  for (int64_t sample = 0; sample < forward.x.shape[1]; ++sample) {
    SamplePass pass(forward, options, sample);
    pass.Forward({});
    pass.Backward(grad);
  }
}

}  // namespace seqfuse::reference
