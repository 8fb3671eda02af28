#include "ops/rotate/operator.h"

#include "ops/describe.h"

namespace seqfuse::detail {

template <>
const Description& Describe<RotateTensors>() {
  using T = RotateTensors;
  static const Description description = Build<Rotate>({
      .name = "rotate",
      .slots = {Input("x", &T::x, kData, "batch tokens heads width"),
                Input("cos", &T::cos, kDataOrFloat32, "batch tokens width", kBroadcast),
                Input("sin", &T::sin, kDataOrFloat32, "batch tokens width", kBroadcast),
                Output("y", &T::y, kData, "batch tokens heads width")},
      .options = {Field("transposed", &RotateOptions::transposed)},
  });
  return description;
}

}  // namespace seqfuse::detail
