#pragma once

#include "seqfuse/operator.h"
#include "seqfuse/options.h"

namespace seqfuse {

// Attention between projections, and optionally the rest of a Transformer's attention block:
//
//   u = normalize_before ? norm(query) : query
//   a = attention(project(u), project(key), project(value))
//   r = query + output_scale * dropout(project(a))
//   y = normalize_before ? r : norm(r)
//
// Weights are [out, in]; pass Transposed() of an [in, out] weight. The batch axis may be left out.
// Below, `attended` is the capacity of the cache if there is one, and else the number of keys.
struct SEQFUSE_API MultiHeadAttentionTensors {
  Tensor query;  // [batch, queries, d_model]
  Tensor key;    // [batch, keys, key_width]; if left out, u
  Tensor value;  // [batch, keys, value_width]; if left out, the key

  Tensor query_weight;   // [n_heads * head_dim, d_model]
  Tensor key_weight;     // [n_key_heads * head_dim, key_width]
  Tensor value_weight;   // [n_key_heads * value_dim, value_width]
  Tensor qkv_weight;     // Instead of those three: them, stacked. It too may be packed.
  Tensor output_weight;  // [d_model, n_heads * value_dim]
  Tensor query_bias;     // Each bias is optional.
  Tensor key_bias;
  Tensor value_bias;
  Tensor qkv_bias;  // Instead of those three: them, stacked.
  Tensor output_bias;
  Tensor norm_scale;         // [d_model], optional
  Tensor norm_shift;         // [d_model], optional
  Tensor output_scale;       // [d_model], optional: a layer scale
  Tensor output_norm_scale;  // [d_model], optional: an RMS norm in the place of output_scale

  // Each weight may have a low-rank adapter, as in Linear, with a rank of its own.
  Tensor query_lora_a, query_lora_b;
  Tensor key_lora_a, key_lora_b;
  Tensor value_lora_a, value_lora_b;
  Tensor qkv_lora_a, qkv_lora_b;
  Tensor output_lora_a, output_lora_b;

  // Optional, and for self attention. Each head of the projected queries and keys gets an RMS norm
  // if it has a scale, and then (a, b), its two halves, become (a, b) * cos + (-b, a) * sin.
  Tensor query_norm_scale;  // [head_dim]
  Tensor key_norm_scale;    // [head_dim]
  Tensor rotary_cos;        // [batch or 1, queries, rotary_dim]; has no gradient
  Tensor rotary_sin;        // Likewise.
  // Takes the place of score_bias, for a bias that all samples share. Its positions count from each
  // sample's start, so `longest` is `queries`, or in a packed batch at least the longest sample.
  Tensor position_bias;  // [n_heads, longest, longest]
  // As in Attention, with the heads side by side. They exclude a cache.
  Tensor relative_keys;     // [buckets, n_heads * head_dim]
  Tensor relative_queries;  // [buckets, n_heads * head_dim]
  Tensor relative_buckets;  // [2 * reach + 1]

  // Optional, and as in Attention. Self attention takes the keys' lengths from the queries'.
  Tensor hide_keys;       // [batch, attended], bool
  Tensor key_score_bias;  // [batch, attended]
  Tensor hide_pairs;      // [batch, n_heads, queries, attended], bool
  Tensor keep_pairs;      // [batch, n_heads, queries, attended], bool
  Tensor score_bias;      // [batch, n_heads, queries, attended]
  Tensor query_lengths;   // [samples]; y is zero past them
  Tensor key_lengths;     // [samples]
  Tensor query_offsets;   // [samples + 1]
  Tensor key_offsets;     // [samples + 1]

  // Optional. The new keys and values go after each sample's cached ones, and masks and windows
  // are aligned to the end. Cross attention passes its keys once, and zero keys from then on.
  Tensor key_cache;      // [samples, n_key_heads, attended, head_dim]
  Tensor value_cache;    // [samples, n_key_heads, attended, value_dim]
  Tensor cache_lengths;  // [samples]

  Tensor seed;  // [], int64; needed when dropout is active

  Tensor y;             // [batch, queries, d_model]
  Tensor weights;       // [batch, n_heads, queries, attended], optional
  Tensor mean_weights;  // [batch, queries, attended], optional

  // The cache after the call. Pass the tensors above again to append in place, with no copy.
  // Backward reads all three: later calls may append to the first two, but not change the lengths.
  Tensor next_key_cache;
  Tensor next_value_cache;
  Tensor next_cache_lengths;  // int64

  Tensor saved_queries;
  Tensor saved_keys;
  Tensor saved_values;
  Tensor saved_context;
  Tensor saved_softmax;
  Tensor saved_output;
  Tensor saved_unscaled;
  Tensor saved_plan;  // [], int64 in host memory, optional: backward refuses another plan's state
};

struct MultiHeadAttentionOptions {
  int64_t d_model = 0;                 // Required.
  int64_t n_heads = 0;                 // Required.
  std::optional<int64_t> n_key_heads;  // By default, n_heads.
  std::optional<int64_t> head_dim;     // By default, d_model / n_heads.
  std::optional<int64_t> value_dim;    // By default, head_dim.

  std::optional<double> scale;
  bool causal = false;
  Alignment alignment = Alignment::kStart;
  std::optional<int64_t> window_left;
  std::optional<int64_t> window_right;
  bool quiet_softmax = false;
  double dropout = 0.1;  // On the attention weights.

  double output_dropout = 0.0;
  bool add_residual = false;
  Norm norm = Norm::kNone;
  double epsilon = 1e-5;
  bool normalize_before = false;

  bool training = false;      // Turns dropout on.
  int64_t dropout_layer = 0;  // Calls that share a seed get independent masks if this differs.

  // Each rank holds its block of the heads, in every tensor that has them. The counts above are
  // those of all ranks together.
  int64_t nranks = 1;
  int64_t ring_id = -1;

  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.

  bool zero_centered = false;         // Each norm multiplies by 1 + its scale.
  std::optional<int64_t> rotary_dim;  // Only so much of a head is rotated. By default, head_dim.

  double lora_scale = 1;  // Of every adapter.
  double lora_dropout = 0;
};

using MultiHeadAttention = Operator<MultiHeadAttentionTensors, MultiHeadAttentionOptions>;
using MultiHeadAttentionBackward =
    Operator<Backward<MultiHeadAttentionTensors>, MultiHeadAttentionOptions>;

}  // namespace seqfuse

#include "seqfuse/compat/mha_input.h"
