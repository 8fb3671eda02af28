#include "ops/recurrent/describe.h"
#include "ops/rnn/geometry.h"

namespace seqfuse::detail {

template <>
const Description& Describe<RnnTensors>() {
  static const Description description = BuildRecurrent<Rnn>(
      "rnn", RecurrentOptions<RnnOptions>(
                 {}, {Choice("nonlinearity", &RnnOptions::nonlinearity, {"tanh", "relu"})}));
  return description;
}

template <>
const Description& Describe<Backward<RnnTensors>>() {
  static const Description description = BuildBackward<RnnBackward>();
  return description;
}

}  // namespace seqfuse::detail
