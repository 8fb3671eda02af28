// Language models and their generations.
#include "seqfuse/generator.h"

#include "base/weight_format.h"
#include "c_api/support.h"

using namespace seqfuse;
using namespace seqfuse::c_api;

// NOLINTBEGIN(readability-identifier-naming)
struct seqfuse_generator : GeneratorModel {};
struct seqfuse_generation : Generation {};
// NOLINTEND(readability-identifier-naming)

namespace {

template <class T>
std::span<const T> Listed(const T* entries, int64_t count, const char* name) {
  Require(Range{0, kMaxElements}.contains(count), "there cannot be ", count, " ", name);
  return {count > 0 ? NotNull(entries, name) : entries, static_cast<size_t>(count)};
}

template <class T>
std::optional<T> IfGiven(const T* value) {
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

Prompt PromptOf(const seqfuse_prompt_t& given) {
  Prompt prompt = {Listed(given.ids, given.length, "ids"),
                   {.max_new_tokens = IfGiven(given.max_new_tokens),
                    .repetition_penalty = IfGiven(given.repetition_penalty),
                    .temperature = IfGiven(given.temperature),
                    .top_k = IfGiven(given.top_k),
                    .top_p = IfGiven(given.top_p),
                    .min_p = IfGiven(given.min_p),
                    .seed = IfGiven(given.seed),
                    .draft = given.no_draft == 0,
                    .reuse_prefix = given.no_prefix_reuse == 0}};
  const std::span ends = Listed(given.end_tokens, given.end_token_count, "end_tokens");
  if (given.end_tokens != nullptr) prompt.options.end_tokens.emplace(ends.begin(), ends.end());
  return prompt;
}

}  // namespace

seqfuse_status_t seqfuse_generator_load(seqfuse_generator_t* model, const char* folder,
                                        const seqfuse_generator_options_t* options) {
  return Guarded([&] {
    NotNull(model, "model");
    const auto [precision, no_defaults] = IfGiven(options).value_or(seqfuse_generator_options_t{});
    *model = new seqfuse_generator{GeneratorModel(
        NotNull(folder, "folder"),
        {PrecisionNamed(precision != nullptr ? precision : "exact"), no_defaults == 0})};
  });
}

void seqfuse_generator_destroy(seqfuse_generator_t model) { delete model; }

seqfuse_status_t seqfuse_generator_sizes(seqfuse_generator_t model,
                                         seqfuse_generator_sizes_t* sizes) {
  return Guarded([&] {
    *NotNull(sizes, "sizes") = {NotNull(model, "model")->vocabulary_size(), model->max_tokens()};
  });
}

seqfuse_status_t seqfuse_generation_create(seqfuse_generation_t* generation,
                                           seqfuse_generator_t model, int64_t count,
                                           const seqfuse_prompt_t* prompts) {
  return Guarded([&] {
    NotNull(generation, "generation");
    std::vector<Prompt> converted;
    for (const seqfuse_prompt_t& prompt : Listed(prompts, count, "prompts"))
      converted.push_back(PromptOf(prompt));
    *generation = new seqfuse_generation{Generation(*NotNull(model, "model"), converted)};
  });
}

void seqfuse_generation_destroy(seqfuse_generation_t generation) { delete generation; }

seqfuse_status_t seqfuse_generation_step(seqfuse_generation_t generation, int32_t threads,
                                         int32_t* done) {
  return Guarded([&] {
    NotNull(done, "done");
    NotNull(generation, "generation")->Step({.threads = threads});
    *done = generation->done() ? 1 : 0;
  });
}

seqfuse_status_t seqfuse_generation_stop(seqfuse_generation_t generation, int64_t index) {
  return Guarded([&] { NotNull(generation, "generation")->Stop(index); });
}

seqfuse_status_t seqfuse_generation_sample(seqfuse_generation_t generation, int64_t index,
                                           seqfuse_sample_t* sample) {
  static_assert(static_cast<int>(Ending::kStopped) == seqfuse_ended_by_stop);
  return Guarded([&] {
    const std::span tokens = NotNull(generation, "generation")->tokens(index);
    *NotNull(sample, "sample") = {std::ssize(tokens), tokens.data(),
                                  static_cast<int32_t>(generation->ending(index))};
  });
}
