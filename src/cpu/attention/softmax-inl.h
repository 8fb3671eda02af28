// Each block of keys gives a row a softmax of its own, and those are merged in order. So any thread
// may take any block, and a row has the same bits whether it is one of many or decoded alone.
#if defined(SEQFUSE_CPU_ATTENTION_SOFTMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_ATTENTION_SOFTMAX_INL_H_
#undef SEQFUSE_CPU_ATTENTION_SOFTMAX_INL_H_
#else
#define SEQFUSE_CPU_ATTENTION_SOFTMAX_INL_H_
#endif

#include "cpu/attention/scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Against half a block of keys, twice the rows fit in the cache and share a strip's fixed costs.
constexpr int64_t kTallStripRows = 2 * kStripRows;

// Rows that have seen some of their keys. Each holds its sums of weights x values, then its largest
// score, and then the sum of its weights, which are e^(score - the largest).
struct Partial {
  static constexpr int64_t kStatistics = 2;

  Matrix sums;

  int64_t rows() const { return sums.rows; }
  float& maximum(int64_t row) const { return Row(row)[sums.columns]; }
  float& total(int64_t row) const { return Row(row)[sums.columns + 1]; }
  float* Row(int64_t row) const { return static_cast<float*>(sums.data) + row * sums.row_stride; }
  Partial Rows(Range some) const {
    return {{Row(some.begin), some.size(), sums.columns, sums.row_stride}};
  }

  // As if they had seen no key, or with {0, 1} one whose score and value are 0.
  void Clear(float largest = -kInfinity, float weight = 0) const {
    ZeroRows(sums);
    for (int64_t row = 0; row < rows(); ++row) maximum(row) = largest, total(row) = weight;
  }
};

inline Partial PartialIn(float* data, int64_t rows, int64_t width) {
  return {{data, rows, width, Pitch(width + Partial::kStatistics)}};
}

// What is subtracted from a row's scores: its maximum, unless it has seen nothing yet.
HWY_INLINE float Shift(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

// Replaces a strip's scores by their weights. The rows go through each stage together, so that
// one's horizontal sums overlap the next's work.
inline void Weigh(const Matrix scores, const Partial partial, Prefetcher& upcoming) {
  const int64_t padded = RoundUp(scores.columns, kPanelWidth);
  float shifts[kTallStripRows];
  for (int64_t row = 0; row < scores.rows; ++row) {
    const float* values = scores.At(row);
    Vec highest = Splat(-kInfinity);
    for (int64_t i = 0; i < padded; i += kPanelWidth) {
      Vec in_panel = Load(values + i);
      for (int64_t lane = kLanes; lane < kPanelWidth; lane += kLanes) {
        in_panel = hn::Max(in_panel, Load(values + i + lane));
      }
      highest = hn::Max(highest, in_panel);
    }
    shifts[row] = Shift(partial.maximum(row) = MaxOfLanes(highest));
  }
  for (int64_t row = 0; row < scores.rows; ++row) {
    float* values = scores.At(row);
    const Vec shift = Splat(shifts[row]);
    Vec sum = Zero();
    upcoming.Step();
    MapVectors(
        padded, [=](auto at) { return ExpOfNonPositive(at.Load(values) - shift); },
        [&](auto at, Vec weight) {
          at.Store(values, weight);
          sum += weight;
        });
    partial.total(row) = SumOfLanes(sum);
  }
}

// Lets a strip see the keys that `later` has seen. If either has seen none, the other's bits stay.
inline void Merge(const Partial strip, const Partial later) {
  float factors[2 * kTallStripRows] = {};
  for (int64_t row = 0; row < strip.rows(); ++row) {
    const float maximum = std::max(strip.maximum(row), later.maximum(row));
    factors[2 * row] = std::exchange(strip.maximum(row), maximum) - Shift(maximum);
    factors[2 * row + 1] = later.maximum(row) - Shift(maximum);
  }
  for (int64_t i = 0; i < 2 * strip.rows(); i += kLanes)
    Store(factors + i, ExpOfNonPositive(Load(factors + i)));
  for (int64_t row = 0; row < strip.rows(); ++row) {
    const float own = factors[2 * row], other = factors[2 * row + 1];
    strip.total(row) = strip.total(row) * own + later.total(row) * other;
    ForEachVector(strip.sums.columns, [=, to = strip.Row(row), from = later.Row(row)](auto at) {
      at.Store(to, hn::MulAdd(at.Load(from), Splat(other), at.Load(to) * Splat(own)));
    });
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
