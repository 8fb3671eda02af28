// What an EncoderModel holds, and how it is read from a folder.
#pragma once

#include "models/pooling.h"
#include "models/transformer.h"

namespace seqfuse::models {

struct TextEncoder {
  static TextEncoder Load(const std::filesystem::path& folder, const EncoderModelOptions& options);

  Transformer transformer;
  int64_t max_tokens;  // Where the folder has texts truncated, which is within the positions.
  PoolingRecipe pooling;
  Tensor pooler_weight, pooler_bias;  // The transformer keeps their memory.
};

}  // namespace seqfuse::models
