#include "seqfuse/dropout.h"

#include "ops/checks.h"
#include "ops/describe.h"

namespace seqfuse::detail {

template <>
const Description& Describe<DropoutTensors>() {
  using T = DropoutTensors;
  using Options = DropoutOptions;
  static const Description description = Build<ApplyDropout>({
      .name = "dropout",
      .slots = {Input("x", &T::x, kData, "... width", kForwardOnly | kCpuOnly), Seed(&T::seed),
                Output("y", &T::y, kData, "... width")},
      .options = {Field("dropout", &Options::dropout), Training(&Options::training),
                  DropoutLayer(&Options::dropout_layer)},
      .check = [](const T& t, const Options& o) { CheckSeed(t.seed, o.training && o.dropout > 0); },
  });
  return description;
}

template <>
const Description& Describe<Backward<DropoutTensors>>() {
  static const Description description = BuildBackward<ApplyDropoutBackward>();
  return description;
}

}  // namespace seqfuse::detail
