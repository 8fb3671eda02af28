// A model of a known family, from token ids to its last hidden states or its logits.
#pragma once

#include "models/front_end.h"

namespace seqfuse::models {

// A front end with its stack. It never changes, so any threads may call it at once, and copies
// share its weights.
class Transformer : public FrontEnd {
 public:
  enum class Output : uint8_t { kStates, kLogits };

  Transformer(const Family& family, Weights& weights, Output output = Output::kStates);

  // Returns y, which it allocates if it is left out. Steps of one shape share a plan.
  Tensor operator()(const Handle& handle, const TransformerStep& step) const;

  const Stack& stack() const { return stack_; }  // To make a StackCache for.
  bool is_causal() const { return is_causal_; }
  int64_t hidden_size() const { return hidden_size_; }
  int64_t output_size() const { return output_size_; }

 private:
  std::vector<StackBlock> ReadBlocks(const Family& family, Weights& weights, Output output);

  bool is_causal_;
  int64_t hidden_size_, output_size_;
  std::shared_ptr<const void> memory_;
  std::vector<Array> derived_;  // From the weights.
  Stack stack_;
};

}  // namespace seqfuse::models
