// Layer norm and RMS norm of a few rows, forward and backward.
#if defined(SEQFUSE_CPU_NORM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_NORM_INL_H_
#undef SEQFUSE_CPU_NORM_INL_H_
#else
#define SEQFUSE_CPU_NORM_INL_H_
#endif

#include "cpu/simd/math-inl.h"
#include "plan/implementation.h"
#include "seqfuse/layer_norm.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// A vector of one number for each row of a group: lane i has that of row i % 4. A lone row's number
// is in every lane.
using PerRow = Vec;
inline constexpr int kGroupRows = 4;

// Each row's number, in every lane of a vector of its own.
template <size_t kRows>
HWY_INLINE std::array<Vec, kRows> Spread(PerRow numbers) {
  if constexpr (kRows == 1) {
    return {numbers};
  } else {
    return {hn::Broadcast<0>(numbers), hn::Broadcast<1>(numbers), hn::Broadcast<2>(numbers),
            hn::Broadcast<3>(numbers)};
  }
}

// The mean is pivot + offset. A single float would be off by up to half its last place, which may
// be as much as the whole spread of a row that lies far from zero.
struct Moments {
  PerRow pivot;
  PerRow offset;
  PerRow variance;
  PerRow inverse_deviation;

  HWY_INLINE void Replace(hn::Mask<FloatTag> rows, const Moments& others) {
    pivot = hn::IfThenElse(rows, others.pivot, pivot);
    offset = hn::IfThenElse(rows, others.offset, offset);
    variance = hn::IfThenElse(rows, others.variance, variance);
    inverse_deviation = hn::IfThenElse(rows, others.inverse_deviation, inverse_deviation);
  }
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

// A row's passes depend on each other through sums, a square root and a division: some 100 cycles
// in which nothing else of that row can run. So the loops take kRows rows side by side, 1 or
// kGroupRows, which share those steps and their loads of the parameters. A row's bits do not depend
// on kRows.
struct RowNorm {
  RowNorm(int64_t width, double epsilon, bool rms, const float* scale, const float* shift = nullptr,
          bool zero_centered = false)
      : width(width),
        share(1 / static_cast<float>(std::max<int64_t>(width, 1))),
        epsilon(static_cast<float>(epsilon)),
        rms(rms),
        scale(scale),
        shift(shift),
        scale_offset(zero_centered ? 1 : 0) {}

  // It takes two passes, so that no large square is ever subtracted from another. The second has
  // time to spare for meanwhile(place, row).
  template <size_t kRows, class T, class Meanwhile>
  HWY_INLINE Moments Measure(Rows<const T> x, const Meanwhile& meanwhile) const {
    const auto [total] = Sum<kRows, 1>(
        rms ? 0 : width, [=](auto at, int row, Vec* sum) { *sum += at.Load(x[row]); });
    const PerRow pivot = total * Splat(share);
    const auto pivots = Spread<kRows>(pivot);
    const auto sums = Sum<kRows, 2>(width, [&](auto at, int row, Vec* sum) {
      AddDeviation(at.Within(at.Load(x[row]) - pivots[row]), sum);
      meanwhile(at, row);
    });
    const PerRow mean_square = sums[1] * Splat(share);
    if (!hn::AllFalse(kFloats, OutOfRange(mean_square))) [[unlikely]] {
      return MeasureScaled<kRows>(x, pivot, mean_square);
    }
    return FromSums(pivot, sums, Splat(epsilon));
  }
  template <class T>
  HWY_INLINE Moments Measure(const T* x) const {
    return Measure<1, T>(x, [](auto, int) {});
  }
  HWY_INLINE Moments Known(PerRow mean, PerRow variance) const {
    return {rms ? Zero() : mean, Zero(), variance, Splat(1) / hn::Sqrt(variance + Splat(epsilon))};
  }
  // Where the squares that make up this variance may have overflowed, or been flushed to zero.
  HWY_INLINE hn::Mask<FloatTag> OutOfRange(PerRow variance) const {
    return hn::Or(variance == Splat(kInfinity), variance + Splat(epsilon) < Splat(0x1p-100f));
  }

