#include "seqfuse/layer_norm.h"

#include "ops/describe.h"

namespace seqfuse::detail {
namespace {

using T = LayerNormTensors;
using Options = LayerNormOptions;

void CheckStatistics(const T& t, const Options& options) {
  if (t.given_mean || t.given_variance) {
    Require(t.given_variance && (t.given_mean || options.rms),
            "given_mean and given_variance go together");
    Require(!t.mean && !t.variance, "mean and variance are not computed when they are given");
  }
}

}  // namespace

template <>
const Description& Describe<T>() {
  static const Description description = Build<LayerNorm>({
      .name = "layer_norm",
      .slots =
          {Input("x", &T::x, kData, "... width"),
           Input("residual", &T::residual, kData, "... width", kOptional),
           NormParameter("scale", &T::scale, "width"), NormParameter("shift", &T::shift, "width"),
           Input("given_mean", &T::given_mean, kAccumulator, "...", kOptional | kConstant),
           Input("given_variance", &T::given_variance, kAccumulator, "...", kOptional | kConstant),
           Output("y", &T::y, kData, "... width").Like("x").InPlace("x residual"),
           Output("sum", &T::sum, kData, "... width", kOptional).Like("x").InPlace("x residual"),
           Output("mean", &T::mean, kAccumulator, "...", kOptional | kConstant | kKept).Like("x"),
           Output("variance", &T::variance, kAccumulator, "...", kOptional | kConstant | kKept)
               .Like("x")},
      .options = {Epsilon(&Options::epsilon), Field("rms", &Options::rms),
                  ZeroCentered(&Options::zero_centered)},
      .check = CheckStatistics,
  });
  return description;
}

template <>
const Description& Describe<Backward<T>>() {
  static const Description description = BuildBackward<LayerNormBackward>();
  return description;
}

}  // namespace seqfuse::detail
