#include "ops/registry.h"

#include <array>

#include "seqfuse/seqfuse.h"

namespace seqfuse::detail {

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
  };
  return kOperators;
}

}  // namespace seqfuse::detail
