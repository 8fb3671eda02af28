// From a sample's hidden states to its embedding, as sentence-transformers does it.
#pragma once

#include "seqfuse/models.h"

namespace seqfuse::models {

// sentence-transformers' Normalize module comes before its truncate_dim, so what is kept of a
// normalised embedding is shorter than 1.
enum class Normalizing : uint8_t { kNothing, kAllFeatures, kWhatIsKept };

struct PoolingRecipe {
  Pooling mode = Pooling::kMean;
  Normalizing normalize = Normalizing::kNothing;
  std::optional<int64_t> max_size;    // Only so many features are kept.
  bool needs_truncated_text = false;  // A sample that is past the model's max_tokens is an error.
  // Why there are no embeddings. It waits until someone asks for them, since the hidden states
  // need no recipe.
  std::optional<Error> failure;
};

// sentence-transformers' name of a mode, or "pooler". Any other is an error that lists these.
Pooling PoolingNamed(std::string_view name);
const char* NameOf(Pooling mode);

// `states` has a row for each of `places`, which are where the tokens were before any padding was
// taken out. There is at least one. kPooler gives the first row.
void Pool(Pooling mode, const float* states, std::span<const int64_t> places,
          std::span<float> pooled);
void Normalize(std::span<float> embedding);

}  // namespace seqfuse::models
