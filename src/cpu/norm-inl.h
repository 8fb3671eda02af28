// Layer norm and RMS norm of one row, forward and backward.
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

// Where a row's gradients go. The parameters' are added to, and may be null.
template <class T>
struct NormGradients {
  T* x;
  float* scale = nullptr;
  float* shift = nullptr;
  const T* added_to_x = nullptr;  // A gradient that reaches x by another path.
};

struct RowNorm {
  RowNorm(int64_t width, double epsilon, bool rms, const float* scale, const float* shift = nullptr)
      : width(width),
        share(1 / static_cast<float>(std::max<int64_t>(width, 1))),
        epsilon(static_cast<float>(epsilon)),
        rms(rms),
        scale(scale),
        shift(shift) {}

  // Measuring takes two passes, so that no large square is ever subtracted from another.
  template <class T>
  HWY_INLINE float Pivot(const T* x) const {
    if (rms) return 0;
    return share * SumOver<1>(width, [=](auto at, Vec* sum) { *sum += at.Load(x); })[0];
  }
  template <class T>
  HWY_INLINE Moments Measure(const T* x, float pivot) const {
    const auto [sum, squares] = SumOver<2>(width, [=](auto at, Vec* sums) {
      const Vec deviation = at.Within(at.Load(x) - Splat(pivot));
      sums[0] += deviation;
      sums[1] = hn::MulAdd(deviation, deviation, sums[1]);
    });
    const float offset = rms ? 0 : sum * share;
    Moments moments = Known(pivot, std::max(squares * share - offset * offset, 0.0f));
    moments.offset = offset;
    return moments;
  }
  template <class T>
  HWY_INLINE Moments Measure(const T* x) const {
    return Measure(x, Pivot(x));
  }
  HWY_INLINE Moments Known(float mean, float variance) const {
    return {rms ? 0 : mean, 0, variance, 1 / std::sqrt(variance + epsilon)};
  }

  // y may be x.
  template <class In, class Out>
  HWY_INLINE void Forward(const In* x, const Moments& moments, Out* y) const {
    const Vec pivot = Splat(moments.pivot);
    const Vec factor = Splat(moments.inverse_deviation);
    const Vec excess = Splat(moments.offset * moments.inverse_deviation);
    ForEachVector(width, [=, scale = scale, shift = shift](auto at) {
      const Vec normalized = hn::MulSub(at.Load(x) - pivot, factor, excess);
      at.Store(y, hn::MulAdd(normalized, scale ? at.Load(scale) : Splat(1),
                             shift ? at.Load(shift) : Zero()));
    });
  }

  // The gradient of x is inverse_deviation * (g - mean_part - normalized * spread_part), where
  // g = grad_y * scale. Both parts are zero if the statistics are constants.
  struct Projection {
    float mean_part = 0;
    float spread_part = 0;
  };
  // Also finds the offset again, since a stored mean has lost it.
  template <class In, class T>
  HWY_INLINE Projection Project(const In* x, Moments& moments, const T* grad_y) const {
    const Vec pivot = Splat(moments.pivot);
    const auto [deviations, gradients, products] =
        SumOver<3>(width, [=, scale = scale](auto at, Vec* sums) {
          const Vec deviation = at.Within(at.Load(x) - pivot);
          const Vec g = scale ? at.Load(grad_y) * at.Load(scale) : at.Load(grad_y);
          sums[0] += deviation;
          sums[1] += g;
          sums[2] = hn::MulAdd(g, deviation, sums[2]);
        });
    moments.offset = rms ? 0 : deviations * share;
    return {rms ? 0 : gradients * share,
            (products - moments.offset * gradients) * moments.inverse_deviation * share};
  }
  // grad.x may be x, grad_y or grad.added_to_x.
  template <class In, class T>
  HWY_INLINE void Backward(const In* x, const Moments& moments, Projection projection,
                           const T* grad_y, NormGradients<T> grad) const {
    const Vec pivot = Splat(moments.pivot);
    const Vec factor = Splat(moments.inverse_deviation);
    const Vec excess = Splat(moments.offset * moments.inverse_deviation);
    ForEachVector(width, [=, scale = scale](auto at) {
      const Vec normalized = hn::MulSub(at.Load(x) - pivot, factor, excess);
      const Vec incoming = at.Load(grad_y);
      if (grad.scale) at.Store(grad.scale, hn::MulAdd(incoming, normalized, at.Load(grad.scale)));
      if (grad.shift) at.Store(grad.shift, incoming + at.Load(grad.shift));
      if (!grad.x) return;
      const Vec centred =
          hn::MulSub(incoming, scale ? at.Load(scale) : Splat(1), Splat(projection.mean_part));
      const Vec projected = hn::NegMulAdd(normalized, Splat(projection.spread_part), centred);
      at.Store(grad.x,
               hn::MulAdd(projected, factor, grad.added_to_x ? at.Load(grad.added_to_x) : Zero()));
    });
  }
  template <class In, class T>
  HWY_INLINE void Backward(const In* x, Moments moments, const T* grad_y,
                           NormGradients<T> grad) const {
    const Projection projection = Project(x, moments, grad_y);
    Backward(x, moments, projection, grad_y, grad);
  }

  int64_t width;
  float share;  // Of one element in a mean.
  float epsilon;
  bool rms;
  const float* scale;  // Either may be null.
  const float* shift;
};

// The LayerNorm kernels, which other kernels also call on tensors that are staged already.
void LayerNormKernel(Context& context, const LayerNormTensors& t, const LayerNormOptions& options);
void LayerNormBackwardKernel(Context& context, const Backward<LayerNormTensors>& t,
                             const LayerNormOptions& options);

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
