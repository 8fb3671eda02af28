#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/layer_norm.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/matmul-inl.h"
#include "cpu/simd/norm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// Four rows' sums and moments fit in 16 registers. But backward has three tensors' rows in the
// first-level cache, and as many on their way, so it takes wide ones singly.
constexpr int64_t kWidestInBackwardGroups = 256;

template <class T>
HWY_INLINE Rows<T> RowsOf(const Tensor& tensor, int64_t first) {
  return {tensor.pointer<T>(first), tensor.strides[0]};
}

// Calls body(first row, the rows to normalise, their count as a constant) for each group of `rows`.
// With a residual they are the float32 sums, in `scratch`; without, they are x itself.
template <class T, class Body>
HWY_INLINE void ForEachGroup(const LayerNormTensors& t, Range rows, bool grouped,
                             const Matrix& scratch, const Body& body) {
  const auto take = [&](int64_t first, auto count) {
    if (!t.residual) return body(first, RowsOf<const T>(t.x, first), count);
    for (int64_t i = 0; i < count; ++i) {
      const T* left = t.x.pointer<T>(first + i);
      const T* right = t.residual.pointer<T>(first + i);
      float* sum = scratch.At(i);
      ForEachVector(scratch.columns,
                    [=](auto at) { at.Store(sum, at.Load(left) + at.Load(right)); });
    }
    body(first, Rows<const float>(scratch.At(0), scratch.row_stride), count);
  };
  int64_t row = rows.begin;
  for (; grouped && row + kGroupRows <= rows.end; row += kGroupRows)
    take(row, std::integral_constant<int, kGroupRows>());
  for (; row < rows.end; ++row) take(row, std::integral_constant<int, 1>());
}

// While a group is summed in the first-level cache, this fetches what is read or written next.
template <class... T>
HWY_INLINE auto Fetching(Rows<T>... rows) {
  return [=](auto at, int row) { (__builtin_prefetch(rows[row] + at.index), ...); };
}

// The next group, or 4 KB on if rows are short: one group's work would not hide the wait.
template <size_t kRows, class T>
HWY_INLINE Rows<const T> Upcoming(const Tensor& tensor, int64_t first) {
  const int64_t stride = tensor.strides[0];
  return {tensor.pointer<T>(first) + std::max<int64_t>(kRows * stride, 4096 / sizeof(T)), stride};
}

// A group's rows are streamed side by side, so they must start at the same place in a cache line.
bool MayGroup(const Tensor& output, bool streams) {
  return !streams || output.strides[0] % 16 == 0;
}

// Zero if the statistic is left out.
template <size_t kRows>
HWY_INLINE PerRow LoadStatistic(const Tensor& statistic, int64_t first) {
  if (!statistic) return Zero();
  const float* values = statistic.pointer<float>(first);
  if (kRows == 1) return Splat(*values);
  const int64_t stride = statistic.strides[0];
  if (stride == 1) return hn::LoadDup128(kFloats, values);
  const float gathered[] = {values[0], values[stride], values[2 * stride], values[3 * stride]};
  return hn::LoadDup128(kFloats, gathered);
}

template <size_t kRows>
HWY_INLINE void StoreStatistic(const Tensor& statistic, int64_t first, PerRow values) {
  if (!statistic) return;
  float lanes[kLanes];
  Store(lanes, values);
  for (size_t i = 0; i < kRows; ++i) statistic.at<float>(first + i) = lanes[i];
}

template <size_t kRows>
HWY_INLINE Moments Stored(const RowNorm& norm, const Tensor& mean, const Tensor& variance,
                          int64_t first) {
  return norm.Known(LoadStatistic<kRows>(mean, first), LoadStatistic<kRows>(variance, first));
}

RowNorm NormOf(const LayerNormTensors& t, const LayerNormOptions& options) {
  return {t.x.shape[1],
          options.epsilon,
          options.rms,
          t.scale.pointer<float>(),
          t.shift.pointer<float>(),
          options.zero_centered};
}

template <size_t kRows, class T, class In>
HWY_NOINLINE HWY_FLATTEN void ForwardGroup(const LayerNormTensors& t, const RowNorm& norm,
                                           int64_t first, Rows<const In> x, bool streams) {
  const Moments moments =
      t.given_variance
          ? Stored<kRows>(norm, t.given_mean, t.given_variance, first)
          : norm.Measure<kRows>(x, Fetching(Upcoming<kRows, T>(t.x, first),
                                            Upcoming<kRows, T>(streams ? t.x : t.y, first)));
  for (size_t i = 0; t.sum && i < kRows; ++i)
    CopyRow(x[i], t.sum.pointer<T>(first + i), norm.width);
  StoreStatistic<kRows>(t.mean, first, moments.pivot + moments.offset);
  StoreStatistic<kRows>(t.variance, first, moments.variance);
  if (std::is_same_v<T, float> && streams) {
    norm.Forward<kRows>(x, moments, RowsOf<Streamed>(t.y, first));
  } else {
    norm.Forward<kRows>(x, moments, RowsOf<T>(t.y, first));
  }
}

