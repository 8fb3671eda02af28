#include "core/block_dropout.h"
#include "reference/formulas.h"
#include "reference/kernels.h"

namespace seqfuse::reference {
namespace {

// Every value that the block computes for one row. Backward computes them again.
struct Pass {
  Pass(const FeedForwardTensors& t, const FeedForwardOptions& options, int64_t row)
      : pre_norm(options.norm != Norm::kNone && options.normalize_before),
        post_norm(options.norm != Norm::kNone && !options.normalize_before),
        hidden_mask(DropoutFactors(HiddenDropout(t, options), {row}, t.weight1.shape[0])),
        output_mask(DropoutFactors(OutputDropout(t, options), {row}, t.x.shape[1])),
        norm(Read(t.x, {row}), options.epsilon, options.norm == Norm::kRms) {
    const Row x = norm.x;
    u = pre_norm ? norm.Forward(t.norm_scale, t.norm_shift) : x;
    a = Affine(u, t.weight1, t.bias1);
    if (t.gate_weight) {
      gate = Affine(u, t.gate_weight, t.gate_bias);
      h = hidden_mask * Activate(options.activation, gate) * a;
    } else {
      h = hidden_mask * Activate(options.activation, a);
    }
    r = output_mask * Affine(h, t.weight2, t.bias2);
    if (options.add_residual) r += x;
    if (post_norm) norm = Normalization(r, norm.epsilon, norm.rms);
    y = post_norm ? norm.Forward(t.norm_scale, t.norm_shift) : r;
  }

  bool pre_norm, post_norm;
  Row hidden_mask, output_mask;
  Normalization norm;
  Row u, a, gate, h, r, y;
};

}  // namespace

void Run(Context& context, const FeedForwardTensors& t, const FeedForwardOptions& options) {
  if (context.planning()) return;
  for (int64_t row = 0; row < t.x.shape[0]; ++row) {
    const Pass pass(t, options, row);
    Write(t.y, {row}, pass.y);
    Write(t.saved_hidden, {row}, pass.a);
    Write(t.saved_gate, {row}, pass.gate);
    Write(t.saved_sum, {row}, pass.r);
  }
}

void Run(Context& context, const Backward<FeedForwardTensors>& t,
         const FeedForwardOptions& options) {
  if (context.planning()) return;
  const FeedForwardTensors& forward = t.forward;
  const FeedForwardTensors& grad = t.grad;
  Zero({grad.weight1, grad.bias1, grad.gate_weight, grad.gate_bias, grad.weight2, grad.bias2,
        grad.norm_scale, grad.norm_shift});
  for (int64_t row = 0; row < forward.x.shape[0]; ++row) {
    const Pass pass(forward, options, row);
    const auto through_norm = [&](const Row& gradient) {
      return pass.norm.Backward(forward.norm_scale, gradient, grad.norm_scale, grad.norm_shift);
    };
    const Row grad_r = pass.post_norm ? through_norm(Read(grad.y, {row})) : Read(grad.y, {row});
    const Row grad_h =
        pass.hidden_mask * AffineBackward(pass.h, forward.weight2, pass.output_mask * grad_r,
                                          grad.weight2, grad.bias2);
    const Row grad_a = grad_h * (forward.gate_weight ? Activate(options.activation, pass.gate)
                                                     : ActivationSlope(options.activation, pass.a));
    Row grad_u = AffineBackward(pass.u, forward.weight1, grad_a, grad.weight1, grad.bias1);
    if (forward.gate_weight) {
      const Row grad_gate = grad_h * pass.a * ActivationSlope(options.activation, pass.gate);
      grad_u +=
          AffineBackward(pass.u, forward.gate_weight, grad_gate, grad.gate_weight, grad.gate_bias);
    }
    Write(grad.x, {row}, pass.pre_norm ? through_norm(grad_u) : grad_u);
    if (options.add_residual) Add(grad.x, {row}, grad_r);
  }
}

}  // namespace seqfuse::reference
