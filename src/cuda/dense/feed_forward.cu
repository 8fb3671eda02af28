// Two cuBLASLt products, each followed by one pass: the activation with its dropout, then dropout,
// residual and norm.
#include "cuda/dense/dense.h"
#include "cuda/dense/norm.h"
#include "cuda/kernels.h"
#include "cuda/runtime/rank_sum.h"
#include "ops/block_dropout.h"

namespace seqfuse::cuda {
namespace {

// What forward and backward both need.
struct Block {
  Block(Context& context, const FeedForwardTensors& t, const FeedForwardOptions& options)
      : pre_norm(options.norm != Norm::kNone && options.normalize_before),
        post_norm(options.norm != Norm::kNone && !options.normalize_before),
        norm_options{.epsilon = options.epsilon, .rms = options.norm == Norm::kRms},
        hidden_shape{t.x.shape[0], t.weight1.shape[0]},
        multiply(context, std::max({t.x.size(), t.weight1.size(), CheckedProduct(hidden_shape)})),
        nonlinearity{.main = {context, hidden_shape, t.bias1, t.saved_hidden},
                     .activation = options.activation,
                     .dropout = HiddenDropout(t, options, context.ring().rank())},
        u(t.x) {
    if (t.gate_weight) nonlinearity.gate = {context, hidden_shape, t.gate_bias, t.saved_gate};
    if (!pre_norm) return;
    u = PaddedScratch(context, t.x.dtype, t.x.shape);
    Normalize(context, {.x = t.x, .scale = t.norm_scale, .shift = t.norm_shift, .y = u},
              norm_options);
  }

  // Where the second product's operand lies. It is saved if the saved state has room for it.
  Tensor Hidden(Context& context, bool saving) const {
    const PreActivation& main = nonlinearity.main;
    if (main.spare) return main.spare;
    if (!saving && main.product.dtype == u.dtype) return main.product;
    return PaddedScratch(context, u.dtype, hidden_shape);
  }

  bool pre_norm, post_norm;
  LayerNormOptions norm_options;
  Shape hidden_shape;
  Multiplier multiply;
  Nonlinearity nonlinearity;
  Tensor u;  // The first product's operand.
};

}  // namespace

template <>
void Run(Context& context, const FeedForwardTensors& t, const FeedForwardOptions& options) {
  const Block block(context, t, options);
  const Tensor hidden = block.Hidden(context, bool(t.saved_hidden));
  block.nonlinearity.main.Compute(block.multiply, block.u, t.weight1);
  if (t.gate_weight) block.nonlinearity.gate.Compute(block.multiply, block.u, t.gate_weight);
  block.nonlinearity.Forward(context, {}, hidden);

  const Tensor residual = options.add_residual ? t.x : Tensor();
  LinearTensors second = {.x = hidden, .weight = t.weight2, .bias = t.bias2};
  if (!block.post_norm) {
    second.residual = residual, second.y = t.y;
    return Project(context, block.multiply, second, Activation::kNone, OutputDropout(t, options));
  }
  second.y = PaddedScratch(context, t.y.dtype, t.y.shape);
  Project(context, block.multiply, second, Activation::kNone, {});
  Normalize(context,
            {.x = second.y,
             .residual = residual,
             .scale = t.norm_scale,
             .shift = t.norm_shift,
             .y = t.y,
             .sum = SavedAs(t.y.dtype, t.saved_sum)},
            block.norm_options, OutputDropout(t, options));
}

template <>
void Run(Context& context, const Backward<FeedForwardTensors>& t,
         const FeedForwardOptions& options) {
  const auto& [forward, grad] = t;
  const Block block(context, forward, options);
  const Multiplier& multiply = block.multiply;
  const auto scratch = [&](const Shape& shape) {
    return PaddedScratch(context, grad.y.dtype, shape);
  };
  LayerNormTensors norm = {.scale = forward.norm_scale};
  LayerNormTensors grad_norm = {.scale = grad.norm_scale, .shift = grad.norm_shift};

  // The residual takes the first turn at grad.x, unless a norm is still to come.
  const Tensor grad_residual = options.add_residual && !block.pre_norm ? grad.x : Tensor();
  const Dropout output_dropout = OutputDropout(forward, options);
  const Tensor grad_second =
      block.post_norm || output_dropout.active() ? scratch(grad.y.shape) : grad.y;
  if (block.post_norm) {
    norm.x = forward.saved_sum ? SavedAs(grad.y.dtype, forward.saved_sum) : forward.x;  // If empty.
    grad_norm.x = grad_second, grad_norm.residual = grad_residual, grad_norm.y = grad.y;
    NormalizeBackward(context, {norm, grad_norm}, block.norm_options, output_dropout);
  } else {
    Copy(context, grad.y, grad_residual);
    if (output_dropout.active())
      Nonlinearity{.dropout = output_dropout}.Backward(context,
                                                       {.out = grad.y, .main = grad_second});
  }
  SumRows(context, grad_second, grad.bias2);

  const Tensor hidden = grad.weight2 ? block.Hidden(context, true) : Tensor();
  const Tensor grad_main = scratch(block.hidden_shape);
  const Tensor grad_gate = forward.gate_weight ? scratch(block.hidden_shape) : Tensor();
  multiply({grad_second, forward.weight2, grad_main});
  block.nonlinearity.Backward(context, {grad_main, grad_main, grad_gate, grad.bias1},
                              block.nonlinearity.main.spare ? Tensor() : hidden);
  SumRows(context, grad_gate, grad.gate_bias);
  multiply({grad_second.Transposed(), hidden, grad.weight2});
  multiply({grad_main.Transposed(), block.u, grad.weight1});
  multiply({grad_gate.Transposed(), block.u, grad.gate_weight});

  if (!grad.x && !(block.pre_norm && (grad.norm_scale || grad.norm_shift))) return;
  const Tensor grad_u = block.pre_norm  ? scratch(grad.y.shape)
                        : grad_residual ? AddTo(grad.x)
                                        : grad.x;
  const RankSum sum(context, grad_u);
  multiply({grad_main, forward.weight1, sum.part()});
  if (grad_gate) multiply({grad_gate, forward.gate_weight, AddTo(sum.part())});
  sum.Deliver();
  if (!block.pre_norm) return;
  norm.x = forward.x;
  grad_norm.x = grad.x, grad_norm.y = grad_u;
  grad_norm.sum = options.add_residual ? grad.y : Tensor();
  NormalizeBackward(context, {norm, grad_norm}, block.norm_options);
}

}  // namespace seqfuse::cuda