  // y may be x.
  template <size_t kRows, class In, class Out>
  HWY_INLINE void Forward(Rows<const In> x, const Moments& moments, Rows<Out> y) const {
    const Normalizer<kRows> normalize(moments);
    ForEachVectorOf(y[0], width, [=, gain = Gain(), shift = shift](auto at) {
      const Vec times = gain(at), plus = shift ? at.Load(shift) : Zero();
      Vec results[kRows];  // All loads go first: rows that lie 4 KB apart would seem to alias.
      Each<kRows>([&](int row) { results[row] = normalize(row, at.Load(x[row])); });
      Each<kRows>([&](int row) { at.Store(y[row], hn::MulAdd(results[row], times, plus)); });
    });
  }
  template <class In, class Out>
  HWY_INLINE void Forward(const In* x, const Moments& moments, Out* y) const {
    Forward<1, In, Out>(x, moments, y);
  }

  // The gradient of x is inverse_deviation * (g - mean_part - normalized * spread_part), where
  // g = grad_y * scale. Both parts are zero if the statistics are `constants`.
  // grad.x may be x, grad_y or grad.added_to_x.
  template <size_t kRows, class In, class T, class Out, class Meanwhile>
  HWY_INLINE void Backward(Rows<const In> x, Moments moments, bool constants, Rows<const T> grad_y,
                           NormGradients<T, Out> grad, const Meanwhile& meanwhile) const {
    PerRow mean_part = Zero(), spread_part = Zero();
    if (!constants) {
      const auto pivots = Spread<kRows>(moments.pivot);
      const auto sums = Sum<kRows, 3>(width, [&, gain = Gain()](auto at, int row, Vec* sum) {
        const Vec deviation = at.Within(at.Load(x[row]) - pivots[row]);
        const Vec g = at.Load(grad_y[row]) * gain(at);
        sum[0] += deviation;
        sum[1] += g;
        sum[2] = hn::MulAdd(g, deviation, sum[2]);
        meanwhile(at, row);
      });
      const auto [deviations, gradients, products] = sums;
      moments.offset = rms ? Zero() : deviations * Splat(share);  // A stored mean has lost it.
      mean_part = rms ? Zero() : gradients * Splat(share);
      spread_part =
          (products - moments.offset * gradients) * moments.inverse_deviation * Splat(share);
    }
    const auto mean_parts = Spread<kRows>(mean_part), spread_parts = Spread<kRows>(spread_part);
    const Normalizer<kRows> normalize(moments);
    ForEachVectorOf(grad.x[0], width, [=, gain = Gain()](auto at) {
      const Vec times = gain(at);
      Vec to_scale = grad.scale ? at.Load(grad.scale) : Zero();
      Vec to_shift = grad.shift ? at.Load(grad.shift) : Zero();
      Vec results[kRows];
      Each<kRows>([&](int row) {
        const Vec normalized = normalize(row, at.Load(x[row])), incoming = at.Load(grad_y[row]);
        to_scale = hn::MulAdd(incoming, normalized, to_scale);
        to_shift += incoming;
        // Not fused: the mean is of rounded products, so an exact one would leave a residue.
        const Vec centred = incoming * times - mean_parts[row];
        results[row] = hn::MulAdd(hn::NegMulAdd(normalized, spread_parts[row], centred),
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
    Backward<1, float, float, float>(x, moments, false, grad_y, grad, [](auto, int) {});
  }

  int64_t width;
  float share;  // Of one element in a mean.
  float epsilon;
  bool rms;
  const float* scale;  // Either may be null.
  const float* shift;
  float scale_offset;

 private:
  // What a normalised row is multiplied by. The loops hold a copy, which no store can change.
  struct Factors {
    HWY_INLINE Vec operator()(auto at) const {
      return scale ? at.Load(scale) + Splat(offset) : Splat(1);
    }
    const float* scale;
    float offset;
  };
  Factors Gain() const { return {scale, scale_offset}; }

  template <size_t kCount, class Body>
  static HWY_INLINE void Each(const Body& body) {
#pragma GCC unroll 4
    for (int i = 0; i < int{kCount}; ++i) body(i);
  }

  // The sums of four vectors' lanes, in a third of the operations that each by itself would take.
  static HWY_INLINE PerRow SumEach(Vec a, Vec b, Vec c, Vec d) {
    const Vec ac = hn::InterleaveLower(kFloats, a, c) + hn::InterleaveUpper(kFloats, a, c);
    const Vec bd = hn::InterleaveLower(kFloats, b, d) + hn::InterleaveUpper(kFloats, b, d);
    return SumBlocks(kFloats,
                     hn::InterleaveLower(kFloats, ac, bd) + hn::InterleaveUpper(kFloats, ac, bd));
  }
  // The sum of the 128-bit blocks, in each of them.
  template <class Tag>
  static HWY_INLINE Vec SumBlocks(Tag tag, hn::Vec<Tag> v) {
    if constexpr (hn::MaxLanes(Tag()) > 4) v += hn::SwapAdjacentBlocks(v);
    if constexpr (hn::MaxLanes(Tag()) > 8) v += hn::ConcatLowerUpper(tag, v, v);
    return v;
  }

  template <size_t kRows>
  struct Normalizer {
    HWY_INLINE explicit Normalizer(const Moments& moments)
        : pivots(Spread<kRows>(moments.pivot)),
          factors(Spread<kRows>(moments.inverse_deviation)),
          excesses(Spread<kRows>(moments.offset * moments.inverse_deviation)) {}
    HWY_INLINE Vec operator()(int row, Vec x) const {
      return hn::MulSub(x - pivots[row], factors[row], excesses[row]);
    }
    std::array<Vec, kRows> pivots, factors, excesses;
  };

  // Calls body(place, row, sums), which adds to that row's kSums sums, and returns their totals.
  // They are summed in runs, which keeps a long row's error small and lets its additions overlap.
  template <size_t kRows, size_t kSums, class Body>
  static HWY_INLINE HWY_FLATTEN std::array<PerRow, kSums> Sum(int64_t size, const Body& body) {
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
    // Without the braces, GCC makes a constructor that lacks the target's instructions.
    std::array<PerRow, kSums> sums = {};
    Each<kSums>([&](int sum) {
      sums[sum] = SumEach(totals[0][sum], totals[1 % kRows][sum], totals[2 % kRows][sum],
                          totals[3 % kRows][sum]);
    });
    return sums;
  }

  static HWY_INLINE void AddDeviation(Vec deviation, Vec* sums) {
    sums[0] += deviation;
    sums[1] = hn::MulAdd(deviation, deviation, sums[1]);
  }
  HWY_INLINE Moments FromSums(PerRow pivot, const std::array<PerRow, 2>& sums, PerRow added) const {
    const PerRow offset = rms ? Zero() : sums[0] * Splat(share);
    const PerRow variance = AtLeast(sums[1] * Splat(share) - offset * offset, Zero());
    return {pivot, offset, variance, Splat(1) / hn::Sqrt(variance + added)};
  }
  // With the deviations of the rows that are out of range times a power of two. Their variance is
  // then rounded to infinity or zero, but the rest is right.
  template <size_t kRows, class T>
  HWY_NOINLINE Moments MeasureScaled(Rows<const T> x, const PerRow& pivot,
                                     const PerRow& mean_square) const {
    const PerRow factor = hn::IfThenElse(
        OutOfRange(mean_square),
        hn::IfThenElse(mean_square > Splat(1), Splat(0x1p-80f), Splat(0x1p80f)), Splat(1));
    const auto pivots = Spread<kRows>(pivot), factors = Spread<kRows>(factor);
    const auto sums = Sum<kRows, 2>(width, [&](auto at, int row, Vec* sum) {
      AddDeviation(at.Within(at.Load(x[row]) - pivots[row]) * factors[row], sum);
    });
    const Moments scaled = FromSums(pivot, sums, Splat(epsilon) * factor * factor);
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
