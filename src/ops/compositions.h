// The operators that are made of other operators. Each is written once, for every back end.
#pragma once

#include <utility>

#include "plan/description.h"
#include "seqfuse/encoder.h"
#include "seqfuse/multi_head_attention.h"

namespace seqfuse::detail {

// Returns a gradient for its first writer, and leaves it to be added to by the later ones.
inline Tensor TakeTurn(Tensor& gradient) { return std::exchange(gradient, AddTo(gradient)); }

// Of this rank.
struct HeadSizes {
  explicit HeadSizes(const MultiHeadAttentionOptions& options)
      : heads(options.n_heads / options.nranks),
        key_heads(options.n_key_heads.value_or(options.n_heads) / options.nranks),
        head_dim(options.head_dim.value_or(options.d_model / options.n_heads)),
        value_dim(options.value_dim.value_or(head_dim)) {}

  // The widths of the three projections, and of the heads' outputs side by side.
  int64_t query_width() const { return CheckedProduct({heads, head_dim}); }
  int64_t key_width() const { return CheckedProduct({key_heads, head_dim}); }
  int64_t value_width() const { return CheckedProduct({key_heads, value_dim}); }
  int64_t context_width() const { return CheckedProduct({heads, value_dim}); }

  int64_t heads, key_heads, head_dim, value_dim;
};

// Binds the extents that the shapes of an attention block's tensors are written in.
void BindHeadSizes(const MultiHeadAttentionOptions& options, Extents& extents);

void Compose(Context& context, const MultiHeadAttentionTensors& t,
             const MultiHeadAttentionOptions& options);
void Compose(Context& context, const Backward<MultiHeadAttentionTensors>& t,
             const MultiHeadAttentionOptions& options);

int64_t StageCount(const EncoderOptions& options);
MultiHeadAttentionOptions AttentionOptionsOf(const EncoderOptions& options, int64_t layer);
void Compose(Context& context, const EncoderTensors& t, const EncoderOptions& options);
void Compose(Context& context, const Backward<EncoderTensors>& t, const EncoderOptions& options);

}  // namespace seqfuse::detail
