// The LSTM on the CPU: its cell, and the two kernels that hand it to the time loops.
#include "cpu/targets.h"
#include "ops/lstm/geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/lstm_cell.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/time_loop-inl.h"
#include "cpu/simd/math-inl.h"
#include "cpu/simd/norm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

class LstmCell final : public Cell {
 public:
  static int64_t ScratchSize(const LstmOptions& options) { return 16 * Pitch(options.state_size); }

  // Backward adds the gradients of a sample's small parameters to a row of sums, in this order.
  enum Sum : uint8_t {
    kBias = 0,
    kGateScale = 4,
    kRecurrentScale = 8,
    kCellScale = 12,
    kCellShift = 13
  };
  static int64_t SumOffset(const LstmOptions& options, Sum sum) { return sum * options.state_size; }
  static int64_t SumsSize(const LstmOptions& options) {
    return (options.norm == LstmNorm::kNone ? 4 : 14) * options.state_size;
  }

  LstmCell(const LstmTensors& t, const LstmOptions& options, int64_t unit, float* scratch);

  // The output is o * tanh(c). It saves the gates themselves, unless a norm needs the products.
  void Forward(const ForwardRows& rows) override;
  // Takes the step again from what was saved, or in low-memory mode from the products.
  void Backward(const BackwardRows& rows) override;

 private:
  bool normed() const { return options_.norm != LstmNorm::kNone; }
  void ActivateGates(const float* products);
  void Advance(const float* gates, const float* c_in, float* c_out, float* output);

  const LstmOptions& options_;
  int64_t hidden_;
  int64_t saved_width_;
  bool streams_;
  RowNorm gate_norm_, recurrent_norm_, cell_norm_;
  Moments gate_moments_{}, recurrent_moments_{}, cell_moments_{};
  float* bias_;      // [4 hidden]: both biases and the gate norms' shifts, summed.
  float* gates_;     // [4 hidden]: i, f, g and o; in backward, then their gradients.
  float* spare_;     // [4 hidden]
  float* cell_;      // f * c_in + i * g, clipped.
  float* clipped_;   // Non-zero where clipping changed it.
  float* squashed_;  // The tanh in the output.
};

LstmCell::LstmCell(const LstmTensors& t, const LstmOptions& options, int64_t unit, float* scratch)
    : options_(options),
      hidden_(options.state_size),
      saved_width_(CellShapeOf(options).product_width()),
      streams_(Streams(t.saved_products)),
      gate_norm_(4 * hidden_, options.epsilon, false,
                 Entry(t.gate_norm_scale, unit).pointer<float>()),
      recurrent_norm_(4 * hidden_, options.epsilon, false,
                      Entry(t.recurrent_norm_scale, unit).pointer<float>()),
      cell_norm_(hidden_, options.epsilon, false, Entry(t.cell_norm_scale, unit).pointer<float>(),
                 Entry(t.cell_norm_shift, unit).pointer<float>()),
      bias_(scratch),
      gates_(bias_ + 4 * Pitch(hidden_)),
      spare_(gates_ + 4 * Pitch(hidden_)),
      cell_(spare_ + 4 * Pitch(hidden_)),
      clipped_(cell_ + Pitch(hidden_)),
      squashed_(clipped_ + Pitch(hidden_)) {
  FillRow(bias_, 4 * hidden_);
  for (const TensorList list : {t.bias_ih, t.bias_hh, t.gate_norm_shift, t.recurrent_norm_shift}) {
    if (const Tensor& term = Entry(list, unit)) AddRow(term.pointer<float>(), bias_, 4 * hidden_);
  }
}

