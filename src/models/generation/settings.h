// How a sample is generated: the caller's options, over the folder's defaults.
#pragma once

#include "models/generation/sampler.h"
#include "models/json.h"
#include "seqfuse/generator.h"

namespace seqfuse::models {

struct Settings {
  Sampling sampling;
  std::vector<int64_t> end_tokens;
  int64_t max_length;  // With the prompt.
  bool draft;
};

// From generation_config.json, or else from config.json. It refuses any default that would change
// transformers' tokens and that we do not apply.
class GenerationDefaults {
 public:
  // Unless `all`, it reads only the end tokens.
  GenerationDefaults(const std::filesystem::path& folder, const Json& config, bool all);

  // Checks the prompt and its options.
  Settings For(const Prompt& prompt, int64_t vocabulary_size, int64_t context) const;
  const std::vector<int64_t>& end_tokens() const { return end_tokens_; }

 private:
  int64_t MaxLength(const Prompt& prompt, int64_t context) const;
  Sampling SamplingFor(const GenerateOptions& options) const;

  std::vector<int64_t> end_tokens_;
  std::optional<int64_t> max_new_tokens_, max_length_;
  bool samples_ = false;
  Sampling sampling_ = {.temperature = 1};  // For when it, or the caller, asks for sampling.
};

}  // namespace seqfuse::models
