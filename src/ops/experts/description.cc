#include "seqfuse/experts.h"

#include "ops/checks.h"
#include "ops/describe.h"

namespace seqfuse::detail {
namespace {

using T = ExpertsTensors;
using Options = ExpertsOptions;

void BindOptions(const Options& options, Extents& extents) {
  if (!options.gated) extents.Set("ungated", 0);
}

void CheckExperts(const T& t, const Options& options) {
  const int64_t width = t.x.shape[-1], hidden = t.weight2.shape[1], experts = options.num_experts;
  const Shape first = {CheckedProduct({experts, options.gated ? 2 : 1, hidden}), width};
  const Shape second = {CheckedProduct({experts, width}), hidden};
  Require(t.weight2.shape == second,
          "weight2 must have shape [num_experts * width, hidden] = ", second, ", got ",
          t.weight2.shape);
  Require(t.weight1.shape == first, "weight1 must have shape [num_experts * ",
          options.gated ? "2 * " : "", "hidden, width] = ", first, ", got ", t.weight1.shape);
}

}  // namespace

template <>
const Description& Describe<T>() {
  static const Description description = Build<Experts>({
      .name = "experts",
      .slots = {Input("x", &T::x, kData, "... width", kCpuOnly),
                Input("chosen", &T::chosen, kIndex, "... top_k"),
                Input("scores", &T::scores, kDataOrFloat32, "... top_k"),
                Input("weight1", &T::weight1, kData, "rows1 width", kWeight),
                Bias("bias1", &T::bias1, "rows1"),
                Input("weight2", &T::weight2, kData, "rows2 hidden", kWeight),
                Bias("bias2", &T::bias2, "rows2"), Output("y", &T::y, kData, "... width"),
                Saved("saved_hidden", &T::saved_hidden, kAccumulator, "... top_k hidden", kNarrows),
                Saved("saved_gate", &T::saved_gate, kAccumulator, "... top_k ungated|hidden",
                      kNarrows),
                Saved("saved_outputs", &T::saved_outputs, kAccumulator, "... top_k width")},
      .options = {Field("num_experts", &Options::num_experts, 1, 1 << 24),
                  ActivationChoice(&Options::activation), Field("gated", &Options::gated),
                  AllowBFloat16(&Options::allow_bfloat16)},
      .bind_options = BindOptions,
      .check = CheckExperts,
      .check_data =
          [](const T& t, const Options& options) {
            CheckEntries("chosen", t.chosen, {0, options.num_experts + 1});
          },
  });
  return description;
}

template <>
const Description& Describe<Backward<T>>() {
  static const Description description = BuildBackward<ExpertsBackward>();
  return description;
}

}  // namespace seqfuse::detail