void LstmCell::ActivateGates(const float* products) {
  const int64_t hidden = hidden_;
  const float* summed = products;
  if (normed()) {
    gate_moments_ = gate_norm_.Measure(products);
    gate_norm_.Forward(products, gate_moments_, gates_);
    summed = gates_;
  }
  if (options_.norm == LstmNorm::kEachProduct) {
    // The first norm's result goes in as the second's shift.
    RowNorm adding = recurrent_norm_;
    adding.shift = gates_;
    recurrent_moments_ = adding.Measure(products + 4 * hidden);
    adding.Forward(products + 4 * hidden, recurrent_moments_, gates_);
  }
  const auto activate = [&](int64_t first, int64_t count, const auto& function) {
    const float *from = summed + first * hidden, *bias = bias_ + first * hidden;
    MapVectors(
        count * hidden, [=](auto at) { return function(at.Load(from) + at.Load(bias)); },
        [to = gates_ + first * hidden](auto at, Vec gate) { at.Store(to, gate); });
  };
  const auto sigmoid = [](Vec x) { return Sigmoid(x); };
  activate(0, 2, sigmoid);
  activate(2, 1, [](Vec x) { return Tanh(x); });
  activate(3, 1, sigmoid);
}

void LstmCell::Forward(const ForwardRows& rows) {
  ActivateGates(rows.products);
  Advance(gates_, rows.c, rows.c, rows.output);
  if (rows.saved) SaveRow(normed() ? rows.products : gates_, rows.saved, saved_width_, streams_);
}

void LstmCell::Advance(const float* gates, const float* c_in, float* c_out, float* output) {
  const int64_t hidden = hidden_;
  const float *i = gates, *f = i + hidden, *g = f + hidden, *o = g + hidden;
  float *cell = cell_, *squashed = squashed_;
  ForEachVector(hidden, [=](auto at) {
    at.Store(cell, hn::MulAdd(at.Load(f), at.Load(c_in), at.Load(i) * at.Load(g)));
  });
  if (options_.lstm_state_clip_min && options_.lstm_state_clip_max) {
    const Vec low = Splat(static_cast<float>(*options_.lstm_state_clip_min));
    const Vec high = Splat(static_cast<float>(*options_.lstm_state_clip_max));
    ForEachVector(hidden, [=, clipped = clipped_, nan_too = options_.lstm_state_clip_nan](auto at) {
      const Vec raw = at.Load(cell);
      const auto raised = nan_too ? hn::Not(raw >= low) : raw < low;
      at.Store(clipped, hn::IfThenElseZero(hn::Or(raised, raw > high), Splat(1)));
      at.Store(cell, hn::IfThenElse(raised, low, AtMost(raw, high)));
    });
  }
  const float* shown = cell;
  if (normed()) {
    cell_moments_ = cell_norm_.Measure(cell);
    cell_norm_.Forward(cell, cell_moments_, squashed);
    shown = squashed;
  }
  const float* carried = options_.norm == LstmNorm::kSummedGates ? shown : cell;
  if (c_out) CopyRow(carried, c_out, hidden);
  float* product = output ? output : spare_;
  MapVectors(
      hidden, [=](auto at) { return Tanh(at.Load(shown)); },
      [=](auto at, Vec tanh) {
        at.Store(squashed, tanh);
        at.Store(product, at.Load(o) * tanh);
      });
}

