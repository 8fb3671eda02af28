// MultiHeadAttention's inputs, spelled as in Burn.
#pragma once

#include <iosfwd>

#include "seqfuse/multi_head_attention.h"

namespace seqfuse {

// The inputs of one call, apart from the parameters:
//
//   MultiHeadAttention::Call(MhaInput::self_attn(x).mask_pad(padding).with(parameters), options)
class SEQFUSE_API MhaInput {
 public:
  MhaInput(const Tensor& query, const Tensor& key, const Tensor& value)
      : query_(query), key_(key), value_(value) {}
  static MhaInput self_attn(const Tensor& x) { return {x, Tensor(), Tensor()}; }

  // [batch, keys]; true hides the key.
  MhaInput mask_pad(const Tensor& hide_keys) const;
  // [batch, queries, keys], shared by the heads, or [batch, heads, queries, keys]; true hides.
  MhaInput mask_attn(const Tensor& hide_pairs) const;

  // `others` with these inputs filled in.
  MultiHeadAttentionTensors with(MultiHeadAttentionTensors others) const;

  friend SEQFUSE_API std::ostream& operator<<(std::ostream& out, const MhaInput& input);

 private:
  Tensor query_, key_, value_, hide_keys_, hide_pairs_;
};

}  // namespace seqfuse
