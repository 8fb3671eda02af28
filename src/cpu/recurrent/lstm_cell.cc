// The LSTM on the CPU: its cell, and the two kernels that hand it to the time loops.
#include "cpu/targets.h"
#include "ops/lstm/geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/lstm_cell.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/time_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

struct Gates {
  Vec i, f, g, o;
};

// Rows that hold the four gates side by side, or their products or gradients.
struct GateRows {
  EvenRows rows;
  int64_t hidden;

  HWY_INLINE EvenRows operator[](int gate) const { return rows + gate * hidden; }
  template <class Place>
  HWY_INLINE Gates Load(Place at) const {
    return {at.Load((*this)[0]), at.Load((*this)[1]), at.Load((*this)[2]), at.Load((*this)[3])};
  }
  template <class Place>
  HWY_INLINE void Store(Place at, const Gates& gates) const {
    at.Store((*this)[0], gates.i);
    at.Store((*this)[1], gates.f);
    at.Store((*this)[2], gates.g);
    at.Store((*this)[3], gates.o);
  }
};

HWY_INLINE Gates Activated(const Gates& sums, const Gates& biases) {
  return {Sigmoid(sums.i + biases.i), Sigmoid(sums.f + biases.f), Tanh(sums.g + biases.g),
          Sigmoid(sums.o + biases.o)};
}

HWY_INLINE Vec FreeCell(const Gates& gates, Vec c_in) {
  return hn::MulAdd(gates.f, c_in, gates.i * gates.g);
}

struct Clip {
  bool active, nan_too;
  float low, high;

  HWY_INLINE hn::Mask<FloatTag> Raises(Vec cell) const {
    return nan_too ? hn::Not(cell >= Splat(low)) : cell < Splat(low);
  }
  HWY_INLINE Vec operator()(Vec cell) const {
    return active ? hn::IfThenElse(Raises(cell), Splat(low), AtMost(cell, Splat(high))) : cell;
  }
  HWY_INLINE hn::Mask<FloatTag> Changes(Vec cell) const {
    return active ? hn::Or(Raises(cell), cell > Splat(high)) : hn::FirstN(kFloats, 0);
  }
};

class LstmCell final : public Cell {
 public:
  LstmCell(const CellShape& shape, const LstmTensors& t, const LstmOptions& options, int64_t unit,
           float* scratch)
      : Cell(shape, t, unit, scratch),
        hidden_(options.state_size),
        carries_normed_(options.norm == LstmNorm::kSummedGates),
        clip_{options.lstm_state_clip_min.has_value(), options.lstm_state_clip_nan,
              static_cast<float>(options.lstm_state_clip_min.value_or(0)),
              static_cast<float>(options.lstm_state_clip_max.value_or(0))},
        gate_norms_(shape, t, unit, options.epsilon),
        cell_norm_(hidden_, options.epsilon, false, Entry(t.cell_norm_scale, unit).pointer<float>(),
                   Entry(t.cell_norm_shift, unit).pointer<float>()) {}

  // The output is o * tanh(c).
  void Forward(const ForwardRows& rows) override;
  void MultiplyAndForward(const ForwardRows& rows, const float* weight) override;
  void Backward(const BackwardRows& rows) override;

 private:
  HWY_NOINLINE void NormalizeCell(const float* cell, float* shown) {
    cell_moments_ = cell_norm_.Measure(cell);
    cell_norm_.Forward(cell, cell_moments_, shown);
  }

  int64_t hidden_;
  bool carries_normed_;
  Clip clip_;
  GateNorms gate_norms_;
  RowNorm cell_norm_;
  Moments cell_moments_{};
};

HWY_FLATTEN void LstmCell::Forward(const ForwardRows& rows) {
  const int64_t hidden = hidden_;
  const EvenRows c = rows.c, output = rows.output;
  const GateRows bias = {{biases}, hidden};
  GateRows sums = {rows.products, hidden}, saved = {rows.saved, hidden};
  if (shape.normed) {
    if (rows.saved) CopyRow(rows.products[0], rows.saved[0], shape.saved_width);
    gate_norms_.Forward(rows.products[0], normed);
    sums.rows = {normed}, saved.rows = {};
  }
  ForEachPlace(rows.count, hidden, [=, clip = clip_](auto at) {
    const Gates gates = Activated(sums.Load(at), bias.Load(at));
    at.Store(c, clip(FreeCell(gates, at.Load(c))));
    at.Store(output, gates.o);
    if (saved.rows) saved.Store(at, gates);
  });
  const EvenRows shown = shape.normed && !carries_normed_ ? EvenRows{spare} : c;
  if (shape.normed) NormalizeCell(c[0], shown[0]);
  MapPlaces<4>(
      rows.count, hidden, [=](auto at) { return Tanh(at.Load(shown)); },
      [=](auto at, Vec tanh) { at.Store(output, at.Load(output) * tanh); });
}

