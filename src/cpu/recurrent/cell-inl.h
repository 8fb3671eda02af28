// What the time loops ask of a cell, and what cells are made of. A cell does the arithmetic between
// the products, for a few samples at a time, and alone knows its gates and what it saves.
#if defined(SEQFUSE_CPU_RECURRENT_CELL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_RECURRENT_CELL_INL_H_
#undef SEQFUSE_CPU_RECURRENT_CELL_INL_H_
#else
#define SEQFUSE_CPU_RECURRENT_CELL_INL_H_
#endif

#include "cpu/recurrent/rows.h"
#include "cpu/simd/norm-inl.h"
#include "ops/recurrence.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Some samples at one step: at most RowsAtOnce().
struct ForwardRows {
  int64_t count;
  EvenRows products;  // Other threads may read them too.
  EvenRows masks;     // The recurrent dropout's factors. Null if it has no rate.
  EvenRows c;         // Updated in place.
  EvenRows output;    // h, or what is to be projected.
  EvenRows saved;     // Of saved_products. Null if nothing is to be written.
};

struct BackwardRows {
  int64_t count;
  EvenRows products;  // Get their gradients. If the cell recomputes, they come with their values.
  EvenRows masks;     // As in forward.
  EvenRows saved;     // Null if saved_products is left out.
  EvenRows c_in;
  EvenRows state;   // What the step left: c if that is a state of its own, and else h.
  EvenRows output;  // Gets what was projected once more. Null without a projection.
  EvenRows grad_output;
  EvenRows grad_c;  // Goes in as that of the new c, and comes out as that of c_in.
  EvenRows sums;    // Each sample's gradients of the cell's own parameters, which are added to.
};

// As many as keep their products in the first-level cache. A norm holds one row's statistics.
inline int64_t RowsAtOnce(const CellShape& cell) {
  return cell.normed ? 1 : std::max<int64_t>(1, 2048 / cell.product_width());
}

// A lone row of a narrow layer is bound by latency, so its cell takes the recurrent product itself,
// and the sums stay in registers. Four gates of this many vectors fit in those of any CPU.
inline constexpr int kLoneVectors = 3;
inline bool SuitsLoneRows(const CellShape& cell) {
  return !cell.normed && !cell.projects() && cell.h_size <= kLoneVectors * kLanes;
}

// Where each gradient starts in BackwardRows::sums. That of bias_ih, at 0, is bias_hh's too, but
// for the gates whose biases stay apart. A product's norm adds its shift to that product's bias.
struct SumColumns {
  explicit SumColumns(const CellShape& cell)
      : apart_bias(cell.gates()),
        gate_scale(apart_bias + cell.apart_biases),
        recurrent_scale(gate_scale + cell.gates()),
        cell_scale(recurrent_scale + cell.gates()),
        cell_shift(cell_scale + cell.c_size),
        end(cell.normed ? cell_shift + cell.c_size : gate_scale) {}

  int64_t apart_bias, gate_scale, recurrent_scale, cell_scale, cell_shift, end;
};

// The cell of one unit. Each thread has its own, so it may keep a step's intermediate values.
// Its methods should be HWY_FLATTEN, or GCC makes a call for each place and weaves no chains.
class Cell {
 public:
  static int64_t ScratchSize(const CellShape& shape) { return 3 * Pitch(2 * shape.gates()); }

  virtual void Forward(const ForwardRows& rows) = 0;
  virtual void Backward(const BackwardRows& rows) = 0;

  // Forward() on one row, if it SuitsLoneRows(). `output` comes with h, and `products` with only
  // the input's. The recurrent weight is [h_size, gates], with each gate padded to whole vectors.
  virtual void MultiplyAndForward(const ForwardRows&, const float* /*weight*/) {}

