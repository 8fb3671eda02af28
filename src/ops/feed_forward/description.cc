#include "seqfuse/feed_forward.h"

#include "ops/checks.h"
#include "ops/describe.h"

namespace seqfuse::detail {
namespace {

using T = FeedForwardTensors;
using Options = FeedForwardOptions;

void BindOptions(const Options& options, Extents& extents) {
  if (options.norm == Norm::kNone || options.normalize_before) extents.Set("no_post_norm", 0);
}

void CheckBlock(const T& t, const Options& options) {
  CheckSeed(t.seed, options.training &&
                        (options.dropout_rate > 0 || options.act_dropout_rate.value_or(0) > 0));
  CheckNormParameters(options.norm, t.norm_scale || t.norm_shift);
  Require(t.gate_weight || !t.gate_bias, "gate_bias is given without gate_weight");
  Require(!t.gate_weight || t.gate_weight.shape == t.weight1.shape, "gate_weight must have shape ",
          t.weight1.shape, " like weight1, got ", t.gate_weight.shape);
  Require(!options.stacked_gate || !t.gate_weight, "stacked_gate excludes gate_weight");
  const int64_t hidden = t.weight1.shape[0];
  Require(!options.stacked_gate || hidden % 2 == 0,
          "with stacked_gate, weight1 must have an even number of rows, got ", hidden);
  const Shape second = {t.weight1.shape[1], options.stacked_gate ? hidden / 2 : hidden};
  Require(t.weight2.shape == second, "weight2 must have shape [width, hidden] = ", second, ", got ",
          t.weight2.shape);
  CheckOutputScale(t.output_scale, t.weight1.shape[1]);
  CheckOutputNorm(t.output_norm_scale, t.weight1.shape[1], t.output_scale,
                  options.norm != Norm::kNone && !options.normalize_before);
  CheckAdapter("weight1", t.weight1, t.lora_a1, t.lora_b1, t.seed, options);
  CheckAdapter("gate_weight", t.gate_weight, t.gate_lora_a, t.gate_lora_b, t.seed, options);
  CheckAdapter("weight2", t.weight2, t.lora_a2, t.lora_b2, t.seed, options);
}

}  // namespace

template <>
const Description& Describe<T>() {
  static const Description description = Build<FeedForward>({
      .name = "feed_forward",
      .slots = {Input("x", &T::x, kData, "... width"),
                Input("weight1", &T::weight1, kData, "hidden width", kWeight),
                Bias("bias1", &T::bias1, "hidden"),
                Input("gate_weight", &T::gate_weight, kData, "gates width", kWeight | kOptional),
                Bias("gate_bias", &T::gate_bias, "hidden"),
                Input("weight2", &T::weight2, kData, "width activated", kWeight),
                Bias("bias2", &T::bias2, "width"),
                NormParameter("norm_scale", &T::norm_scale, "width"),
                NormParameter("norm_shift", &T::norm_shift, "width"),
                Seed(&T::seed),
                Output("y", &T::y, kData, "... width"),
                Saved("saved_hidden", &T::saved_hidden, kAccumulator, "... hidden", kNarrows),
                Saved("saved_gate", &T::saved_gate, kAccumulator, "... gates|0", kNarrows),
                Saved("saved_sum", &T::saved_sum, kAccumulator, "... no_post_norm|width"),
                OutputScale(&T::output_scale),
                Saved("saved_unscaled", &T::saved_unscaled, kAccumulator, "... scaled|0"),
                OutputNormScale(&T::output_norm_scale, "scaled"),
                Lora("lora_a1", &T::lora_a1, "rank1 width"),
                Lora("lora_b1", &T::lora_b1, "hidden rank1"),
                Lora("gate_lora_a", &T::gate_lora_a, "gate_rank width"),
                Lora("gate_lora_b", &T::gate_lora_b, "hidden gate_rank"),
                Lora("lora_a2", &T::lora_a2, "rank2 activated"),
                Lora("lora_b2", &T::lora_b2, "width rank2")},
      .options = {ActivationChoice(&Options::activation),
                  Field("dropout_rate", &Options::dropout_rate),
                  Field("act_dropout_rate", &Options::act_dropout_rate),
                  Choice("mode", &Options::mode, {"upscale_in_train", "downscale_in_infer"}),
                  NormChoice(&Options::norm), Epsilon(&Options::epsilon),
                  Field("normalize_before", &Options::normalize_before),
                  Field("add_residual", &Options::add_residual), Training(&Options::training),
                  DropoutLayer(&Options::dropout_layer), RankCount(&Options::nranks),
                  RingId(&Options::ring_id), StackedGate(&Options::stacked_gate),
                  AllowBFloat16(&Options::allow_bfloat16), ZeroCentered(&Options::zero_centered),
                  LoraScale(&Options::lora_scale), Field("lora_dropout", &Options::lora_dropout)},
      .bind_options = BindOptions,
      .check = CheckBlock,
  });
  return description;
}

template <>
const Description& Describe<Backward<T>>() {
  static const Description description = BuildBackward<FeedForwardBackward>();
  return description;
}

}  // namespace seqfuse::detail
