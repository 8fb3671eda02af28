// What sentence-transformers' files, and the tokenizer's, add to a checkpoint. Each of their fields
// is followed, or is known to change no result, or is refused.
#pragma once

#include "models/readout.h"

namespace seqfuse::models {

// What is done to a text on its way to ids. That is for Python, or for the caller.
struct TextRecipe {
  std::filesystem::path tokenizer_folder;
  std::map<std::string, std::string> prompts;
  std::string default_prompt;
  bool lower_cases = false;
  std::string tokenizer_settings;  // JSON that overrides tokenizer_config.json.
};

// Any of the files may be missing.
class SentenceFolder {
 public:
  // It refuses a folder that would change the encoder itself.
  explicit SentenceFolder(const std::filesystem::path& folder);

  // Where config.json and the weights are.
  const std::filesystem::path& encoder() const { return encoder_; }
  // config_sentence_transformers.json
  const Json& settings() const { return settings_; }
  bool lists_modules() const { return bool(modules_); }
  bool is_cross_encoder() const;
  // Where a text is truncated, for an encoder that has room for this many tokens.
  int64_t MaxTokens(int64_t max_positions) const;

  // The modules after the encoder. A last one that normalises is left out, and noted.
  struct Modules {
    Readout readout;
    bool normalizes = false;
  };
  Modules ReadModules(int64_t hidden_size) const;
  // Whether a cross-encoder's scores are the logits of its checkpoint's own head.
  bool HasOnlyClassifier() const;

  TextRecipe ReadTextRecipe() const;
  // Throws if that recipe does anything. Ids do not show whether it was followed.
  void CheckTextIsUnchanged() const;

 private:
  std::vector<Json> UnknownTextSettings() const;

  const std::filesystem::path folder_;
  const Json modules_;  // modules.json
  const std::filesystem::path encoder_;
  const Json transformer_;  // sentence_bert_config.json
  const Json tokenizer_;    // tokenizer_config.json
  const Json settings_;
};

}  // namespace seqfuse::models
