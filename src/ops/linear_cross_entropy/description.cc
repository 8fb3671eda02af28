#include "seqfuse/linear_cross_entropy.h"

#include "ops/checks.h"
#include "ops/describe.h"

namespace seqfuse::detail {

template <>
const Description& Describe<LinearCrossEntropyTensors>() {
  using T = LinearCrossEntropyTensors;
  using Options = LinearCrossEntropyOptions;
  static const Description description = Build<LinearCrossEntropy>({
      .name = "linear_cross_entropy",
      .slots = {Input("x", &T::x, kData, "... in", kCpuOnly),
                Input("weight", &T::weight, kDataOrFloat32, "classes in", kWeight),
                Bias("bias", &T::bias, "classes"), Input("labels", &T::labels, kIndex, "..."),
                Input("count", &T::count, kInt64, "", kOptional),
                Output("y", &T::y, kAccumulator, ""),
                Output("losses", &T::losses, kAccumulator, "...", kOptional),
                Output("logits", &T::logits, kData, "... classes", kOptional | kKept),
                Saved("saved_softmax", &T::saved_softmax, kAccumulator, "... 2")},
      .options = {Choice("reduction", &Options::reduction, {"mean", "sum"}),
                  Field("ignore_index", &Options::ignore_index, -kMaxCount, kMaxCount),
                  Field("label_smoothing", &Options::label_smoothing),
                  AllowBFloat16(&Options::allow_bfloat16)},
      .check =
          [](const T& t, const Options& options) {
            Require(!t.count || options.reduction == Reduction::kMean,
                    "count is given, but reduction is not mean");
          },
      .check_data =
          [](const T& t, const Options& options) {
            CheckEntries("labels", t.labels, {0, t.weight.shape[0]}, options.ignore_index);
            CheckEntries("count", t.count, {0, std::numeric_limits<int64_t>::max()});
          },
  });
  return description;
}

template <>
const Description& Describe<Backward<LinearCrossEntropyTensors>>() {
  static const Description description = BuildBackward<LinearCrossEntropyBackward>();
  return description;
}

}  // namespace seqfuse::detail
