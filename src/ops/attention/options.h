// The options of the attention core, which MultiHeadAttention has under the same names.
#pragma once

#include "ops/describe.h"

namespace seqfuse::detail {

template <class Options>
std::vector<Option> WithCoreOptions(std::vector<Option> options) {
  options.insert(
      options.end(),
      {Field("scale", &Options::scale, -kMaxFloat, kMaxFloat), Field("causal", &Options::causal),
       Choice("alignment", &Options::alignment, {"start", "end"}),
       Field("window_left", &Options::window_left, 0, kMaxCount),
       Field("window_right", &Options::window_right, 0, kMaxCount),
       Field("quiet_softmax", &Options::quiet_softmax), Field("dropout", &Options::dropout),
       Training(&Options::training), DropoutLayer(&Options::dropout_layer),
       RankCount(&Options::nranks), RingId(&Options::ring_id)});
  return options;
}

}  // namespace seqfuse::detail
