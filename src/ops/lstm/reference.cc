#include "ops/recurrent/reference.h"

#include <algorithm>
#include <cmath>

#include "ops/lstm/geometry.h"

namespace seqfuse::reference {
namespace {

using T = LstmTensors;

struct LstmStep final : Step {
  LstmStep(const StepInputs& inputs, const LstmOptions& options)
      : Step(inputs), options(options), sum(*this, options.norm, options.epsilon) {
    const int64_t hidden = options.state_size;
    const Row gates = sum.Value();
    i = Sigmoid(gates[Columns(0, hidden)]);
    f = Sigmoid(gates[Columns(hidden, hidden)]);
    g = std::tanh(Row(gates[Columns(2 * hidden, hidden)]));
    o = Sigmoid(gates[Columns(3 * hidden, hidden)]);

    cell = f * c + i * g;
    clipped.resize(hidden);
    if (options.lstm_state_clip_min && options.lstm_state_clip_max) {
      const double low = *options.lstm_state_clip_min, high = *options.lstm_state_clip_max;
      for (int64_t j = 0; j < hidden; ++j) {
        const bool replaces_nan = options.lstm_state_clip_nan && std::isnan(cell[j]);
        clipped[j] = replaces_nan || cell[j] < low || cell[j] > high;
        cell[j] = replaces_nan ? low : std::clamp(cell[j], low, high);
      }
    }
    const Row shown = normed() ? Normalization(cell, options.epsilon)
                                     .Forward(p[&T::cell_norm_scale], p[&T::cell_norm_shift])
                               : cell;
    c_out = options.norm == LstmNorm::kSummedGates ? shown : cell;
    squashed = std::tanh(shown);
    h_out = options.projection_size ? Affine(o * squashed, p[&T::weight_hr]) : Row(o * squashed);
    saved = normed() ? sum.Products() : Joined({i, f, g, o});
  }

  Row Backward(const Parameters& grad, Row& grad_h, Row& grad_c) const override {
    if (options.projection_size) {
      grad_h = AffineBackward(o * squashed, p[&T::weight_hr], grad_h, grad[&T::weight_hr]);
    }
    const bool carries_normed = options.norm == LstmNorm::kSummedGates;
    Row grad_cell = grad_h * o * (1.0 - squashed * squashed);
    if (carries_normed) grad_cell += grad_c;
    if (normed()) {
      grad_cell = Normalization(cell, options.epsilon)
                      .Backward(p[&T::cell_norm_scale], grad_cell, grad[&T::cell_norm_scale],
                                grad[&T::cell_norm_shift]);
    }
    if (!carries_normed) grad_cell += grad_c;

    const auto unless_clipped = [&](Row gradient) {
      gradient[clipped] = 0;
      return gradient;
    };
    grad_c = unless_clipped(grad_cell * f);
    const Row grad_gates =
        Joined({unless_clipped(grad_cell * g * i * (1.0 - i)),
                unless_clipped(grad_cell * c * f * (1.0 - f)),
                unless_clipped(grad_cell * i * (1.0 - g * g)), grad_h * squashed * o * (1.0 - o)});
    return sum.Backward(grad, grad_gates, grad_h);
  }

  bool normed() const { return options.norm != LstmNorm::kNone; }

  const LstmOptions& options;
  GateSum sum;
  Row i, f, g, o, cell, squashed;
  std::valarray<bool> clipped;
};

}  // namespace

template <>
void Run(Context& context, const LstmTensors& t, const LstmOptions& options) {
  RunRecurrent<LstmStep>(context, options, t);
}

template <>
void Run(Context& context, const Backward<LstmTensors>& t, const LstmOptions& options) {
  RunRecurrent<LstmStep>(context, options, t.forward, &t.grad);
}

}  // namespace seqfuse::reference
