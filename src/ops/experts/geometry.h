// Which tokens each expert has, and its parameters. Every back end starts from here.
#pragma once

#include <cstring>
#include <numeric>

#include "base/weight_format.h"
#include "plan/implementation.h"
#include "seqfuse/experts.h"
#include "seqfuse/feed_forward.h"

namespace seqfuse {

// One expert's parameters, or their gradients, as those of a feed-forward block.
inline FeedForwardTensors ExpertOf(const ExpertsTensors& t, const ExpertsOptions& options,
                                   int64_t expert) {
  const auto part = [&](const Tensor& all, int64_t parts, int64_t index) {
    if (!all || index < 0) return Tensor();
    const int64_t size = all.shape[0] / options.num_experts / parts;
    return SliceOutputs(all, (expert * parts + index) * size, size);
  };
  const int64_t parts = options.gated ? 2 : 1;
  return {.weight1 = part(t.weight1, parts, parts - 1),
          .bias1 = part(t.bias1, parts, parts - 1),
          .gate_weight = part(t.weight1, parts, parts - 2),
          .gate_bias = part(t.bias1, parts, parts - 2),
          .weight2 = part(t.weight2, 1, 0),
          .bias2 = part(t.bias2, 1, 0)};
}

// A *choice* is token * top_k + j. Their *places* are in the order of the experts, and within one
// in their own.
class Routes {
 public:
  Routes(Context& context, const Tensor& chosen, int64_t experts)
      : top_k_(chosen.shape[1]),
        starts_(context.Shared<int64_t>(experts + 1)),
        choices_(context.Shared<int64_t>(chosen.size())) {
    if (context.planning()) return;
    const auto expert_of = [&](int64_t choice) {
      int64_t expert = 0;  // An input may lie at any address.
      std::memcpy(&expert, chosen.pointer(choice / top_k_, choice % top_k_), sizeof(expert));
      return expert;
    };
    std::fill_n(starts_, experts + 1, 0);
    for (int64_t choice = 0; choice < chosen.size(); ++choice) ++starts_[expert_of(choice)];
    std::partial_sum(starts_, starts_ + experts + 1, starts_);
    for (int64_t choice = chosen.size() - 1; choice >= 0; --choice)
      choices_[--starts_[expert_of(choice)]] = choice;
  }

  Range PlacesOf(int64_t expert) const { return {starts_[expert], starts_[expert + 1]}; }
  int64_t TokenAt(int64_t place) const { return choices_[place] / top_k_; }
  // Its entry or its row, in a tensor whose first axes are [tokens, top_k].
  template <class T = void>
  T* In(const Tensor& tensor, int64_t place) const {
    return tensor.pointer<T>(TokenAt(place), choices_[place] % top_k_);
  }

 private:
  int64_t top_k_;
  int64_t *starts_, *choices_;
};

}  // namespace seqfuse
