// Moving the rows of one step, in the ways that both time loops do.
#if defined(SEQFUSE_CPU_RECURRENT_MOVES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_RECURRENT_MOVES_INL_H_
#undef SEQFUSE_CPU_RECURRENT_MOVES_INL_H_
#else
#define SEQFUSE_CPU_RECURRENT_MOVES_INL_H_
#endif

#include "cpu/recurrent/schedule.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Either side is EvenRows or ScatteredRows of float32.
template <class From, class To>
HWY_INLINE void CopyRows(const From from, const To to, Range rows, int64_t width) {
  for (int64_t row = rows.begin; row < rows.end; ++row) CopyRow(from[row], to[row], width);
}

template <class From>
HWY_INLINE void AddRows(const From from, const EvenRows to, Range rows, int64_t width) {
  for (int64_t row = rows.begin; row < rows.end; ++row) AddRow(from[row], to[row], width);
}

// From a unit's plane of an initial state or of a final one's gradient, which is zero if left out.
inline void ReadStates(const SortedBatch& sorted, const Tensor& state, int64_t unit,
                       const BatchSlice& slice, Range rows, EvenRows to, int64_t width) {
  if (state) return CopyRows(sorted.States(state, unit, slice), to, rows, width);
  for (int64_t row = rows.begin; row < rows.end; ++row) FillRow(to[row], width);
}

inline void WriteStates(const SortedBatch& sorted, const Tensor& state, int64_t unit,
                        const BatchSlice& slice, Range rows, EvenRows from, int64_t width) {
  if (state) CopyRows(from, sorted.States(state, unit, slice), rows, width);
}

inline void DrawMasks(const SortedBatch& sorted, const RecurrentUnit& unit, const BatchSlice& slice,
                      Range rows, EvenRows masks) {
  if (!masks) return;
  const Dropout dropout = unit.recurrence.RecurrentDropout(unit.index);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    DropRow(dropout, {0, sorted.sample(slice.place(row))}, {0, unit.recurrence.cell.h_size},
            nullptr, masks[row]);
  }
}

// What a layer's input product takes: x, or the output of the layer below after dropout.
class LayerInput {
 public:
  // That output is `plane` of `outputs`.
  LayerInput(const Recurrence& r, const SortedBatch& sorted, const Tensor& x, int64_t layer,
             EvenRows outputs, int64_t plane)
      : sorted_(sorted),
        x_(layer == 0 ? &x : nullptr),
        outputs_(outputs),
        plane_(plane),
        width_(layer == 0 ? r.input_size : r.output_size()),
        dropout_(r.InputDropout(layer)) {}

  int64_t width() const { return width_; }
  const Dropout& dropout() const { return dropout_; }

  HWY_INLINE void Gather(int64_t step, const BatchSlice& slice, Range rows, EvenRows to) const {
    if (x_ != nullptr) {
      const ScatteredRows from = sorted_.Tokens(*x_, step, slice);
      if (from.dtype == DType::kFloat32) return CopyRows(from, to, rows, width_);
      for (int64_t row = rows.begin; row < rows.end; ++row)
        CopyFloats({from.At(row), from.dtype}, {to[row], DType::kFloat32}, width_);
      return;
    }
    const EvenRows from = sorted_.Saved(outputs_, plane_, step, slice);
    if (!dropout_.active()) return CopyRows(from, to, rows, width_);
    for (int64_t row = rows.begin; row < rows.end; ++row)
      DropRow(dropout_, {step, sorted_.sample(slice.place(row))}, {0, width_}, from[row], to[row]);
  }

 private:
  const SortedBatch& sorted_;
  const Tensor* x_;
  EvenRows outputs_;
  int64_t plane_, width_;
  Dropout dropout_;
};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