template <size_t kRows, class T, class In>
HWY_NOINLINE HWY_FLATTEN void BackwardGroup(const Backward<LayerNormTensors>& t,
                                            const RowNorm& norm, int64_t first, Rows<const In> x,
                                            float* grad_scale, float* grad_shift, bool streams) {
  const auto& [forward, grad] = t;
  const bool constants = bool(forward.given_variance);
  const Tensor& mean = constants ? forward.given_mean : forward.mean;
  const Tensor& variance = constants ? forward.given_variance : forward.variance;
  const bool known = variance && (mean || norm.rms);
  Moments moments = Stored<kRows>(norm, mean, variance, first);
  const auto lost = known ? norm.OutOfRange(moments.variance) : hn::FirstN(kFloats, kLanes);
  if (!constants && !hn::AllFalse(kFloats, lost)) {
    moments.Replace(lost, norm.Measure<kRows>(x, Fetching(Upcoming<kRows, T>(forward.x, first))));
  }
  const Tensor& grad_x = grad.x ? grad.x : grad.residual;
  const auto into = [&]<class Out>(Rows<Out> target) {
    norm.Backward<kRows, In, T, Out>(
        x, moments, constants, RowsOf<const T>(grad.y, first),
        {target, grad_scale, grad_shift, RowsOf<const T>(grad.sum, first)},
        Fetching(Upcoming<kRows, T>(forward.x, first), Upcoming<kRows, T>(grad.y, first),
                 Upcoming<kRows, T>(grad_x && !streams ? grad_x : grad.y, first)));
  };
  if constexpr (std::is_same_v<T, float>) {
    if (streams) return into(RowsOf<Streamed>(grad_x, first));
  }
  into(RowsOf<T>(grad_x, first));
  for (size_t i = 0; grad.x && grad.residual && i < kRows; ++i) {
    CopyRow(grad.x.pointer<T>(first + i), grad.residual.pointer<T>(first + i), norm.width);
  }
}

PrivateMatrix SumScratch(Context& context, const LayerNormTensors& t) {
  return {context, t.residual ? kGroupRows : 0, t.x.shape[1]};
}

}  // namespace

void LayerNormKernel(Context& context, const LayerNormTensors& t, const LayerNormOptions& options) {
  const PrivateMatrix sums = SumScratch(context, t);
  if (context.planning()) return;
  const RowNorm norm = NormOf(t, options);
  const bool streams = Streams(t.y) && t.y.data != t.x.data && t.y.data != t.residual.data;
  // Where the products keep each thread to its own rows, so does this, however few they are.
  const int64_t rows = t.x.shape[0];
  const bool keeps_rows =
      context.weights_cached && rows > int64_t{kGroupRows + 1} * context.threads();
  const int threads =
      keeps_rows ? context.threads() : ThreadsFor(context.threads(), 0.5 * double(t.x.size()));
  Parallel(threads, [&](const Team& team) {
    WithFloatType(t.x.dtype, [&]<class T>(T) {
      ForEachGroup<T>(t, team.Share(rows, keeps_rows ? 1 : kGroupRows), MayGroup(t.y, streams),
                      sums[team.thread()], [&](int64_t first, auto x, auto count) {
                        ForwardGroup<count.value, T>(t, norm, first, x, streams);
                      });
    });
  });
}

// The parameters' gradients are summed within bands of rows and then across the bands. The bands
// depend on the shape alone, so the bits do not depend on the threads.
void LayerNormBackwardKernel(Context& context, const Backward<LayerNormTensors>& t,
                             const LayerNormOptions& options) {
  const Tensor& x = t.forward.x;
  const Range rows = {0, x.shape[0]};
  const int64_t width = x.shape[1];
  const int64_t bands = std::clamp<int64_t>(rows.size() / 32, 1, kMaxThreads);
  const Matrix scale_sums = SharedMatrix(context, t.grad.scale ? bands : 0, width);
  const Matrix shift_sums = SharedMatrix(context, t.grad.shift ? bands : 0, width);
  const PrivateMatrix sums = SumScratch(context, t.forward);
  if (context.planning()) return;
  const RowNorm norm = NormOf(t.forward, options);
  const void* grad_x = t.grad.x.data;
  const bool streams = Streams(t.grad.x) && !t.grad.residual && grad_x != t.grad.y.data &&
                       grad_x != t.grad.sum.data && grad_x != x.data;
  const bool grouped = width <= kWidestInBackwardGroups && MayGroup(t.grad.x, streams);
  Parallel(ThreadsFor(context.threads(), double(x.size())), [&](const Team& team) {
    const Range mine = team.Share(bands);
    for (int64_t band = mine.begin; band < mine.end; ++band) {
      const auto cleared = [&](const Matrix& partial) -> float* {
        if (partial.rows == 0) return nullptr;
        FillRow(partial.At(band), width);
        return partial.At(band);
      };
      WithFloatType(x.dtype, [&]<class T>(T) {
        float *grad_scale = cleared(scale_sums), *grad_shift = cleared(shift_sums);
        ForEachGroup<T>(t.forward, rows.Part(band, bands, kGroupRows), grouped, sums[team.thread()],
                        [&](int64_t first, auto group, auto count) {
                          BackwardGroup<count.value, T>(t, norm, first, group, grad_scale,
                                                        grad_shift, streams);
                        });
      });
    }
    team.Barrier();
    SumRows(team, scale_sums, t.grad.scale.pointer<float>());
    SumRows(team, shift_sums, t.grad.shift.pointer<float>());
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::LayerNorm, LayerNormKernel, .any_dtype = "x residual y sum",
               .any_strides = "given_mean given_variance mean variance")
SEQFUSE_EXPORT(seqfuse::LayerNormBackward, LayerNormBackwardKernel,
               .any_dtype = "x residual grad.y grad.sum grad.x grad.residual",
               .any_strides = "given_mean given_variance mean variance")
#endif
