// Language models that continue token ids. See docs/generating.md.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "seqfuse/operator.h"

namespace seqfuse {

namespace models {
struct Generator;
class Scheduler;
}  // namespace models

struct GeneratorModelOptions {
  Precision precision = Precision::kExact;
  // If false, only the end tokens are taken from the folder's generation defaults.
  bool generation_defaults = true;
};

// What is left unset is as the folder says. If it says nothing, the likeliest token is chosen,
// until an end token comes or the context is full.
struct GenerateOptions {
  std::optional<int64_t> max_new_tokens;
  std::optional<std::vector<int64_t>> end_tokens;  // If it is empty, no token ends a sample.
  std::optional<double> repetition_penalty;        // On the prompt's tokens and the new ones.

  // These apply in this order. Setting any of them asks for sampling, unless the temperature is 0.
  std::optional<double> temperature;
  std::optional<int64_t> top_k;  // 0 keeps all.
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<uint64_t> seed;  // By default, a new one.

  // These change the speed, and never the tokens.
  bool draft = true;         // Guesses tokens from earlier text, and checks them in one step.
  bool reuse_prefix = true;  // A lone prompt starts from the last one's cache, and leaves its own.
};

struct Prompt {
  std::span<const int64_t> ids;
  GenerateOptions options = {};
};

// A decoder-only model in a Hugging Face folder. It owns its weights. Any threads may call it at
// once, and copies share it.
class SEQFUSE_API GeneratorModel {
 public:
  explicit GeneratorModel(const std::filesystem::path& folder,
                          const GeneratorModelOptions& options = {});

  // The new tokens, with the end token if one came.
  std::vector<int64_t> Generate(std::span<const int64_t> ids, const GenerateOptions& options = {},
                                const Handle& handle = {}) const;
  // Each sample gets the tokens that it would get alone.
  std::vector<std::vector<int64_t>> Generate(std::span<const Prompt> prompts,
                                             const Handle& handle = {}) const;

  int64_t vocabulary_size() const;
  int64_t max_tokens() const;  // The context: of a prompt and its new tokens together.
  std::span<const int64_t> end_tokens() const;

 private:
  friend class Generation;
  std::shared_ptr<const models::Generator> generator_;
};

enum class Ending : uint8_t {
  kNotYet,
  kEndToken,
  kLength,   // It has max_new_tokens, or has filled the context.
  kStopped,  // By Generation::Stop.
};

struct GenerationCounts {
  int64_t steps = 0;
  int64_t reused = 0;    // Tokens of the prompt that were found in the last one's cache.
  int64_t drafted = 0;   // Tokens that were guessed,
  int64_t accepted = 0;  // and those of them that were right.
};

// Generate(), a step at a time. It copies its prompts, and keeps the model alive. One thread may
// use it at a time.
class SEQFUSE_API Generation {
 public:
  Generation(const GeneratorModel& model, std::span<const Prompt> prompts);
  Generation(const GeneratorModel& model, const Prompt& prompt) : Generation(model, {&prompt, 1}) {}
  Generation(Generation&&) noexcept;
  Generation& operator=(Generation&&) noexcept;
  ~Generation();

  // Runs the model once. A sample may gain no token, as its prompt is being read, or several. After
  // an interruption by the handle's poll, the next step goes on as if there had been none.
  void Step(const Handle& handle = {});
  void Stop(int64_t sample = 0);
  bool done() const;

  // All the new ones so far. The view lasts until the next step.
  std::span<const int64_t> tokens(int64_t sample = 0) const&;
  std::span<const int64_t> tokens(int64_t sample = 0) const&& = delete;
  Ending ending(int64_t sample = 0) const;
  GenerationCounts counts() const;

 private:
  std::unique_ptr<models::Scheduler> scheduler_;
};

}  // namespace seqfuse
