#include "ops/reference.h"
#include "ops/block_dropout.h"
#include "ops/formulas.h"
#include "plan/sharding.h"
#include "seqfuse/linear.h"

namespace seqfuse::reference {

template <>
void Run(Context& context, const LinearTensors& t, const LinearOptions& options) {
  const SumOverRanks product(context, t.y);
  if (context.planning()) return;
  const int64_t width = t.weight.shape[0];
  for (int64_t row = 0; row < t.x.shape[0]; ++row)
    Write(product.part(), {row}, Affine(Read(t.x, {row}), t.weight));
  product.Reduce();
  for (int64_t row = 0; row < t.x.shape[0]; ++row) {
    const Row a = Read(product.part(), {row}) + Read(t.bias, {}, width) +
                  Adapted(AdapterOf(t, options), row, Read(t.x, {row}), width);
    const Row mask = DropoutFactors(OutputDropout(t, options), {row}, width);
    Write(t.saved_pre_activation, {row}, a);
    Write(t.y, {row},
          Read(t.residual, {row}, width) +
              Read(t.output_scale, {}, width, 1) * mask * Activate(options.activation, a));
  }
}

template <>
void Run(Context& context, const Backward<LinearTensors>& t, const LinearOptions& options) {
  if (context.planning()) return;
  const auto& [forward, grad] = t;
  const int64_t width = forward.weight.shape[0];
  Zero({grad.weight, grad.bias, grad.output_scale, grad.lora_a, grad.lora_b});
  for (int64_t row = 0; row < forward.x.shape[0]; ++row) {
    const Row grad_y = Read(grad.y, {row});
    const Row a = Read(forward.saved_pre_activation, {row}, width);
    const Row kept = grad_y * DropoutFactors(OutputDropout(forward, options), {row}, width);
    const Row grad_a =
        kept * Read(forward.output_scale, {}, width, 1) * ActivationSlope(options.activation, a);
    Add(grad.output_scale, {}, kept * Activate(options.activation, a));
    Write(grad.residual, {row}, grad_y);
    const Row x = Read(forward.x, {row});
    Write(
        grad.x, {row},
        AffineBackward(x, forward.weight, grad_a, grad.weight, grad.bias) +
            AdaptedBackward(AdapterOf(forward, options), row, x, grad_a, grad.lora_a, grad.lora_b));
  }
}

}  // namespace seqfuse::reference
