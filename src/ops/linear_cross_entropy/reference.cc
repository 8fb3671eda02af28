#include "ops/reference.h"

#include <cmath>

#include "ops/formulas.h"
#include "ops/linear_cross_entropy/geometry.h"

namespace seqfuse::reference {

template <>
void Run(Context& context, const LinearCrossEntropyTensors& t,
         const LinearCrossEntropyOptions& options) {
  if (context.planning()) return;
  const double smoothing = options.label_smoothing;
  double total = 0;
  for (int64_t row = 0; row < t.x.shape[0]; ++row) {
    const Row logits = Affine(Read(t.x, {row}), t.weight, t.bias);
    const int64_t label = t.labels.at<int64_t>(row);
    double largest = 0, sum = 0, loss = 0;
    if (label != options.ignore_index) {
      largest = logits.max();
      sum = Sum(std::exp(logits - largest));
      const Row surprise = std::log(sum) + (largest - logits);
      loss = (1 - smoothing) * surprise[label];
      if (smoothing > 0) loss += smoothing * Sum(surprise) / double(surprise.size());
    }
    total += loss;
    if (t.losses) t.losses.at<double>(row) = loss;
    Write(t.logits, {row}, logits);
    Write(t.saved_softmax, {row}, {largest, sum});
  }
  t.y.at<double>() = total / LossDivisor(t, options);
}

template <>
void Run(Context& context, const Backward<LinearCrossEntropyTensors>& t,
         const LinearCrossEntropyOptions& options) {
  if (context.planning()) return;
  const auto& [forward, grad] = t;
  const int64_t classes = forward.weight.shape[0];
  const double of_y = grad.y.at<double>() / LossDivisor(forward, options);
  Zero({grad.x, grad.weight, grad.bias});
  for (int64_t row = 0; row < forward.x.shape[0]; ++row) {
    const int64_t label = forward.labels.at<int64_t>(row);
    if (label == options.ignore_index && !grad.logits) continue;
    const Row x = Read(forward.x, {row});
    Row grad_logits = Read(grad.logits, {row}, classes);
    if (label != options.ignore_index) {
      const Row logits = Affine(x, forward.weight, forward.bias);
      const Row weights = std::exp(logits - logits.max());
      Row target = Filled(classes, options.label_smoothing / double(classes));
      target[label] += 1 - options.label_smoothing;
      const double grad_loss = of_y + (grad.losses ? grad.losses.at<double>(row) : 0);
      grad_logits += grad_loss * (weights / Sum(weights) - target);
    }
    Write(grad.x, {row}, AffineBackward(x, forward.weight, grad_logits, grad.weight, grad.bias));
  }
}

}  // namespace seqfuse::reference
