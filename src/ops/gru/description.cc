#include "ops/gru/geometry.h"
#include "ops/recurrent/describe.h"

namespace seqfuse::detail {
namespace {

void CheckGru(const GruTensors& t, const GruOptions& options) {
  Require(options.norm != RecurrentNorm::kSummedGates,
          "norm must be none or each_product, since r lies between the two products");
  CheckRecurrent<Gru>(t, options);
}

}  // namespace

template <>
const Description& Describe<GruTensors>() {
  static const Description description = BuildRecurrent<Gru>(
      "gru", RecurrentOptions<GruOptions>({}, {Field("reset_before", &GruOptions::reset_before)}),
      CheckGru);
  return description;
}

template <>
const Description& Describe<Backward<GruTensors>>() {
  static const Description description = BuildBackward<GruBackward>();
  return description;
}

}  // namespace seqfuse::detail
