// The few inputs of an int8 product that are multiplied in float32. See base/balance.h.
//
// Their terms are added just before the run that they are missing from, so the order of a sum does
// not depend on how the depth is cut. A row that a caller narrows keeps their values after its end.
#if defined(SEQFUSE_CPU_EXACT_INPUTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_EXACT_INPUTS_INL_H_
#undef SEQFUSE_CPU_EXACT_INPUTS_INL_H_
#else
#define SEQFUSE_CPU_EXACT_INPUTS_INL_H_
#endif

#include "cpu/matmul/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Calls body(which exact input, its step of depth) on those in the run from `first` on.
template <class Body>
HWY_INLINE void ForEachExactInput(const Matrix& right, int64_t first, const Body& body) {
  right.balance().runs[first / kInt8Run].ForEachExactInput(
      std::min(kInt8Run, right.rows - first),
      [&](int which, int64_t step) { body(which, first + step); });
}

// The start of the first run from `first` on that has any, or else the depth.
inline int64_t NextRunWithExactInputs(const Matrix& right, int64_t first) {
  for (; right.balanced() && first < right.rows; first += kInt8Run) {
    bool found = false;
    ForEachExactInput(right, first, [&](int, int64_t) { found = true; });
    if (found) return first;
  }
  return right.rows;
}

inline void KeepExactInputs(const Matrix& left, const Matrix& right, const Matrix& narrowed) {
  for (int64_t first = 0; right.balanced() && first < right.rows; first += kInt8Run) {
    ForEachExactInput(right, first, [&](int which, int64_t step) {
      for (int64_t row = 0; row < left.rows; ++row)
        *narrowed.At(row, narrowed.columns + which) = *left.At(row, step);
    });
  }
}

// Those of the run from `first` on.
inline void AddExactInputs(const Product& product, int64_t first) {
  const Matrix &left = product.left, &out = product.out;
  const ExactWeights* weights = product.right.balance().exact_weights;
  struct Input {
    int which;
    int64_t column;  // Of `left`.
  } inputs[kMostExactInputs];
  int count = 0;
  ForEachExactInput(product.right, first, [&](int which, int64_t step) {
    inputs[count++] = {which, left.narrowed() ? left.columns + which : step};
  });
  const bool adds = first > 0 || product.add;
  const int64_t rows = out.rows, stride = out.row_stride, left_stride = left.row_stride;
  // All the inputs take one pass, a few rows at a time.
  constexpr int64_t kRows = 8;
  const auto pass = [&](auto constant) {
    constexpr int kCount = constant.value;
    for (int64_t top = 0; top < rows; top += kRows) {
      const float* const values = left.At(top);
      float* const sums = out.At(top);
      ForEachVector(out.columns, [=](auto at) {
        const auto column = static_cast<uint64_t>(at.index);
        const ExactWeights& panel = weights[-int64_t(column / kPanelWidth)];
        Vec held[kCount];
        for (int i = 0; i < kCount; ++i)
          held[i] = Load(&panel[inputs[i].which][column % kPanelWidth]);
        for (int64_t row = 0; row < std::min(kRows, rows - top); ++row) {
          Vec sum = adds ? at.Load(sums + row * stride) : Zero();
          for (int i = 0; i < kCount; ++i)
            sum += Splat(values[row * left_stride + inputs[i].column]) * held[i];
          at.Store(sums + row * stride, sum);
        }
      });
    }
  };
  WithRowCount<kMostExactInputs>(count, pass);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