void LstmCell::Backward(const BackwardRows& rows) {
  const float* saved = options_.low_memory ? rows.products : rows.saved;
  const float *c_in = rows.c_in, *grad_output = rows.grad_output;
  float *grad_c = rows.grad_c, *grad_products = rows.products;
  const float* gates = saved;
  if (normed() || options_.low_memory) ActivateGates(saved), gates = gates_;
  Advance(gates, c_in, nullptr, rows.output);
  const int64_t hidden = hidden_;
  const auto sum = [&](Sum which) { return rows.sums + SumOffset(options_, which); };
  const float* squashed = squashed_;
  // With a norm, the products are still needed after the gates' gradients are known.
  float* grad_gates = normed() ? gates_ : grad_products;
  float* grad_bias = sum(kBias);
  const auto emit = [=](auto at, int gate, Vec gradient) {
    at.Store(grad_gates + gate * hidden, gradient);
    at.Store(grad_bias + gate * hidden, at.Load(grad_bias + gate * hidden) + gradient);
  };
  const Vec one = Splat(1);

  // Into the value under the tanh. Only Ba's cell carries on something else than that.
  const bool apart = options_.norm == LstmNorm::kEachProduct;
  float* grad_shown = apart ? spare_ : grad_c;
  ForEachVector(hidden, [=](auto at) {
    const Vec o = at.Load(gates + 3 * hidden), tanh = at.Load(squashed);
    const Vec through_o = at.Load(grad_output) * o;
    at.Store(grad_shown, hn::MulAdd(through_o, hn::NegMulAdd(tanh, tanh, one),
                                    apart ? Zero() : at.Load(grad_c)));
    emit(at, 3, through_o * tanh * (one - o));
  });
  if (normed()) {
    cell_norm_.Backward(cell_, cell_moments_, grad_shown,
                        {grad_c, sum(kCellScale), sum(kCellShift), apart ? grad_c : nullptr});
  }

  const float* clipped = options_.lstm_state_clip_min ? clipped_ : nullptr;
  ForEachVector(hidden, [=](auto at) {
    const auto passes = [&](Vec gradient) {
      return clipped ? hn::IfThenElseZero(at.Load(clipped) == Zero(), gradient) : gradient;
    };
    const Vec i = at.Load(gates), f = at.Load(gates + hidden), g = at.Load(gates + 2 * hidden);
    const Vec through_i = at.Load(grad_c) * i, through_f = at.Load(grad_c) * f;
    emit(at, 0, passes(through_i * g * (one - i)));
    emit(at, 1, passes(through_f * at.Load(c_in) * (one - f)));
    emit(at, 2, passes(through_i * hn::NegMulAdd(g, g, one)));
    at.Store(grad_c, passes(through_f));
  });

  if (!normed()) return;
  gate_norm_.Backward(saved, gate_moments_, grad_gates, {grad_products, sum(kGateScale)});
  if (!apart) return;
  recurrent_norm_.Backward(saved + 4 * hidden, recurrent_moments_, grad_gates,
                           {grad_products + 4 * hidden, sum(kRecurrentScale)});
}

RecurrentTensors TensorsOf(const LstmTensors& t) {
  return {t.x,  t.hx, t.cx,    t.weight_ih,      t.weight_hh,   t.weight_hr,    t.y,
          t.hy, t.cy, t.cells, t.saved_products, t.saved_cells, t.saved_outputs};
}

}  // namespace

void LstmKernel(Context& context, const LstmTensors& t, const LstmOptions& options) {
  RunForwardLoop(context, RecurrenceOf(t, options), TensorsOf(t),
                 CellMaker<LstmCell>(context, t, options));
}

void LstmBackwardKernel(Context& context, const Backward<LstmTensors>& t,
                        const LstmOptions& options) {
  const auto& [forward, grad] = t;
  const auto at = [&](LstmCell::Sum sum) { return LstmCell::SumOffset(options, sum); };
  using enum LstmCell::Sum;
  const ParameterSums::Gradient gradients[] = {{grad.bias_ih, at(kBias)},
                                               {grad.bias_hh, at(kBias)},
                                               {grad.gate_norm_shift, at(kBias)},
                                               {grad.recurrent_norm_shift, at(kBias)},
                                               {grad.gate_norm_scale, at(kGateScale)},
                                               {grad.recurrent_norm_scale, at(kRecurrentScale)},
                                               {grad.cell_norm_scale, at(kCellScale)},
                                               {grad.cell_norm_shift, at(kCellShift)}};
  RunBackwardLoop(context, RecurrenceOf(forward, options), TensorsOf(forward), TensorsOf(grad),
                  CellMaker<LstmCell>(context, forward, options),
                  {LstmCell::SumsSize(options), gradients});
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Lstm, LstmKernel, .any_dtype = "x y", .any_strides = "resets")
SEQFUSE_EXPORT(seqfuse::LstmBackward, LstmBackwardKernel, .any_dtype = "x", .any_strides = "resets")
#endif
