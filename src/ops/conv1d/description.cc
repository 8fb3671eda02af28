#include "ops/conv1d/geometry.h"
#include "ops/describe.h"

namespace seqfuse::detail {
namespace {

using T = Conv1dTensors;
using Options = Conv1dOptions;

// The last two axes of x and of y are `inner` and `last`, which are the steps and the channels in
// either order.
void BindTensors(const T& t, const Options& options, Extents& extents) {
  const Convolution c(t.x, t.weight, options);
  extents.Set("output_steps", c.outputs);
  extents.Set(options.channels_first ? "y_last" : "y_inner", c.outputs);
  extents.Set(options.channels_first ? "y_inner" : "y_last", c.out);
  if (options.activation == Activation::kNone) extents.Set("unused", 0);
}

void CheckConvolution(const T& t, const Options& options) {
  Require(!options.causal || (options.padding == 0 && !options.padding_end),
          "causal excludes padding and padding_end");
  const Convolution c(t.x, t.weight, options);
  Require(c.in % c.groups == 0 && c.out % c.groups == 0, "groups must divide the ", c.in,
          " inputs and the ", c.out, " outputs, got ", c.groups);
  const int64_t depth = CheckedProduct({c.in / c.groups, c.kernel_size});
  Require(t.weight.shape[1] == depth,
          "weight must have shape [out, in / groups * kernel_size] = ", Shape{c.out, depth},
          ", got ", t.weight.shape);
  Require(c.outputs > 0 || c.steps == 0, "x has ", c.steps,
          " steps, which with the padding are fewer than the kernel's span of ", c.reach + 1);
  Require(t.history || !t.next_history, "next_history needs history");
  if (!t.history) return;
  Require(options.causal && options.stride == 1, "history needs causal, and a stride of 1");
  const Tensor history = ChannelsLast(t, options).history;
  Require(history.shape[1] >= c.reach && history.shape[2] == c.in, "history must have at least ",
          c.reach, " steps of ", c.in, " channels, got ", t.history.shape);
}

}  // namespace

template <>
const Description& Describe<T>() {
  constexpr double kMost = 1 << 24;  // So that a window's size cannot overflow.
  constexpr std::string_view kHistory = "batch history_inner history_last";
  static const Description description = Build<Conv1d>({
      .name = "conv1d",
      .slots = {Input("x", &T::x, kData, "batch x_inner x_last", kCpuOnly),
                Input("weight", &T::weight, kData, "out depth", kWeight),
                Bias("bias", &T::bias, "out"),
                Input("history", &T::history, kData, kHistory, kOptional),
                Output("y", &T::y, kData, "batch y_inner y_last"),
                Output("next_history", &T::next_history, kData, kHistory, kOptional)
                    .Like("history")
                    .InPlace("history"),
                Saved("saved_pre_activation", &T::saved_pre_activation, kAccumulator,
                      "batch output_steps unused|out")},
      .options = {Field("kernel_size", &Options::kernel_size, 1, kMost),
                  Field("stride", &Options::stride, 1, kMost),
                  Field("dilation", &Options::dilation, 1, kMost),
                  Field("padding", &Options::padding, 0, kMaxCount),
                  Field("padding_end", &Options::padding_end, 0, kMaxCount),
                  Field("causal", &Options::causal),
                  Field("groups", &Options::groups, 1, kMaxCount),
                  ActivationChoice(&Options::activation),
                  Field("channels_first", &Options::channels_first),
                  AllowBFloat16(&Options::allow_bfloat16)},
      .bind_tensors = BindTensors,
      .check = CheckConvolution,
  });
  return description;
}

template <>
const Description& Describe<Backward<T>>() {
  static const Description description = BuildBackward<Conv1dBackward>();
  return description;
}

}  // namespace seqfuse::detail
