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

#include "cpu/matmul/matmul-inl.h"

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
  // A few rows take all the inputs in turn, while they are in the first-level cache.
  constexpr int64_t kRows = 8;
  for (int64_t top = 0; top < out.rows; top += kRows) {
    bool adds = first > 0 || product.add;
    ForEachExactInput(product.right, first, [&](int which, int64_t step) {
      for (int64_t row = top; row < std::min(top + kRows, out.rows); ++row) {
        const Vec input = Splat(*left.At(row, left.narrowed() ? left.columns + which : step));
        ForEachVector(out.columns, [=, sums = out.At(row)](auto at) {
          const auto column = static_cast<uint64_t>(at.index);
          const Vec weight =
              Load(&weights[-int64_t(column / kPanelWidth)][which][column % kPanelWidth]);
          at.Store(sums, (adds ? at.Load(sums) : Zero()) + input * weight);
        });
      }
      adds = true;
    });
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
