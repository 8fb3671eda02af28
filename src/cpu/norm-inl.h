// Layer norm and RMS norm of a few rows, forward and backward.
#if defined(SEQFUSE_CPU_NORM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_NORM_INL_H_
#undef SEQFUSE_CPU_NORM_INL_H_
#else
#define SEQFUSE_CPU_NORM_INL_H_
#endif

#include <cmath>

#include "core/implementation.h"
#include "cpu/simd-inl.h"
#include "seqfuse/layer_norm.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// The mean is pivot + offset. A single float would be off by up to half its last place, which may
// be as much as the whole spread of a row that lies far from zero.
struct Moments {
  float pivot = 0;
  float offset = 0;
  float variance = 0;
  float inverse_deviation = 0;
};

// Rows that lie `stride` apart. They are null if the first is.
template <class T>
struct Rows {
  Rows(T* first = nullptr, int64_t stride = 0) : first(first), stride(stride) {}
  explicit operator bool() const { return first != nullptr; }
  T* operator[](int row) const { return first + row * stride; }

  T* first;
  int64_t stride;
};

// Where the gradients go. The parameters' are added to, and may be null.
template <class T, class Out = T>
struct NormGradients {
  Rows<Out> x;
  float* scale = nullptr;
  float* shift = nullptr;
  Rows<const T> added_to_x = {};  // A gradient that reaches x by another path.
};

template <size_t kRows>
using GroupMoments = std::array<Moments, kRows>;

// A row's passes depend on each other through sums, a square root and a division: some 100 cycles
// in which nothing else of that row can run. So the loops take kRows rows side by side, which also
// share their loads of the parameters. A row's bits do not depend on kRows.
struct RowNorm {
  RowNorm(int64_t width, double epsilon, bool rms, const float* scale, const float* shift = nullptr)
      : width(width),
        share(1 / static_cast<float>(std::max<int64_t>(width, 1))),
        epsilon(static_cast<float>(epsilon)),
        rms(rms),
        scale(scale),
        shift(shift) {}

  // It takes two passes, so that no large square is ever subtracted from another. The second has
  // time to spare for meanwhile(place, row).
  template <size_t kRows, class T, class Meanwhile>
  HWY_INLINE GroupMoments<kRows> Measure(Rows<const T> x, const Meanwhile& meanwhile) const {
    const auto totals = Sum<kRows, 1>(rms ? 0 : width,
                                      [=](auto at, int row, Vec* sum) { *sum += at.Load(x[row]); });
    GroupMoments<kRows> moments;
    Each<kRows>([&](int row) { moments[row].pivot = share * totals[row][0]; });
    const auto sums = Sum<kRows, 2>(width, [&](auto at, int row, Vec* sum) {
      AddDeviation(at.Within(at.Load(x[row]) - Splat(moments[row].pivot)), sum);
      meanwhile(at, row);
    });
    Each<kRows>([&](int row) {
      moments[row] = FromSums(moments[row].pivot, sums[row], epsilon);
      if (OutOfRange(sums[row][1] * share)) [[unlikely]] {
        moments[row] =
            MeasureScaled(x[row], moments[row].pivot, sums[row][1] > 1 ? 0x1p-80f : 0x1p80f);
      }
    });
    return moments;
  }
  template <class T>
  HWY_INLINE Moments Measure(const T* x) const {
    return Measure<1, T>(x, [](auto, int) {})[0];
  }
  HWY_INLINE Moments Known(float mean, float variance) const {
    return {rms ? 0 : mean, 0, variance, 1 / std::sqrt(variance + epsilon)};
  }
  // Whether the squares that make up this variance may have overflowed, or been flushed to zero.
  HWY_INLINE bool OutOfRange(float variance) const {
    return variance == kInfinity || variance + epsilon < 0x1p-100f;
  }

