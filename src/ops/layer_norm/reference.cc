#include "ops/reference.h"
#include "ops/formulas.h"
#include "seqfuse/layer_norm.h"

namespace seqfuse::reference {
namespace {

Normalization NormOfRow(const LayerNormTensors& t, const LayerNormOptions& options, int64_t row) {
  Normalization norm(Read(t.x, {row}) + Read(t.residual, {row}, t.x.shape[1]), options.epsilon,
                     options.rms, options.zero_centered);
  if (t.given_variance) {
    norm.mean = options.rms ? 0 : t.given_mean.at<double>(row);
    norm.variance = t.given_variance.at<double>(row);
    norm.constant_statistics = true;
  }
  return norm;
}

}  // namespace

template <>
void Run(Context& context, const LayerNormTensors& t, const LayerNormOptions& options) {
  if (context.planning()) return;
  for (int64_t row = 0; row < t.x.shape[0]; ++row) {
    const Normalization norm = NormOfRow(t, options, row);
    Write(t.y, {row}, norm.Forward(t.scale, t.shift));
    Write(t.sum, {row}, norm.x);
    if (t.mean) t.mean.at<double>(row) = norm.mean;
    if (t.variance) t.variance.at<double>(row) = norm.variance;
  }
}

template <>
void Run(Context& context, const Backward<LayerNormTensors>& t, const LayerNormOptions& options) {
  if (context.planning()) return;
  const auto& [forward, grad] = t;
  Zero({grad.scale, grad.shift});
  for (int64_t row = 0; row < forward.x.shape[0]; ++row) {
    const Normalization norm = NormOfRow(forward, options, row);
    const Row grad_sum = Read(grad.sum, {row}, forward.x.shape[1]) +
                         norm.Backward(forward.scale, Read(grad.y, {row}), grad.scale, grad.shift);
    Write(grad.x, {row}, grad_sum);
    Write(grad.residual, {row}, grad_sum);
  }
}

}  // namespace seqfuse::reference
