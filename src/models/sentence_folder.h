// What sentence-transformers' files, and the tokenizer's, add to a checkpoint. Each of their fields
// is followed, or is known to change no embedding, or is refused.
#pragma once

#include "models/json.h"
#include "models/pooling.h"

namespace seqfuse::models {

// Any of the files may be missing.
class SentenceFolder {
 public:
  // It refuses a folder that would change the encoder itself.
  explicit SentenceFolder(const std::filesystem::path& folder);

  // Where config.json and the weights are.
  const std::filesystem::path& encoder() const { return encoder_; }
  // Where a text is truncated, for an encoder that has room for this many tokens.
  int64_t MaxTokens(int64_t max_positions) const;
  PoolingRecipe Recipe(const EncoderModelOptions& options) const;

 private:
  PoolingRecipe OwnRecipe() const;
  void CheckTextIsUnchanged() const;

  const std::filesystem::path folder_;
  const Json modules_;  // modules.json
  const std::filesystem::path encoder_;
  const Json transformer_;  // sentence_bert_config.json
  const Json tokenizer_;    // tokenizer_config.json
  const Json model_;        // config_sentence_transformers.json
};

}  // namespace seqfuse::models