  // y may be x.
  template <size_t kRows, class In, class Out>
  HWY_INLINE void Forward(Rows<const In> x, const GroupMoments<kRows>& moments, Rows<Out> y) const {
    const Normalizer<kRows> normalize(moments);
    ForEachVector(width, [=, scale = scale, shift = shift](auto at) {
      const Vec times = scale ? at.Load(scale) : Splat(1), plus = shift ? at.Load(shift) : Zero();
      Vec results[kRows];  // All loads go first: rows that lie 4 KB apart would seem to alias.
      Each<kRows>([&](int row) { results[row] = normalize(row, at.Load(x[row])); });
      Each<kRows>([&](int row) { at.Store(y[row], hn::MulAdd(results[row], times, plus)); });
    });
  }
  template <class In, class Out>
  HWY_INLINE void Forward(const In* x, const Moments& moments, Out* y) const {
    Forward<1, In, Out>(x, {moments}, y);
  }

  // The gradient of x is inverse_deviation * (g - mean_part - normalized * spread_part), where
  // g = grad_y * scale. Both parts are zero if the statistics are `constants`.
  // grad.x may be x, grad_y or grad.added_to_x.
  template <size_t kRows, class In, class T, class Out, class Meanwhile>
  HWY_INLINE void Backward(Rows<const In> x, GroupMoments<kRows> moments, bool constants,
                           Rows<const T> grad_y, NormGradients<T, Out> grad,
                           const Meanwhile& meanwhile) const {
    float mean_parts[kRows] = {}, spread_parts[kRows] = {};
    if (!constants) {
      const auto sums = Sum<kRows, 3>(width, [&, scale = scale](auto at, int row, Vec* sum) {
        const Vec deviation = at.Within(at.Load(x[row]) - Splat(moments[row].pivot));
        const Vec g = at.Load(grad_y[row]) * (scale ? at.Load(scale) : Splat(1));
        sum[0] += deviation;
        sum[1] += g;
        sum[2] = hn::MulAdd(g, deviation, sum[2]);
        meanwhile(at, row);
      });
      Each<kRows>([&](int row) {
        const auto [deviations, gradients, products] = sums[row];
        moments[row].offset = rms ? 0 : deviations * share;  // A stored mean has lost it.
        mean_parts[row] = rms ? 0 : gradients * share;
        spread_parts[row] =
            (products - moments[row].offset * gradients) * moments[row].inverse_deviation * share;
      });
    }
    const Normalizer<kRows> normalize(moments);
    ForEachVector(width, [=, scale = scale](auto at) {
      const Vec times = scale ? at.Load(scale) : Splat(1);
      Vec to_scale = grad.scale ? at.Load(grad.scale) : Zero();
      Vec to_shift = grad.shift ? at.Load(grad.shift) : Zero();
      Vec results[kRows];
      Each<kRows>([&](int row) {
        const Vec normalized = normalize(row, at.Load(x[row])), incoming = at.Load(grad_y[row]);
        to_scale = hn::MulAdd(incoming, normalized, to_scale);
        to_shift += incoming;
        const Vec centred = hn::MulSub(incoming, times, Splat(mean_parts[row]));
        results[row] = hn::MulAdd(hn::NegMulAdd(normalized, Splat(spread_parts[row]), centred),
                                  normalize.factors[row],
                                  grad.added_to_x ? at.Load(grad.added_to_x[row]) : Zero());
      });
      if (grad.scale) at.Store(grad.scale, to_scale);
      if (grad.shift) at.Store(grad.shift, to_shift);
      if (grad.x) Each<kRows>([&](int row) { at.Store(grad.x[row], results[row]); });
    });
  }
  HWY_INLINE void Backward(const float* x, const Moments& moments, const float* grad_y,
                           NormGradients<float> grad) const {
    Backward<1, float, float, float>(x, {moments}, false, grad_y, grad, [](auto, int) {});
  }

  int64_t width;
  float share;  // Of one element in a mean.
  float epsilon;
  bool rms;
  const float* scale;  // Either may be null.
  const float* shift;