  // For a cell whose step goes on after the projection. `output` is then the projected row, which
  // becomes h in place, and grad_output goes the other way. The other samples' Forward() or
  // Backward() lie between the two halves of a step.
  virtual void AfterProjection(const ForwardRows&) {}
  virtual void AfterProjectionBackward(const BackwardRows&) {}

 protected:
  Cell(const CellShape& shape, const RecurrentTensors& t, int64_t unit, float* scratch);
  ~Cell() = default;  // Cells lie in scratch, and are never destroyed.

  // A norm needs the products themselves.
  EvenRows ProductsIn(const BackwardRows& rows) const {
    return shape.recomputes ? rows.products : rows.saved;
  }

  const CellShape& shape;
  // Each has room for twice the gates. The biases lie like their gradients.
  float *biases, *normed, *spare;
};

// The layer norm of one product, for some of the gates and one sample.
class ProductNorm {
 public:
  // `scale_sums` is where the gradient of the whole scale starts among the sums.
  ProductNorm(const Tensor& scale, int64_t scale_sums, Range gates, double epsilon);

  // Each row starts at the first of those gates. The result may overwrite an operand.
  void Forward(const float* product, float* result, const float* added = nullptr);
  // After Forward() on the same product.
  void Backward(const float* product, const float* grad_result, float* grad_product,
                float* sums) const;

 private:
  RowNorm norm_;
  Moments moments_{};
  int64_t scale_sums_;
};

// The norms of a cell that adds its two products up: one for each, or one for their sum.
class GateNorms {
 public:
  GateNorms(const CellShape& shape, const RecurrentTensors& t, int64_t unit, double epsilon);

  void Forward(const float* products, float* gates);
  void Backward(const float* products, const float* grad_gates, float* grad_products,
                float* sums) const;

 private:
  ProductNorm first_, second_;
  int64_t second_column_;  // 0 if there is only their sum.
};

// A vector's place among some rows, as Whole and Tail are within one.
template <class Columns>
struct InOneRow {
  int64_t row;
  Columns columns;

  HWY_INLINE Vec Load(EvenRows rows) const { return columns.Load(rows[row]); }
  HWY_INLINE void Store(EvenRows rows, Vec v) const { columns.Store(rows[row], v); }
};

// Two rows that each end in half a vector share one. They may be the same row, whose loads and
// stores then need no mask, which would keep a load from being served by the store before it.
struct InTwoRows {
  int64_t lower, upper, column;

  HWY_INLINE Vec Load(EvenRows rows) const {
    const hn::Half<FloatTag> half;
    return hn::Combine(kFloats, hn::LoadU(half, rows[upper] + column),
                       hn::LoadU(half, rows[lower] + column));
  }
  HWY_INLINE void Store(EvenRows rows, Vec v) const {
    const hn::Half<FloatTag> half;
    hn::StoreU(hn::UpperHalf(half, v), half, rows[upper] + column);
    hn::StoreU(hn::LowerHalf(half, v), half, rows[lower] + column);
  }
};

// As MapVectors() does, it computes several places before it finishes any.
template <class Next, class Compute, class Finish, size_t... kChain>
HWY_INLINE void MapTogether(Next& next, const Compute& compute, const Finish& finish,
                            std::index_sequence<kChain...>) {
  const decltype(next()) at[] = {(void(kChain), next())...};
  const decltype(compute(at[0])) results[] = {compute(at[kChain])...};
  (finish(at[kChain], results[kChain]), ...);
}

template <size_t kChains, class Next, class Compute, class Finish>
HWY_INLINE void MapSome(int64_t count, Next next, const Compute& compute, const Finish& finish) {
  for (; count >= int64_t{kChains}; count -= kChains)
    MapTogether(next, compute, finish, std::make_index_sequence<kChains>());
  if constexpr (kChains > 1) MapSome<1>(count, next, compute, finish);
}

