// What the descriptions of the attention core and of the blocks around it have in common.
#pragma once

#include "ops/describe.h"

namespace seqfuse::detail {

inline constexpr unsigned kRotary = kOptional | kBroadcast | kConstant | kCpuOnly;

Slot PositionBias(auto member) {
  return Input("position_bias", member, kDataOrFloat32, "heads longest longest",
               kOptional | kLearned | kCpuOnly);
}

Slot RelativeTable(const char* name, auto member, std::string_view pattern) {
  return Input(name, member, kDataOrFloat32, pattern, kOptional | kLearned | kCpuOnly);
}
Slot RelativeBuckets(auto member) {
  return Input("relative_buckets", member, kIndex, "_", kOptional | kCpuOnly);
}

template <class Options>
std::vector<Option> WithCoreOptions(std::vector<Option> options,
                                    const std::vector<Option>& later = {}) {
  options.insert(
      options.end(),
      {Field("scale", &Options::scale, -kMaxFloat, kMaxFloat), Field("causal", &Options::causal),
       Choice("alignment", &Options::alignment, {"start", "end"}),
       Field("window_left", &Options::window_left, 0, kMaxCount),
       Field("window_right", &Options::window_right, 0, kMaxCount),
       Field("quiet_softmax", &Options::quiet_softmax), Field("dropout", &Options::dropout),
       Training(&Options::training), DropoutLayer(&Options::dropout_layer),
       RankCount(&Options::nranks), RingId(&Options::ring_id),
       AllowBFloat16(&Options::allow_bfloat16)});
  options.insert(options.end(), later.begin(), later.end());
  return options;
}

}  // namespace seqfuse::detail
