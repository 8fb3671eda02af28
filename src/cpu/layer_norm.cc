#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/layer_norm.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul-inl.h"
#include "cpu/norm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// A row's passes depend on each other through sums, a square root and a division: some 100 cycles
// in which nothing else of that row can run. So each pass goes over a group of rows, as many as
// fit in 8 KB, before the next begins.
constexpr int64_t kMaxGroup = 8;
int64_t GroupSize(int64_t width) {
  return std::clamp<int64_t>(2048 / std::max<int64_t>(width, 1), 1, kMaxGroup);
}

// Calls body(first row, a matrix of the rows to normalise, their element) for each group of `rows`.
// With a residual they are the float32 sums, in `scratch`; without, they are x itself.
template <class T, class Body>
void ForEachGroup(const LayerNormTensors& t, Range rows, const Matrix& scratch, const Body& body) {
  const int64_t width = t.x.shape[1];
  const int64_t group = GroupSize(width);
  const Matrix x = Matrix::Of(t.x);
  for (int64_t first = rows.begin; first < rows.end; first += group) {
    const Range some = rows.From(first, group);
    if (!t.residual) {
      body(first, x.Rows(some), T{});
      continue;
    }
    for (int64_t row = some.begin; row < some.end; ++row) {
      const T* left = t.x.pointer<T>(row);
      const T* right = t.residual.pointer<T>(row);
      float* sum = scratch.At(row - first);
      ForEachVector(width, [=](auto at) { at.Store(sum, at.Load(left) + at.Load(right)); });
    }
    body(first, scratch.Rows(some - first), float{});
  }
}

// Takes a group's moments from `mean` and `variance` if they hold them, and else measures them.
template <class In>
HWY_INLINE void FindMoments(const RowNorm& norm, const Matrix& group, int64_t first,
                            const Tensor& mean, const Tensor& variance, Moments* moments) {
  if (variance && (mean || norm.rms)) {
    for (int64_t i = 0; i < group.rows; ++i) {
      moments[i] = norm.Known(mean ? mean.at<float>(first + i) : 0, variance.at<float>(first + i));
    }
    return;
  }
  for (int64_t i = 0; i < group.rows; ++i) moments[i].pivot = norm.Pivot(group.At<In>(i));
  for (int64_t i = 0; i < group.rows; ++i)
    moments[i] = norm.Measure(group.At<In>(i), moments[i].pivot);
}

RowNorm NormOf(const LayerNormTensors& t, const LayerNormOptions& options) {
  return {t.x.shape[1], options.epsilon, options.rms, t.scale.pointer<float>(),
          t.shift.pointer<float>()};
}

template <class T>
void ForwardRows(const LayerNormTensors& t, const RowNorm& norm, Range rows,
                 const Matrix& scratch) {
  const bool streams = Streams(t.y) && t.y.data != t.x.data && t.y.data != t.residual.data;
  ForEachGroup<T>(t, rows, scratch, [&]<class In>(int64_t first, const Matrix& group, In) {
    Moments moments[kMaxGroup];
    FindMoments<In>(norm, group, first, t.given_mean, t.given_variance, moments);
    for (int64_t i = 0, row = first; i < group.rows; ++i, ++row) {
      if (t.sum) CopyRow(group.At<In>(i), t.sum.pointer<T>(row), norm.width);
      if (std::is_same_v<T, float> && streams) {
        norm.Forward(group.At<In>(i), moments[i], t.y.pointer<Streamed>(row));
      } else {
        norm.Forward(group.At<In>(i), moments[i], t.y.pointer<T>(row));
      }
      if (t.mean) t.mean.at<float>(row) = moments[i].pivot + moments[i].offset;
      if (t.variance) t.variance.at<float>(row) = moments[i].variance;
    }
  });
}

template <class T>
void BackwardRows(const Backward<LayerNormTensors>& t, const RowNorm& norm, Range rows,
                  const Matrix& scratch, float* grad_scale, float* grad_shift) {
  const LayerNormTensors& forward = t.forward;
  const LayerNormTensors& grad = t.grad;
  const bool constants = bool(forward.given_variance);
  const Tensor& grad_x = grad.x ? grad.x : grad.residual;
  ForEachGroup<T>(forward, rows, scratch, [&]<class In>(int64_t first, const Matrix& group, In) {
    Moments moments[kMaxGroup];
    RowNorm::Projection projections[kMaxGroup];
    FindMoments<In>(norm, group, first, constants ? forward.given_mean : forward.mean,
                    constants ? forward.given_variance : forward.variance, moments);
    for (int64_t i = 0; !constants && i < group.rows; ++i) {
      projections[i] = norm.Project(group.At<In>(i), moments[i], grad.y.pointer<T>(first + i));
    }
    for (int64_t i = 0, row = first; i < group.rows; ++i, ++row) {
      norm.Backward(group.At<In>(i), moments[i], projections[i], grad.y.pointer<T>(row),
                    {grad_x.pointer<T>(row), grad_scale, grad_shift, grad.sum.pointer<T>(row)});
      if (grad.x && grad.residual) {
        CopyRow(grad.x.pointer<T>(row), grad.residual.pointer<T>(row), norm.width);
      }
    }
  });
}

PrivateMatrix SumScratch(Context& context, const LayerNormTensors& t) {
  return {context, t.residual ? GroupSize(t.x.shape[1]) : 0, t.x.shape[1]};
}

}  // namespace

void LayerNormKernel(Context& context, const LayerNormTensors& t, const LayerNormOptions& options) {
  const PrivateMatrix sums = SumScratch(context, t);
  if (context.planning()) return;
  const RowNorm norm = NormOf(t, options);
  Parallel(ThreadsFor(context.threads(), 0.5 * double(t.x.size())), [&](const Team& team) {
    WithFloatType(t.x.dtype, [&]<class T>(T) {
      ForwardRows<T>(t, norm, team.Share(t.x.shape[0]), sums[team.thread()]);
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
  const Multiplier multiply(context);
  if (context.planning()) return;
  const RowNorm norm = NormOf(t.forward, options);
  Parallel(ThreadsFor(context.threads(), double(x.size())), [&](const Team& team) {
    const Range mine = team.Share(bands);
    for (int64_t band = mine.begin; band < mine.end; ++band) {
      const auto cleared = [&](const Matrix& partial) -> float* {
        if (partial.rows == 0) return nullptr;
        FillRow(partial.At(band), width);
        return partial.At(band);
      };
      WithFloatType(x.dtype, [&]<class T>(T) {
        BackwardRows<T>(t, norm, rows.Part(band, bands), sums[team.thread()], cleared(scale_sums),
                        cleared(shift_sums));
      });
    }
    team.Barrier();
    multiply.SumRows(team, scale_sums, t.grad.scale.pointer<float>());
    multiply.SumRows(team, shift_sums, t.grad.shift.pointer<float>());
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
