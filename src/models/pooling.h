// From a sample's hidden states to its embedding, as sentence-transformers does it.
#pragma once

#include "seqfuse/models.h"

namespace seqfuse::models {

struct PoolingRecipe {
  Pooling mode = Pooling::kMean;
  bool normalize = false;
  // Why there are no embeddings. It waits until someone asks for them, since the hidden states
  // need no recipe.
  std::optional<Error> failure;
};

// sentence-transformers' name of a mode, or "pooler". Any other is an error that lists these.
Pooling PoolingNamed(std::string_view name);

PoolingRecipe RecipeOf(const std::filesystem::path& folder, const EncoderModelOptions& options);

// `states` has a row for each of `places`, which are where the tokens were before any padding was
// taken out. There is at least one. kPooler gives the first row.
void Pool(Pooling mode, const float* states, std::span<const int64_t> places,
          std::span<float> pooled);
void Normalize(std::span<float> embedding);

}  // namespace seqfuse::models