// Calls finish(place, compute(place)) on each vector of `rows` rows of `size`. The chains run on
// from one row into the next, so narrow rows keep a core as busy as wide ones.
template <size_t kChains, class Compute, class Finish>
HWY_INLINE void MapPlaces(int64_t rows, int64_t size, const Compute& compute,
                          const Finish& finish) {
  const int64_t whole = size & -kLanes, rest = size - whole;
  int64_t row = 0, column = 0;
  const auto next_whole = [&] {
    const InOneRow<Whole> at = {row, {column}};
    column += kLanes;
    if (column == whole) column = 0, ++row;
    return at;
  };
  MapSome<kChains>(rows * (whole / kLanes), next_whole, compute, finish);
  row = 0;
  if (rest == kLanes / 2) {
    const auto next = [&] { return row += 2, InTwoRows{row - 2, std::min(row, rows) - 1, whole}; };
    MapSome<kChains>((rows + 1) / 2, next, compute, finish);
  } else if (rest > 0) {
    MapSome<kChains>(rows, [&] { return InOneRow<Tail>{row++, {whole, rest}}; }, compute, finish);
  }
}

// Calls body(place) on each of those vectors.
template <class Body>
HWY_INLINE void ForEachPlace(int64_t rows, int64_t size, const Body& body) {
  MapPlaces<1>(rows, size, [](auto) { return 0; }, [&](auto at, int) { body(at); });
}

// A place in a lone row. It takes whole vectors, for which scratch has room, since a masked store
// would hold up the next step's loads. Lanes past the row's end hold anything.
struct InLoneRow : InOneRow<Whole> {
  int64_t size;  // Of the row.
};

// The same place, for rows that have no such room.
struct InLoneRowExactly {
  int64_t column, size;

  HWY_INLINE void Store(EvenRows rows, Vec v) const {
    if (size - column >= kLanes) return Whole{column}.Store(rows[0], v);
    Tail{column, size - column}.Store(rows[0], v);
  }
};
HWY_INLINE InLoneRowExactly Exactly(InLoneRow at) { return {at.columns.index, at.size}; }
template <class Place>
HWY_INLINE Place Exactly(Place at) {
  return at;
}

// MapPlaces() for Cell::MultiplyAndForward(). It calls compute(place, each gate's recurrent product
// there). Those are summed in order of depth, so they have the bits of any other product.
template <int kGates, int kVectors = kLoneVectors, class Compute, class Finish>
HWY_INLINE void MapLoneRow(const float* h, int64_t size, const float* weight,
                           const Compute& compute, const Finish& finish) {
  if constexpr (kVectors > 1) {
    if (size <= (kVectors - 1) * kLanes)
      return MapLoneRow<kGates, kVectors - 1>(h, size, weight, compute, finish);
  }
  Vec sums[kVectors][kGates];
#pragma GCC unroll 12
  for (int i = 0; i < kGates * kVectors; ++i) sums[i % kVectors][i / kVectors] = Zero();
#pragma GCC unroll 2
  for (int64_t depth = 0; depth < size; ++depth, weight += kGates * kVectors * kLanes) {
    const Vec factor = Splat(h[depth]);
#pragma GCC unroll 12
    for (int i = 0; i < kGates * kVectors; ++i) {
      Vec& sum = sums[i % kVectors][i / kVectors];
      sum = hn::MulAdd(factor, Load(weight + i * kLanes), sum);
    }
  }
  const auto place = [=](int vector) { return InLoneRow{{0, {vector * kLanes}}, size}; };
  decltype(compute(place(0), sums[0])) results[kVectors] = {};
#pragma GCC unroll 3
  for (int vector = 0; vector < kVectors; ++vector)
    results[vector] = compute(place(vector), sums[vector]);
#pragma GCC unroll 3
  for (int vector = 0; vector < kVectors; ++vector) finish(place(vector), results[vector]);
}

template <class Place>
HWY_INLINE void AddAt(Place at, EvenRows sums, Vec term) {
  at.Store(sums, at.Load(sums) + term);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
