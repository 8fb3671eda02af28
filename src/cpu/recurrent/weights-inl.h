// The right operands of a recurrent layer's products.
#if defined(SEQFUSE_CPU_RECURRENT_WEIGHTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_RECURRENT_WEIGHTS_INL_H_
#undef SEQFUSE_CPU_RECURRENT_WEIGHTS_INL_H_
#else
#define SEQFUSE_CPU_RECURRENT_WEIGHTS_INL_H_
#endif

#include "cpu/matmul/matmul-inl.h"
#include "ops/recurrence.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// In a small layer, rounding a step's state would take longer than the dot product saves.
inline bool MayRoundSteps(const Context& context, const Recurrence& r) {
  return context.precision() != Precision::kExact ||
         (context.allows_bfloat16() && r.cell.h_size >= 64);
}

// The weights of one of a step's products, or their gradients: some outputs of a list's entries.
struct WeightList {
  static WeightList Input(const CellShape& cell, const RecurrentTensors& t) {
    return {t.weight_ih, {0, cell.gates()}};
  }
  static WeightList Recurrent(const CellShape& cell, const RecurrentTensors& t) {
    return {t.weight_hh, {0, cell.recurrent_gates.size()}};
  }
  static WeightList Projection(const CellShape& cell, const RecurrentTensors& t) {
    if (!cell.splits_weight_hh()) return {t.weight_hr, {0, cell.h_size}};
    return {t.weight_hh, {cell.recurrent_gates.size(), cell.gates()}};
  }

  // As [in, out], for a forward product. Each is empty if the entry is left out.
  Matrix Transposed(int64_t unit) const {
    const Tensor& whole = Entry(entries, unit);
    if (!whole) return {};
    if (whole.shape[0] == outputs.size()) return Matrix::OfWeight(whole);
    return Matrix::OfWeight(SliceOutputs(whole, outputs.begin, outputs.size()));
  }
  Matrix operator[](int64_t unit) const {
    const Tensor& whole = Entry(entries, unit);
    return whole ? Matrix::Of(whole).Rows(outputs) : Matrix();
  }

  TensorList entries;
  Range outputs;
};

// One list of weights, with room to pack those of one layer when they are used over and over.
class LayerWeights {
 public:
  // Forward multiplies by the transposes, as [in, out]; backward by the weights as they are.
  enum Use : uint8_t { kForward, kBackward };

  // `rows` is how many each product has at most. Weights that come packed are left so, unless
  // every product would convert them again.
  LayerWeights(Context& context, const Multiplier& multiply, const WeightList& weights, Use use,
               int64_t directions, bool reused, int64_t rows)
      : multiply_(multiply),
        weights_(weights),
        use_(use),
        directions_(directions),
        reused_(reused),
        rows_(rows) {
    for (int64_t unit = 0; unit < std::ssize(weights.entries); ++unit) {
      const Matrix source = Source(unit);
      if (Packs(source)) room_ = std::max(room_, PanelFloats(source.rows, source.columns));
    }
    panels_ = context.Shared<float>(directions, room_);
  }

  bool packs() const { return room_ > 0; }

  // If it packs, the team passes a barrier between this and the layer's products.
  void Prepare(const Team& team, int64_t layer) const {
    for (int64_t unit = layer * directions_; unit < (layer + 1) * directions_ && packs(); ++unit) {
      const Matrix source = Source(unit);
      const Range mine = team.Share(source.columns, kPanelWidth);
      if (Packs(source) && !mine.empty())
        multiply_.Pack(source.Columns(mine), (*this)[unit].Columns(mine));
    }
  }

  Matrix operator[](int64_t unit) const {
    const Matrix source = Source(unit);
    if (!Packs(source)) return source;
    return multiply_.PackedIn(panels_ + unit % directions_ * room_, source);
  }

 private:
  Matrix Source(int64_t unit) const {
    return use_ == kForward ? weights_.Transposed(unit) : weights_[unit];
  }
  bool Packs(const Matrix& source) const {
    return reused_ && multiply_.GainsFromPacking(source, rows_);
  }

  const Multiplier& multiply_;
  WeightList weights_;
  Use use_;
  int64_t directions_;
  bool reused_;
  int64_t rows_;
  int64_t room_ = 0;
  float* panels_ = nullptr;
};

// From panels of floats, whose columns are gates of `rows` each, to rows in which each gate is
// padded to whole vectors.
inline void PadGates(const Matrix& panels, float* padded) {
  const int64_t size = panels.rows, room = RoundUp(size, kLanes);
  for (int64_t depth = 0; depth < size; ++depth) {
    for (int64_t first = 0; first < panels.columns; first += size, padded += room) {
      Store(padded + room - kLanes, Zero());
      for (int64_t column = first; column < first + size;) {
        const int64_t end = std::min(first + size, RoundUp(column + 1, kPanelWidth));
        CopyRow(panels.At(depth, column), padded + (column - first), end - column);
        column = end;
      }
    }
  }
}

// The product that a slice takes at every step, with the same weight and other rows.
class StepProduct {
 public:
  // `largest` has as many rows as any step.
  StepProduct(const Multiplier& multiply, const Team& team, const Product& largest)
      : multiply_(multiply), team_(team), product_(largest) {
    constexpr int64_t kFirstLevelFloats = 8 << 10;
    const Matrix& weight = largest.right;
    is_one_block_ =
        team.size() == 1 && multiply.IsOneFloat32Run(weight) &&
        (largest.out.rows <= kFewRows || weight.rows * weight.columns <= kFirstLevelFloats);
  }

  // Whether one thread multiplies it in float32, from panels that it may read itself.
  bool is_one_block() const { return is_one_block_; }
  const Matrix& weight() const { return product_.right; }

  HWY_INLINE void operator()(int64_t rows, float* left, float* out) {
    product_.left.rows = product_.out.rows = rows;
    product_.left.data = left, product_.out.data = out;
    is_one_block_ ? multiply_.InCache(team_.thread(), product_) : multiply_(team_, product_);
  }

 private:
  const Multiplier& multiply_;
  const Team& team_;
  Product product_;
  bool is_one_block_;  // Then the driver has nothing to do, and would take as long as the
                       // arithmetic.
};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
