#pragma once

#include "seqfuse/operator.h"
#include "seqfuse/options.h"

namespace seqfuse {

// A Transformer encoder in one call: the sum of some embeddings, then layers of MultiHeadAttention
// and FeedForward, each with its residual and norm.
//
// The batch is [tokens] with token_offsets, or [batch, tokens]. The lists from query_weight on have
// an entry per layer, with the shapes that those two operators give; an optional list may be empty.
struct SEQFUSE_API EncoderTensors {
  TensorList ids;        // Each [batch, tokens]: words, positions and segments, say.
  TensorList tables;     // Each [its vocabulary, d_model]
  Tensor token_offsets;  // [samples + 1], optional: the batch is packed
  Tensor hide_keys;      // [batch, tokens], bool, optional

  Tensor stack_norm_scale;  // [d_model], optional
  Tensor stack_norm_shift;  // [d_model], optional

  TensorList query_weight, key_weight, value_weight, output_weight;
  TensorList query_bias, key_bias, value_bias, output_bias;
  TensorList attention_norm_scale, attention_norm_shift;
  TensorList weight1, bias1, gate_weight, gate_bias, weight2, bias2;
  TensorList feed_forward_norm_scale, feed_forward_norm_shift;
  TensorList qkv_weight, qkv_bias;  // Instead of the query's, the key's and the value's.
  TensorList rotary_cos, rotary_sin;

  Tensor position_bias;  // [n_heads, longest, longest], optional: every layer's

  Tensor seed;  // [], int64; needed when dropout is active

  Tensor y;  // [batch, tokens, d_model]

  Tensor saved_stream;  // The input of each block and of the stack's norm.
  Tensor saved_queries, saved_keys, saved_values, saved_context, saved_softmax, saved_output;
  Tensor saved_hidden, saved_gate, saved_sum;
  Tensor saved_plan;  // [], int64 in host memory, optional: backward refuses another plan's state
};

struct EncoderOptions {
  int64_t num_layers = 0;              // Required.
  int64_t d_model = 0;                 // Required.
  int64_t n_heads = 0;                 // Required.
  std::optional<int64_t> n_key_heads;  // By default, n_heads.
  bool causal = false;
  std::optional<int64_t> window_left;
  std::optional<int64_t> window_right;

  Activation activation = Activation::kGelu;
  Norm norm = Norm::kLayer;
  double epsilon = 1e-5;
  bool normalize_before = false;
  // One more norm: after the embeddings of a post-norm stack, or at the end of a pre-norm one.
  bool stack_norm = true;

  double dropout = 0.0;            // On each block's output.
  double attention_dropout = 0.0;  // On the attention weights.
  double act_dropout = 0.0;        // After the activation.
  bool training = false;           // Turns all three on.

  bool stacked_gate = false;            // As in FeedForward.
  std::optional<int64_t> global_every;  // Layers 0, this, twice this and so on have no window.
  // In a pre-norm stack, the first block's norm is the embeddings', so its residual passes it too.
  bool embedding_norm = false;

  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.
};

using Encoder = Operator<EncoderTensors, EncoderOptions>;
using EncoderBackward = Operator<Backward<EncoderTensors>, EncoderOptions>;

}  // namespace seqfuse
