#pragma once

#include "seqfuse/operator.h"

namespace seqfuse {

// y[..., :] = weight[indices[...], :]
struct SEQFUSE_API EmbeddingTensors {
  Tensor indices;  // [...], int32 or int64
  Tensor weight;   // [vocabulary, width]; max_norm writes to it. Backward does not read it.
  Tensor y;        // [..., width]
};

struct EmbeddingOptions {
  std::optional<int64_t> padding_idx;  // This row gets no gradient. Negative counts from the end.
  std::optional<double> max_norm;      // Rows with a larger norm are scaled down to it.
  double norm_type = 2.0;
  bool keep_table = false;  // max_norm scales the rows of y and leaves the table unchanged.
  bool scale_grad_by_freq = false;
  std::optional<int64_t> num_embeddings;  // The vocabulary, for backward when no tensor gives it.

  // Each rank holds its block of the table's rows. Indices and num_embeddings are the whole
  // table's.
  int64_t nranks = 1;
  int64_t ring_id = -1;
};

// The gradient of the table as (row, value) pairs, with duplicates kept and padding removed.
struct SEQFUSE_API SparseEmbeddingGradient {
  Tensor indices;  // [...]
  Tensor grad_y;   // [..., width]
  Tensor rows;     // [...], int64. In row-major order, the first `count` entries are the pairs;
  Tensor values;   // [..., width]. the rest are zero.
  Tensor count;    // [], int64
};

// The part of Embedding that writes to the table: max_norm alone, with no lookup.
struct SEQFUSE_API EmbeddingRenormTensors {
  Tensor indices;  // [...]
  Tensor weight;   // [vocabulary, width]
};

using Embedding = Operator<EmbeddingTensors, EmbeddingOptions>;
using EmbeddingBackward = Operator<Backward<EmbeddingTensors>, EmbeddingOptions>;
using SparseEmbeddingBackward = Operator<SparseEmbeddingGradient, EmbeddingOptions>;
using EmbeddingRenorm = Operator<EmbeddingRenormTensors, EmbeddingOptions>;

}  // namespace seqfuse
