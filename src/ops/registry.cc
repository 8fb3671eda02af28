#include "ops/registry.h"

#include <algorithm>
#include <array>

#include "seqfuse/seqfuse.h"

namespace seqfuse::detail {
namespace {

const Description* FindBy(auto member, auto value) {
  const auto operators = PublicOperators();
  const auto found = std::ranges::find(operators, value, member);
  return found == operators.end() ? nullptr : *found;
}

}  // namespace

std::span<const Description* const> PublicOperators() {
  static const std::array kOperators = {
      &Embedding::description(),
      &EmbeddingBackward::description(),
      &SparseEmbeddingBackward::description(),
      &EmbeddingRenorm::description(),
      &LayerNorm::description(),
      &LayerNormBackward::description(),
      &Linear::description(),
      &LinearBackward::description(),
      &LinearCrossEntropy::description(),
      &LinearCrossEntropyBackward::description(),
      &ApplyDropout::description(),
      &ApplyDropoutBackward::description(),
      &FeedForward::description(),
      &FeedForwardBackward::description(),
      &Attention::description(),
      &AttentionBackward::description(),
      &MultiHeadAttention::description(),
      &MultiHeadAttentionBackward::description(),
      &Encoder::description(),
      &EncoderBackward::description(),
      &Lstm::description(),
      &LstmBackward::description(),
      &Gru::description(),
      &GruBackward::description(),
      &Rnn::description(),
      &RnnBackward::description(),
      &SelectiveScan::description(),
      &SelectiveScanBackward::description(),
      &GatedDeltaRule::description(),
      &GatedDeltaRuleBackward::description(),
      &Conv1d::description(),
      &Conv1dBackward::description(),
      &Experts::description(),
      &ExpertsBackward::description(),
  };
  return kOperators;
}

const Description* FindOperator(std::string_view name) { return FindBy(&Description::name, name); }

const Description* BackwardOf(const Description& forward) {
  return FindBy(&Description::forward, &forward);
}

}  // namespace seqfuse::detail
