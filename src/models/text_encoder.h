// What an EncoderModel holds, and how it is read from a folder.
#pragma once

#include "models/deferred.h"
#include "models/sentence_folder.h"

namespace seqfuse::models {

struct EmbeddingRecipe {
  Readout readout;
  // A folder's own normalising is in the head, before this. So what it keeps is shorter than 1.
  int64_t kept_features = 0;
  bool normalizes_kept = false;
  bool has_default_pooling = false;   // The folder names none.
  bool needs_truncated_text = false;  // A sample that is past max_tokens is an error.
};

struct TextEncoder {
  static constexpr const char* kName = "encoder model";
  static TextEncoder Load(const std::filesystem::path& folder, const EncoderModelOptions& options);

  void States(const TokenBatch& batch, const Tensor& y, const Handle& handle) const;
  Shape StatesShape(const TokenBatch& batch) const;
  // y is [samples, kept_features]. The ids are of texts that have been through `text`.
  void Embed(const TokenBatch& batch, int64_t kept_features, const Tensor& y,
             const Handle& handle) const;
  int64_t embedding_size() const;

  Transformer transformer;
  int64_t max_tokens;  // Where the folder has texts truncated, which is within the positions.
  Deferred<EmbeddingRecipe> embedding;
  Deferred<TextRecipe> text;
  Deferred<> takes_ids;  // Or else a caller's own ids could silently give other embeddings.
};

}  // namespace seqfuse::models
