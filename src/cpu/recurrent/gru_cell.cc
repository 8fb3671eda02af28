// The GRU on the CPU: a cell for each of its forms, and the two kernels that hand one to the time
// loops. In both, c is h as it was before dropout.
#include "cpu/targets.h"
#include "ops/gru/geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/gru_cell.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/time_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// Rows in blocks of `hidden` columns.
struct Blocks {
  EvenRows rows;
  int64_t hidden;

  HWY_INLINE EvenRows operator[](int block) const { return rows + block * hidden; }
};
// The blocks of the products are r, z and n from x, and then the same from h. Saved gates, biases
// and sums have the first three, and then the term for n that comes from h.
enum Block : uint8_t { kR, kZ, kN, kFromH };

// Enough to hide a tanh's latency, and few enough for the gates to stay in registers.
constexpr size_t kChains = kRegisters / 8;

// r or z. The term from h comes last, since it is the one that a step waits for.
template <class Place>
HWY_INLINE Vec Gate(Place at, Blocks products, Blocks bias, Block gate, Vec from_h) {
  return Sigmoid(at.Load(products[gate]) + at.Load(bias[gate]) + from_h);
}
template <class Place>
HWY_INLINE Vec Gate(Place at, Blocks products, Blocks bias, Block gate) {
  return Gate(at, products, bias, gate, at.Load(products[kFromH + gate]));
}

struct Update {
  Vec z, n;

  HWY_INLINE Vec Blend(Vec h) const { return hn::MulAdd(z, h - n, n); }
  // The gradients under the sigmoid of z and under the tanh of n, given that of the blend.
  HWY_INLINE Update Backward(Vec h, Vec gradient) const {
    const Vec through_n = gradient * (Splat(1) - z);
    return {through_n * z * (h - n), through_n * hn::NegMulAdd(n, n, Splat(1))};
  }
};

// What the two forms share: their norms. Each product has one for r and z together, and one for n.
class GruCell : public Cell {
 public:
  GruCell(const CellShape& shape, const RecurrentTensors& t, const GruOptions& options,
          int64_t unit, float* scratch)
      : Cell(shape, t, unit, scratch),
        hidden(options.state_size),
        norms{NormOf(kGatesFromX, t, options, unit), NormOf(kNFromX, t, options, unit),
              NormOf(kGatesFromH, t, options, unit), NormOf(kNFromH, t, options, unit)} {}

 protected:
  ~GruCell() = default;

  enum Part : uint8_t { kGatesFromX, kNFromX, kGatesFromH, kNFromH };
  using Parts = std::initializer_list<Part>;

  Blocks InBlocks(EvenRows rows) const { return {rows, hidden}; }
  int64_t Column(Part part) const { return (part / 2 * kFromH + part % 2 * kN) * hidden; }

  // The products as the gates see them. With a norm, only `parts` of them.
  Blocks Seen(EvenRows products, Parts parts) {
    if (!shape.normed) return InBlocks(products);
    for (const Part part : parts)
      norms[part].Forward(products[0] + Column(part), normed + Column(part));
    return InBlocks({normed});
  }
  // Once their gradients have replaced them.
  void SeenBackward(const BackwardRows& rows, Parts parts) const {
    if (!shape.normed) return;
    for (const Part part : parts) {
      norms[part].Backward(ProductsIn(rows)[0] + Column(part), normed + Column(part),
                           rows.products[0] + Column(part), rows.sums[0]);
    }
  }
  bool saves_gates() const { return !shape.normed && !shape.recomputes; }

  int64_t hidden;
  ProductNorm norms[4];

 private:
  ProductNorm NormOf(Part part, const RecurrentTensors& t, const GruOptions& options,
                     int64_t unit) const {
    const bool from_x = part < kGatesFromH;
    return {Entry(from_x ? t.gate_norm_scale : t.recurrent_norm_scale, unit),
            from_x ? SumColumns(shape).gate_scale : SumColumns(shape).recurrent_scale,
            part % 2 == 0 ? Range{0, 2 * hidden} : Range{2 * hidden, 3 * hidden}, options.epsilon};
  }
};

// One step of the form that resets after the product.
struct Gates {
  Vec r;
  Update update;
  Vec from_h;  // What r multiplies.

  template <class Place>
  static HWY_INLINE Gates Of(Place at, Blocks products, Blocks bias, const Vec* recurrent) {
    const Vec r = Gate(at, products, bias, kR, recurrent[kR]);
    const Vec from_h = recurrent[kN] + at.Load(bias[kFromH]);
    const Vec n = Tanh(hn::MulAdd(r, from_h, at.Load(products[kN]) + at.Load(bias[kN])));
    return {r, {Gate(at, products, bias, kZ, recurrent[kZ]), n}, from_h};
  }
  template <class Place>
  static HWY_INLINE Gates Of(Place at, Blocks products, Blocks bias) {
    const Vec recurrent[] = {at.Load(products[kFromH + kR]), at.Load(products[kFromH + kZ]),
                             at.Load(products[kFromH + kN])};
    return Of(at, products, bias, recurrent);
  }

