// What an EncoderModel holds, and how it is read from a folder.
#pragma once

#include <list>
#include <vector>

#include "models/pooling.h"
#include "seqfuse/encoder.h"
#include "seqfuse/models.h"

namespace seqfuse::models {

struct Affine {
  Array weight, bias;  // Or a norm's scale and shift.
};

struct TextEncoder {
  TextEncoder(const std::filesystem::path& folder, const EncoderModelOptions& options);

  EncoderOptions options;
  EncoderTensors parameters;  // Views of stack_norm and of lists.
  Affine stack_norm;
  std::list<std::vector<Array>> lists;

  Array words, token_types, positions;  // A family may lack the last two.
  int64_t max_positions = 0;
  int64_t max_tokens = 0;  // Where the folder has texts truncated, which is no later than that.
  // If this is set, positions count the tokens of any other id, from this + 1 on.
  std::optional<int64_t> padding_id;
  // Narrow embeddings pass these on their way to the stack.
  Affine narrow_norm, projection;

  // [heads, 2 * max_positions - 1]: the bias of a key that is i + 1 - max_positions past its query.
  Array bias_by_distance;
  // If positions are rotary: radians a position for each pair of a head's features.
  std::vector<float> global_frequencies, local_frequencies;

  PoolingRecipe pooling;
  Affine pooler;
};

}  // namespace seqfuse::models
