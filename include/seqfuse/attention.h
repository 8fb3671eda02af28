#pragma once

#include "seqfuse/operator.h"
#include "seqfuse/options.h"

namespace seqfuse {

// y = dropout(softmax(scale * query · key' + key_bias + bias)) · value, over the keys that each
// query sees. A query that sees no key yields zeros.
struct SEQFUSE_API AttentionTensors {
  Tensor query;  // [batch, heads, queries, head_dim]
  Tensor key;    // [batch, key_heads, keys, head_dim]; key_heads divides heads
  Tensor value;  // [batch, key_heads, keys, value_dim]

  // All optional, and any of their axes may have extent 1. A bias of -inf hides its key.
  Tensor hide_keys;   // [batch, keys], bool
  Tensor key_bias;    // [batch, keys]; has no gradient
  Tensor hide_pairs;  // [batch, heads, queries, keys], bool
  Tensor keep_pairs;  // [batch, heads, queries, keys], bool: false hides
  Tensor bias;        // [batch, heads, queries, keys]

  // Optional. With b = relative_buckets[reach + clamp(j - i, -reach, reach)], the product of
  // query i and key j gains query[i] · relative_keys[b] + relative_queries[b] · key[j].
  Tensor relative_keys;     // [heads, buckets, head_dim]
  Tensor relative_queries;  // [heads, buckets, head_dim]
  Tensor relative_buckets;  // [2 * reach + 1], int32 or int64

  // Each side may be padded, with lengths, or packed into a batch of 1, with offsets.
  Tensor query_lengths;  // [samples]
  Tensor key_lengths;    // [samples]
  Tensor query_offsets;  // [samples + 1], rising from 0 to queries
  Tensor key_offsets;    // [samples + 1], rising from 0 to keys

  Tensor seed;  // [], int64; needed when dropout is active

  Tensor y;             // [batch, heads, queries, value_dim]
  Tensor weights;       // [batch, heads, queries, keys], optional: what multiplied the values
  Tensor mean_weights;  // [batch, queries, keys], optional: their mean over the heads

  Tensor saved_softmax;
  Tensor saved_plan;  // [], int64 in host memory, optional: backward refuses another plan's state
};

struct AttentionOptions {
  std::optional<double> scale;  // By default, 1 / sqrt(head_dim).
  bool causal = false;
  Alignment alignment = Alignment::kStart;
  std::optional<int64_t> window_left;   // A query sees this many keys before its diagonal,
  std::optional<int64_t> window_right;  // and this many after it.
  bool quiet_softmax = false;           // Adds 1 to the softmax's denominator.
  double dropout = 0.0;
  bool training = false;      // Turns dropout on.
  int64_t dropout_layer = 0;  // Calls that share a seed get independent masks if this differs.

  // Each rank holds its block of the heads. That only decides which dropout masks they get.
  int64_t nranks = 1;
  int64_t ring_id = -1;

  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.
};

using Attention = Operator<AttentionTensors, AttentionOptions>;
using AttentionBackward = Operator<Backward<AttentionTensors>, AttentionOptions>;

}  // namespace seqfuse