  template <class Place>
  HWY_INLINE void Store(Place at, Blocks to) const {
    at.Store(to[kR], r);
    at.Store(to[kZ], update.z);
    at.Store(to[kN], update.n);
    at.Store(to[kFromH], from_h);
  }
};

// n = tanh(x · w + r * (h · u))
class ResetAfterCell final : public GruCell {
  auto Finisher(const ForwardRows& rows) const {
    const Blocks saved = InBlocks(saves_gates() ? rows.saved : EvenRows());
    return [saved, c = rows.c, output = rows.output](auto at, const Gates& gates) {
      const Vec h = gates.update.Blend(at.Load(c));
      at.Store(output, h);
      at.Store(c, h);
      if (saved.rows) gates.Store(Exactly(at), saved);
    };
  }

 public:
  using GruCell::GruCell;

  HWY_FLATTEN void Forward(const ForwardRows& rows) override {
    if (shape.normed && rows.saved) CopyRow(rows.products[0], rows.saved[0], shape.saved_width);
    const Blocks products = Seen(rows.products, {kGatesFromX, kNFromX, kGatesFromH, kNFromH});
    MapPlaces<kChains>(
        rows.count, hidden,
        [=, bias = InBlocks({biases})](auto at) { return Gates::Of(at, products, bias); },
        Finisher(rows));
  }

  HWY_FLATTEN void MultiplyAndForward(const ForwardRows& rows, const float* weight) override {
    const Blocks products = InBlocks(rows.products), bias = InBlocks({biases});
    MapLoneRow<3>(
        rows.output[0], hidden, weight,
        [=](auto at, const Vec* recurrent) { return Gates::Of(at, products, bias, recurrent); },
        Finisher(rows));
  }

  HWY_FLATTEN void Backward(const BackwardRows& rows) override {
    const Parts all = {kGatesFromX, kNFromX, kGatesFromH, kNFromH};
    // Gates that were not saved are taken again, where their gradients will replace them.
    const Blocks work = Seen(shape.normed ? ProductsIn(rows) : rows.products, all);
    if (!saves_gates()) {
      MapPlaces<kChains>(
          rows.count, hidden,
          [=, bias = InBlocks({biases})](auto at) { return Gates::Of(at, work, bias); },
          [=](auto at, const Gates& gates) { gates.Store(at, work); });
    }
    const Blocks gates = saves_gates() ? InBlocks(rows.saved) : work, sums = InBlocks(rows.sums);
    ForEachPlace(rows.count, hidden, [rows, gates, work, sums](auto at) {
      const Update update = {at.Load(gates[kZ]), at.Load(gates[kN])};
      const Vec r = at.Load(gates[kR]), incoming = at.Load(rows.grad_output) + at.Load(rows.grad_c);
      const Update into = update.Backward(at.Load(rows.c_in), incoming);
      const Vec through_r = into.n * r;
      const Vec into_r = through_r * at.Load(gates[kFromH]) * (Splat(1) - r);
      at.Store(rows.grad_c, incoming * update.z);
      const auto emit = [&](Block gate, Vec of_x, Vec of_h) {
        at.Store(work[gate], of_x);
        at.Store(work[kFromH + gate], of_h);
        AddAt(at, sums[gate], of_x);
      };
      emit(kR, into_r, into_r);
      emit(kZ, into.z, into.z);
      emit(kN, into.n, through_r);
      AddAt(at, sums[kFromH], through_r);
    });
    SeenBackward(rows, all);
  }
};

// n = tanh(x · w + (r * h) · u), where the loops take the last product as a projection.
class ResetBeforeCell final : public GruCell {
 public:
  using GruCell::GruCell;

  HWY_FLATTEN void Forward(const ForwardRows& rows) override {
    const Blocks products = Seen(rows.products, {kGatesFromX, kGatesFromH});
    MapPlaces<4>(
        rows.count, hidden,
        [=, bias = InBlocks({biases})](auto at) { return Gate(at, products, bias, kR); },
        [rows, saved = saves_gates() ? rows.saved : EvenRows()](auto at, Vec r) {
          at.Store(rows.output, r * Dropped(at, at.Load(rows.c), rows.masks));
          if (saved) at.Store(saved, r);
        });
  }

