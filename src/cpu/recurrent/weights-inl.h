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
  return context.precision() != Precision::kExact || (MayRound(context) && r.cell.h_size >= 64);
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
  LayerWeights(Context& context, const Multiplier& multiply, WeightList weights, Use use,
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
    return reused_ && source.format.first_lane == 0 && multiply_.GainsFromPacking(source, rows_);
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

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