HWY_FLATTEN void LstmCell::MultiplyAndForward(const ForwardRows& rows, const float* weight) {
  const GateRows from_x = {rows.products, hidden_}, bias = {{biases}, hidden_};
  MapLoneRow<4>(
      rows.output[0], hidden_, weight,
      [=](auto at, const Vec* from_h) {
        const auto [i, f, g, o] = from_x.Load(at);
        return Activated({i + from_h[0], f + from_h[1], g + from_h[2], o + from_h[3]},
                         bias.Load(at));
      },
      [rows, clip = clip_, saved = GateRows{rows.saved, hidden_}](auto at, const Gates& gates) {
        const Vec cell = clip(FreeCell(gates, at.Load(rows.c)));
        at.Store(rows.output, gates.o * Tanh(cell));
        at.Store(rows.c, cell);
        if (saved.rows) saved.Store(Exactly(at), gates);
      });
}

HWY_FLATTEN void LstmCell::Backward(const BackwardRows& rows) {
  const int64_t hidden = hidden_;
  const EvenRows c_in = rows.c_in, output = rows.output, grad_output = rows.grad_output,
                 grad_c = rows.grad_c;
  const Clip clip = clip_;
  // With a norm, the products are still needed after the gates' gradients are known.
  const GateRows grad_gates = {shape.normed ? EvenRows{normed} : rows.products, hidden};
  // Gates that were not saved are taken again, where their gradients will replace them.
  const bool again = shape.normed || shape.recomputes;
  const GateRows gates = again ? grad_gates : GateRows{rows.saved, hidden};
  const EvenRows cell = {spare}, shown = shape.normed ? cell + hidden : rows.state;
  if (shape.normed) gate_norms_.Forward(ProductsIn(rows)[0], normed);
  if (again) {
    ForEachPlace(rows.count, hidden,
                 [=, bias = GateRows{{biases}, hidden}, has_norm = shape.normed](auto at) {
                   const Gates activated = Activated(gates.Load(at), bias.Load(at));
                   gates.Store(at, activated);
                   if (has_norm) at.Store(cell, clip(FreeCell(activated, at.Load(c_in))));
                 });
  }
  if (shape.normed) NormalizeCell(cell[0], shown[0]);

  const Vec one = Splat(1);
  const auto emit = [=, sums = GateRows{rows.sums, hidden}](auto at, int gate, Vec gradient) {
    at.Store(grad_gates[gate], gradient);
    AddAt(at, sums[gate], gradient);
  };
  // Into the value under the tanh. Only Ba's cell carries on something else than that.
  const bool apart = shape.normed && !carries_normed_;
  const EvenRows grad_shown = apart ? shown : grad_c;
  MapPlaces<4>(
      rows.count, hidden, [=](auto at) { return Tanh(at.Load(shown)); },
      [=](auto at, Vec tanh) {
        const Vec o = at.Load(gates[3]), through_o = at.Load(grad_output) * o;
        if (output) at.Store(output, o * tanh);
        at.Store(grad_shown, hn::MulAdd(through_o, hn::NegMulAdd(tanh, tanh, one),
                                        apart ? Zero() : at.Load(grad_c)));
        emit(at, 3, through_o * tanh * (one - o));
      });
  if (shape.normed) {
    const SumColumns columns(shape);
    cell_norm_.Backward(cell[0], cell_moments_, grad_shown[0],
                        {grad_c[0], rows.sums[0] + columns.cell_scale,
                         rows.sums[0] + columns.cell_shift, apart ? grad_c[0] : nullptr});
  }

  ForEachPlace(rows.count, hidden, [=](auto at) {
    const Vec i = at.Load(gates[0]), f = at.Load(gates[1]), g = at.Load(gates[2]);
    const Vec c = at.Load(c_in), through_i = at.Load(grad_c) * i, through_f = at.Load(grad_c) * f;
    const auto clipped = clip.Changes(FreeCell({i, f, g, one}, c));
    const auto passes = [&](Vec gradient) { return hn::IfThenZeroElse(clipped, gradient); };
    emit(at, 0, passes(through_i * g * (one - i)));
    emit(at, 1, passes(through_f * c * (one - f)));
    emit(at, 2, passes(through_i * hn::NegMulAdd(g, g, one)));
    at.Store(grad_c, passes(through_f));
  });
  if (shape.normed)
    gate_norms_.Backward(ProductsIn(rows)[0], normed, rows.products[0], rows.sums[0]);
}

}  // namespace

void LstmKernel(Context& context, const LstmTensors& t, const LstmOptions& options) {
  RunTimeLoop<LstmCell>(context, options, AsRecurrent(t));
}

void LstmBackwardKernel(Context& context, const Backward<LstmTensors>& t,
                        const LstmOptions& options) {
  RunTimeLoop<LstmCell>(context, options, AsRecurrent(t.forward), AsRecurrent(t.grad));
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Lstm, LstmKernel, .any_dtype = "x y", .any_strides = "resets")
SEQFUSE_EXPORT(seqfuse::LstmBackward, LstmBackwardKernel, .any_dtype = "x", .any_strides = "resets")
#endif
