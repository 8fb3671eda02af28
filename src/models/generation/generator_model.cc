#include "models/generation/scheduler.h"

namespace seqfuse {

using namespace models;

namespace {

constexpr const char* kName = "generator model";

Transformer ReadDecoder(const std::filesystem::path& folder, const Family& family,
                        Precision precision) {
  Require(family.is_causal(), folder.native(), " holds an encoder, which cannot generate; use ",
          "load_encoder or EncoderModel");
  CheckpointWeights weights(folder, family, precision);
  Transformer transformer(family, weights, Transformer::Output::kLogits);
  weights.CheckAllRead();
  return transformer;
}

std::shared_ptr<const Generator> Load(const std::filesystem::path& folder,
                                      const GeneratorModelOptions& options) {
  const Json config = Json::Read(folder / "config.json");
  const Family family(config);
  GenerationDefaults defaults(folder, config, options.generation_defaults);
  Transformer transformer = ReadDecoder(folder, family, options.precision);
  // Beside rounded products, float16 keys and values lose next to nothing.
  const DType cache_dtype =
      options.precision == Precision::kExact ? DType::kFloat32 : DType::kFloat16;
  const bool rereads = family.model["rereads_when_long"].FlagOr(false);
  const int64_t reread_past = rereads ? transformer.steady_length() : INT64_MAX;
  return std::shared_ptr<const Generator>(
      new Generator{std::move(defaults), std::move(transformer), cache_dtype, reread_past});
}

}  // namespace

GeneratorModel::GeneratorModel(const std::filesystem::path& folder,
                               const GeneratorModelOptions& options)
    : generator_(NamingErrors(kName, [&] { return Load(folder, options); })) {}

std::vector<int64_t> GeneratorModel::Generate(std::span<const int64_t> ids,
                                              const GenerateOptions& options,
                                              const Handle& handle) const {
  const Prompt prompt = {ids, options};
  return std::move(Generate({&prompt, 1}, handle)[0]);
}

std::vector<std::vector<int64_t>> GeneratorModel::Generate(std::span<const Prompt> prompts,
                                                           const Handle& handle) const {
  Generation generation(*this, prompts);
  while (!generation.done()) generation.Step(handle);
  std::vector<std::vector<int64_t>> all(prompts.size());
  for (int64_t sample = 0; sample < std::ssize(prompts); ++sample) {
    const std::span tokens = generation.tokens(sample);
    all[sample].assign(tokens.begin(), tokens.end());
  }
  return all;
}

int64_t GeneratorModel::vocabulary_size() const { return generator_->transformer.output_size(); }
int64_t GeneratorModel::max_tokens() const { return generator_->transformer.max_positions(); }
std::span<const int64_t> GeneratorModel::end_tokens() const {
  return generator_->defaults.end_tokens();
}

Generation::Generation(const GeneratorModel& model, std::span<const Prompt> prompts)
    : scheduler_(NamingErrors(
          kName, [&] { return std::make_unique<Scheduler>(model.generator_, prompts); })) {}
Generation::Generation(Generation&&) noexcept = default;
Generation& Generation::operator=(Generation&&) noexcept = default;
Generation::~Generation() = default;

void Generation::Step(const Handle& handle) {
  NamingErrors(kName, [&] { scheduler_->Step(handle); });
}

void Generation::Stop(int64_t sample) { scheduler_->Stop(sample); }
bool Generation::done() const { return scheduler_->done(); }
Ending Generation::ending(int64_t sample) const { return scheduler_->sample(sample).ending; }
GenerationCounts Generation::counts() const { return scheduler_->counts(); }

std::span<const int64_t> Generation::tokens(int64_t sample) const& {
  const Scheduler::Sample& own = scheduler_->sample(sample);
  return std::span(own.text).subspan(own.prompt_length);
}

}  // namespace seqfuse
