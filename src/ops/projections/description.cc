#include "ops/describe.h"
#include "ops/projections/operator.h"

namespace seqfuse::detail {

template <>
const Description& Describe<ProjectionsTensors>() {
  using T = ProjectionsTensors;
  static const Description description = Build<Projections>({
      .name = "projections",
      .slots = {Input("x", &T::x, kData, "... in"),
                Input("query_weight", &T::query_weight, kData, "queries in", kWeight),
                Input("key_weight", &T::key_weight, kData, "keys in", kWeight),
                Input("value_weight", &T::value_weight, kData, "values in", kWeight),
                Bias("query_bias", &T::query_bias, "queries"),
                Bias("key_bias", &T::key_bias, "keys"),
                Bias("value_bias", &T::value_bias, "values"),
                Output("queries", &T::queries, kData, "... queries"),
                Output("keys", &T::keys, kData, "... keys"),
                Output("values", &T::values, kData, "... values")},
  });
  return description;
}

}  // namespace seqfuse::detail
