#include "seqfuse/compat/mha_input.h"

#include <ostream>

namespace seqfuse {

MhaInput MhaInput::mask_pad(const Tensor& hide_keys) const {
  MhaInput input = *this;
  input.hide_keys_ = hide_keys;
  return input;
}

MhaInput MhaInput::mask_attn(const Tensor& hide_pairs) const {
  MhaInput input = *this;
  input.hide_pairs_ = hide_pairs.ndim() == 3 ? hide_pairs.Unsqueezed(1) : hide_pairs;
  return input;
}

MultiHeadAttentionTensors MhaInput::with(MultiHeadAttentionTensors others) const {
  others.query = query_;
  others.key = key_;
  others.value = value_;
  if (hide_keys_) others.hide_keys = hide_keys_;
  if (hide_pairs_) others.hide_pairs = hide_pairs_;
  return others;
}

std::ostream& operator<<(std::ostream& out, const MhaInput& input) {
  const Tensor& key = input.key_ ? input.key_ : input.query_;
  return out << "MhaInput(query=" << input.query_ << ", key=" << key
             << ", value=" << (input.value_ ? input.value_ : key)
             << ", mask_pad=" << input.hide_keys_ << ", mask_attn=" << input.hide_pairs_ << ')';
}

}  // namespace seqfuse