 private:
  template <size_t kCount, class Body>
  static HWY_INLINE void Each(const Body& body) {
#pragma GCC unroll 4
    for (int i = 0; i < int{kCount}; ++i) body(i);
  }

  template <size_t kRows>
  struct Normalizer {
    HWY_INLINE explicit Normalizer(const GroupMoments<kRows>& moments) {
      Each<kRows>([&](int row) {
        pivots[row] = Splat(moments[row].pivot);
        factors[row] = Splat(moments[row].inverse_deviation);
        excesses[row] = Splat(moments[row].offset * moments[row].inverse_deviation);
      });
    }
    HWY_INLINE Vec operator()(int row, Vec x) const {
      return hn::MulSub(x - pivots[row], factors[row], excesses[row]);
    }
    Vec pivots[kRows], factors[kRows], excesses[kRows];
  };

  // Calls body(place, row, sums), which adds to that row's kSums sums, and returns their totals.
  // They are summed in runs, which keeps a long row's error small and lets its additions overlap.
  template <size_t kRows, size_t kSums, class Body>
  static HWY_INLINE HWY_FLATTEN std::array<std::array<float, kSums>, kRows> Sum(int64_t size,
                                                                                const Body& body) {
    constexpr int64_t kRun = 16 * kLanes;
    const auto each_sum = [](const auto& visit) {
      Each<kRows>([&](int row) { Each<kSums>([&](int sum) { visit(row, sum); }); });
    };
    Vec totals[kRows][kSums], run[kRows][kSums];
    each_sum([&](int row, int sum) { totals[row][sum] = Zero(); });
    for (int64_t index = 0; index < size;) {
      each_sum([&](int row, int sum) { run[row][sum] = Zero(); });
      const int64_t end = std::min(size, index + kRun);
      for (; index + kLanes <= end; index += kLanes) {
        Each<kRows>([&](int row) { body(Whole{index}, row, run[row]); });
      }
      if (index < end) Each<kRows>([&](int row) { body(Tail{index, end - index}, row, run[row]); });
      index = end;
      each_sum([&](int row, int sum) { totals[row][sum] += run[row][sum]; });
    }
    std::array<std::array<float, kSums>, kRows> sums;
    each_sum([&](int row, int sum) { sums[row][sum] = SumOfLanes(totals[row][sum]); });
    return sums;
  }

  static HWY_INLINE void AddDeviation(Vec deviation, Vec* sums) {
    sums[0] += deviation;
    sums[1] = hn::MulAdd(deviation, deviation, sums[1]);
  }
  HWY_INLINE Moments FromSums(float pivot, std::array<float, 2> sums, float added) const {
    const float offset = rms ? 0 : sums[0] * share;
    const float variance = std::max(sums[1] * share - offset * offset, 0.0f);
    return {pivot, offset, variance, 1 / std::sqrt(variance + added)};
  }
  // With the deviations times a power of two. The variance is then rounded to infinity or zero, but
  // the rest is right.
  template <class T>
  HWY_NOINLINE Moments MeasureScaled(const T* x, float pivot, float factor) const {
    const auto sums = Sum<1, 2>(width, [=](auto at, int, Vec* sum) {
      AddDeviation(at.Within(at.Load(x) - Splat(pivot)) * Splat(factor), sum);
    });
    const Moments scaled = FromSums(pivot, sums[0], epsilon * factor * factor);
    return {pivot, scaled.offset / factor, scaled.variance / factor / factor,
            scaled.inverse_deviation * factor};
  }
};

// The LayerNorm kernels, which other kernels also call on tensors that are staged already.
void LayerNormKernel(Context& context, const LayerNormTensors& t, const LayerNormOptions& options);
void LayerNormBackwardKernel(Context& context, const Backward<LayerNormTensors>& t,
                             const LayerNormOptions& options);

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