  HWY_FLATTEN void AfterProjection(const ForwardRows& rows) override {
    // The projected row comes last in what is saved.
    const int64_t others = shape.saved_width - hidden;
    for (int64_t row = 0; rows.saved && !saves_gates() && row < rows.count; ++row) {
      CopyRow(rows.products[row], rows.saved[row], others);
      CopyRow(rows.output[row], rows.saved[row] + others, hidden);
    }
    MapUpdates(
        rows.count, rows.products, rows.output,
        [rows, saved = InBlocks(saves_gates() ? rows.saved : EvenRows())](auto at, Update update) {
          const Vec h = update.Blend(at.Load(rows.c));
          at.Store(rows.output, h);
          at.Store(rows.c, h);
          if (saved.rows) at.Store(saved[kZ], update.z), at.Store(saved[kN], update.n);
        });
  }

  // The gradient for z waits in `output`, since its norm needs that for r as well.
  HWY_FLATTEN void AfterProjectionBackward(const BackwardRows& rows) override {
    const Blocks work = InBlocks(shape.normed ? EvenRows{normed} : rows.products);
    const auto finish = [rows, work, sums = InBlocks(rows.sums)](auto at, Update update) {
      const Vec incoming = at.Load(rows.grad_output) + at.Load(rows.grad_c);
      const Update into = update.Backward(at.Load(rows.c_in), incoming);
      at.Store(rows.grad_c, incoming * update.z);
      at.Store(rows.output, into.z);
      at.Store(work[kN], into.n);
      at.Store(rows.grad_output, into.n);
      AddAt(at, sums[kZ], into.z);
      AddAt(at, sums[kN], into.n);
    };
    if (saves_gates()) {
      return ForEachPlace(rows.count, hidden, [finish, saved = InBlocks(rows.saved)](auto at) {
        finish(at, Update{at.Load(saved[kZ]), at.Load(saved[kN])});
      });
    }
    const EvenRows projected = rows.saved + (shape.saved_width - hidden);
    MapUpdates(rows.count, ProductsIn(rows), projected, finish);
    if (!shape.normed) return;
    SeenBackward(rows, {kNFromX});
    norms[kNFromH].Backward(projected[0], rows.grad_output[0], rows.grad_output[0], rows.sums[0]);
  }

  HWY_FLATTEN void Backward(const BackwardRows& rows) override {
    const Parts parts = {kGatesFromX, kGatesFromH};
    const Blocks work = Seen(shape.normed ? ProductsIn(rows) : rows.products, parts);
    const EvenRows saved = saves_gates() ? rows.saved : EvenRows();
    ForEachPlace(rows.count, hidden, [rows, work, saved, bias = InBlocks({biases})](auto at) {
      const Vec r = saved ? at.Load(saved) : Gate(at, work, bias, kR);
      const Vec h = Dropped(at, at.Load(rows.c_in), rows.masks);
      const Vec through_r = at.Load(rows.grad_output) * r;
      const Vec into_r = through_r * h * (Splat(1) - r), into_z = at.Load(rows.output);
      at.Store(rows.output, r * h);
      AddAt(at, rows.grad_c, Dropped(at, through_r, rows.masks));
      AddAt(at, rows.sums, into_r);
      for (const int product : {0, int{kFromH}}) {
        at.Store(work[product + kR], into_r);
        at.Store(work[product + kZ], into_z);
      }
    });
    SeenBackward(rows, parts);
  }

 private:
  template <class Place>
  static HWY_INLINE Vec Dropped(Place at, Vec h, EvenRows masks) {
    return masks ? h * at.Load(masks) : h;
  }

  // Calls finish(place, z and n there).
  template <class Finish>
  HWY_INLINE void MapUpdates(int64_t count, EvenRows first_products, EvenRows projected,
                             const Finish& finish) {
    const Blocks products = Seen(first_products, {kGatesFromX, kNFromX, kGatesFromH});
    if (shape.normed) norms[kNFromH].Forward(projected[0], spare), projected = {spare};
    const auto update = [=, bias = InBlocks({biases})](auto at) {
      return Update{Gate(at, products, bias, kZ),
                    Tanh(at.Load(products[kN]) + at.Load(bias[kN]) + at.Load(projected))};
    };
    MapPlaces<2>(count, hidden, update, finish);
  }
};

template <class... Tensors>
void RunEitherForm(Context& context, const GruOptions& options, const Tensors&... tensors) {
  options.reset_before ? RunTimeLoop<ResetBeforeCell>(context, options, AsRecurrent(tensors)...)
                       : RunTimeLoop<ResetAfterCell>(context, options, AsRecurrent(tensors)...);
}

}  // namespace

void GruKernel(Context& context, const GruTensors& t, const GruOptions& options) {
  RunEitherForm(context, options, t);
}

void GruBackwardKernel(Context& context, const Backward<GruTensors>& t, const GruOptions& options) {
  RunEitherForm(context, options, t.forward, t.grad);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Gru, GruKernel, .any_dtype = "x y", .any_strides = "resets")
SEQFUSE_EXPORT(seqfuse::GruBackward, GruBackwardKernel, .any_dtype = "x", .any_strides = "resets")
#endif
