#include "seqfuse/linear.h"

#include "ops/checks.h"
#include "ops/describe.h"

namespace seqfuse::detail {

template <>
const Description& Describe<LinearTensors>() {
  using T = LinearTensors;
  using Options = LinearOptions;
  static const Description description = Build<Linear>({
      .name = "linear",
      .slots = {Input("x", &T::x, kData, "... in"),
                Input("weight", &T::weight, kData, "out in", kWeight),
                Bias("bias", &T::bias, "out"),
                Input("residual", &T::residual, kData, "... out", kOptional | kForwardOnly),
                Seed(&T::seed), Output("y", &T::y, kData, "... out"),
                Saved("saved_pre_activation", &T::saved_pre_activation, kAccumulator,
                      "... scaled|unused|out"),
                OutputScale(&T::output_scale), Lora("lora_a", &T::lora_a, "rank in"),
                Lora("lora_b", &T::lora_b, "out rank")},
      .options = {ActivationChoice(&Options::activation), Field("dropout", &Options::dropout),
                  Training(&Options::training), DropoutLayer(&Options::dropout_layer),
                  RankCount(&Options::nranks), RingId(&Options::ring_id),
                  AllowBFloat16(&Options::allow_bfloat16), LoraScale(&Options::lora_scale),
                  Field("lora_dropout", &Options::lora_dropout),
                  Field("lora_index", &Options::lora_index, 0, Dropout::kMaxHeads - 1)},
      .bind_options =
          [](const Options& options, Extents& extents) {
            if (options.activation == Activation::kNone) extents.Set("unused", 0);
          },
      .check =
          [](const T& t, const Options& options) {
            CheckSeed(t.seed, options.training && options.dropout > 0);
            CheckOutputScale(t.output_scale, t.weight.shape[0]);
            CheckAdapter("weight", t.weight, t.lora_a, t.lora_b, t.seed, options);
          },
  });
  return description;
}

template <>
const Description& Describe<Backward<LinearTensors>>() {
  static const Description description = BuildBackward<LinearBackward>();
  return description;
}

}  // namespace seqfuse::detail
