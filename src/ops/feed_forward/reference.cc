#include "ops/reference.h"
#include "ops/block_dropout.h"
#include "ops/feed_forward/geometry.h"
#include "ops/formulas.h"
#include "plan/sharding.h"
#include "seqfuse/feed_forward.h"

namespace seqfuse::reference {
namespace {

bool HasNorm(const FeedForwardOptions& options, bool before) {
  return options.norm != Norm::kNone && options.normalize_before == before;
}
Normalization NormOf(const Row& row, const FeedForwardOptions& options) {
  return {row, options.epsilon, options.norm == Norm::kRms, options.zero_centered};
}
Normalization OutputNormOf(const Row& row, const FeedForwardOptions& options) {
  return {row, options.epsilon, true, options.zero_centered};
}
Row OutputMask(const FeedForwardTensors& t, const FeedForwardOptions& options, int64_t row) {
  return DropoutFactors(OutputDropout(t, options), {row}, t.x.shape[1]);
}

// One row, up to the second product. Backward computes it again.
struct Hidden {
  Hidden(const FeedForwardTensors& t, const FeedForwardOptions& options, int rank, int64_t row)
      : mask(DropoutFactors(HiddenDropout(t, options, rank), {row}, t.weight1.shape[0])),
        u(Read(t.x, {row})) {
    if (HasNorm(options, true)) u = NormOf(u, options).Forward(t.norm_scale, t.norm_shift);
    const FeedForwardAdapters adapters(t, options);
    a = Affine(u, t.weight1, t.bias1) + Adapted(adapters.first, row, u, t.weight1.shape[0]);
    if (t.gate_weight) {
      gate = Affine(u, t.gate_weight, t.gate_bias) + Adapted(adapters.gate, row, u, std::ssize(a));
      h = mask * Activate(options.activation, gate) * a;
    } else {
      h = mask * Activate(options.activation, a);
    }
  }

  Row mask, u, a, gate, h;
};

}  // namespace

template <>
void Run(Context& context, const FeedForwardTensors& given, const FeedForwardOptions& options) {
  const FeedForwardTensors t = Unstacked(given, options);
  const SumOverRanks product(context, t.y);
  if (context.planning()) return;
  for (int64_t row = 0; row < t.x.shape[0]; ++row) {
    const Hidden hidden(t, options, context.ring().rank(), row);
    Write(t.saved_hidden, {row}, hidden.a);
    Write(t.saved_gate, {row}, hidden.gate);
    Write(product.part(), {row},
          Affine(hidden.h, t.weight2) +
              Adapted(FeedForwardAdapters(t, options).second, row, hidden.h, t.x.shape[1]));
  }
  product.Reduce();
  for (int64_t row = 0; row < t.x.shape[0]; ++row) {
    Row r = OutputMask(t, options, row) *
            (Read(product.part(), {row}) + Read(t.bias2, {}, t.x.shape[1]));
    Write(t.saved_unscaled, {row}, r);
    if (t.output_norm_scale) r = OutputNormOf(r, options).Forward(t.output_norm_scale, {});
    r *= Read(t.output_scale, {}, t.x.shape[1], 1);
    if (options.add_residual) r += Read(t.x, {row});
    Write(t.saved_sum, {row}, r);
    Write(t.y, {row},
          HasNorm(options, false) ? NormOf(r, options).Forward(t.norm_scale, t.norm_shift) : r);
  }
}

template <>
void Run(Context& context, const Backward<FeedForwardTensors>& t,
         const FeedForwardOptions& options) {
  const FeedForwardTensors forward = Unstacked(t.forward, options);
  const FeedForwardTensors grad = Unstacked(t.grad, options);
  const SumOverRanks grad_u(context, context.Scratch(DType::kFloat64, forward.x.shape));
  if (context.planning()) return;
  Zero({grad.weight1, grad.bias1, grad.gate_weight, grad.gate_bias, grad.weight2, grad.bias2,
        grad.norm_scale, grad.norm_shift, grad.output_scale, grad.output_norm_scale, grad.x});
  Zero(
      {grad.lora_a1, grad.lora_b1, grad.gate_lora_a, grad.gate_lora_b, grad.lora_a2, grad.lora_b2});
  const FeedForwardAdapters adapters(forward, options);
  const auto through_norm = [&](bool before, int64_t row, const Row& gradient) {
    if (!HasNorm(options, before)) return gradient;
    return NormOf(Read(before ? forward.x : forward.saved_sum, {row}), options)
        .Backward(forward.norm_scale, gradient, grad.norm_scale, grad.norm_shift);
  };
  for (int64_t row = 0; row < forward.x.shape[0]; ++row) {
    const Hidden hidden(forward, options, context.ring().rank(), row);
    const Row grad_r = through_norm(false, row, Read(grad.y, {row}));
    const int64_t width = forward.x.shape[1];
    const Row unscaled = Read(forward.saved_unscaled, {row}, width);
    Row grad_unscaled = grad_r * Read(forward.output_scale, {}, width, 1);
    Add(grad.output_scale, {}, grad_r * unscaled);
    if (forward.output_norm_scale) {
      grad_unscaled = OutputNormOf(unscaled, options)
                          .Backward(forward.output_norm_scale, grad_r, grad.output_norm_scale, {});
    }
    const Row grad_product = OutputMask(forward, options, row) * grad_unscaled;
    const Row grad_h =
        hidden.mask *
        (AffineBackward(hidden.h, forward.weight2, grad_product, grad.weight2, grad.bias2) +
         AdaptedBackward(adapters.second, row, hidden.h, grad_product, grad.lora_a2, grad.lora_b2));
    const Row grad_a =
        grad_h * (forward.gate_weight ? Activate(options.activation, hidden.gate)
                                      : ActivationSlope(options.activation, hidden.a));
    Write(grad_u.part(), {row},
          AffineBackward(hidden.u, forward.weight1, grad_a, grad.weight1, grad.bias1) +
              AdaptedBackward(adapters.first, row, hidden.u, grad_a, grad.lora_a1, grad.lora_b1));
    if (forward.gate_weight) {
      const Row grad_gate = grad_h * hidden.a * ActivationSlope(options.activation, hidden.gate);
      Add(grad_u.part(), {row},
          AffineBackward(hidden.u, forward.gate_weight, grad_gate, grad.gate_weight,
                         grad.gate_bias) +
              AdaptedBackward(adapters.gate, row, hidden.u, grad_gate, grad.gate_lora_a,
                              grad.gate_lora_b));
    }
    if (options.add_residual) Add(grad.x, {row}, grad_r);
  }
  grad_u.Reduce();
  for (int64_t row = 0; row < forward.x.shape[0]; ++row)
    Add(grad.x, {row}, through_norm(true, row, Read(grad_u.part(), {row})));
}

}  // namespace seqfuse::reference
