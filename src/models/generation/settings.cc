#include "models/generation/settings.h"

#include <cmath>
#include <random>

#include "models/checkpoint.h"

namespace seqfuse::models {
namespace {

constexpr Range kCounts = {0, kMaxElements};

// Older versions of transformers wrote these into files that had not set them.
constexpr int64_t kUnsetMaxLength = 20, kUnsetTopK = 50;

// Each with the number at which it does nothing. None does anything if it is false or empty.
constexpr std::pair<const char*, std::optional<double>> kUnsupported[] = {
    {"bad_words_ids", {}},
    {"begin_suppress_tokens", {}},
    {"constraints", {}},
    {"dola_layers", {}},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"exponential_decay_length_penalty", {}},
    {"force_words_ids", {}},
    {"forced_bos_token_id", {}},
    {"forced_eos_token_id", {}},
    {"guidance_scale", 1},
    {"max_time", {}},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"no_repeat_ngram_size", 0},
    {"num_beams", 1},
    {"num_return_sequences", 1},
    {"penalty_alpha", 0},
    {"sequence_bias", {}},
    {"stop_strings", {}},
    {"suppress_tokens", {}},
    {"token_healing", {}},
    {"top_h", {}},
    {"typical_p", 1},
    {"watermarking_config", {}},
};

void RefuseUnsupported(const Json& defaults) {
  for (const auto& [name, neutral] : kUnsupported) {
    const Json value = defaults[name];
    if (!value || value.Dump() == "false" || value.Dump() == "[]") continue;
    if (neutral && value.Number() == *neutral) continue;
    Fail<ErrorCode::kUnimplemented>(value.name(), " is not supported; to generate without the ",
                                    "folder's defaults, turn generation_defaults off");
  }
}

std::vector<int64_t> OneOrMore(const Json& ids) {
  if (!ids) return {};
  if (!ids.is_array()) return {ids.Integer(kCounts)};
  std::vector<int64_t> all(ids.size());
  for (int64_t i = 0; i < ids.size(); ++i) all[i] = ids.At(i).Integer(kCounts);
  return all;
}

void Check(const Sampling& sampling) {
  const auto [penalty, temperature, top_k, top_p, min_p, seed] = sampling;
  Require(penalty > 0 && std::isfinite(penalty),
          "repetition_penalty must be a finite number above 0, got ", penalty);
  Require(temperature >= 0 && std::isfinite(temperature),
          "temperature must be a finite number of at least 0, got ", temperature);
  Require(top_k >= 0, "top_k must be at least 0, got ", top_k);
  Require(top_p >= 0 && top_p <= 1, "top_p must be from 0 to 1, got ", top_p);
  Require(min_p >= 0 && min_p <= 1, "min_p must be from 0 to 1, got ", min_p);
}

void CheckIds(const char* name, std::span<const int64_t> ids, int64_t vocabulary_size) {
  for (const int64_t id : ids) {
    if (Range{0, vocabulary_size}.contains(id)) continue;
    Fail<ErrorCode::kOutOfRange>(name, " must have ids from 0 to ", vocabulary_size - 1, ", got ",
                                 id);
  }
}

uint64_t NewSeed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

}  // namespace

GenerationDefaults::GenerationDefaults(const std::filesystem::path& folder, const Json& config,
                                       bool all) {
  const std::filesystem::path file = folder / "generation_config.json";
  const Json defaults = Exists(file) ? Json::Read(file) : config;
  end_tokens_ = OneOrMore((defaults["eos_token_id"] ? defaults : config)["eos_token_id"]);
  if (!all) return;

  RefuseUnsupported(defaults);
  const auto count = [&](const char* name) {
    return defaults[name] ? std::optional(defaults[name].Integer(kCounts)) : std::nullopt;
  };
  const auto number = [&](const char* name, double otherwise) {
    return defaults[name] ? defaults[name].Number() : otherwise;
  };
  max_new_tokens_ = count("max_new_tokens");
  if (count("max_length") != kUnsetMaxLength) max_length_ = count("max_length");
  sampling_.repetition_penalty = number("repetition_penalty", 1);
  samples_ = defaults["do_sample"].FlagOr(false);
  sampling_.temperature = number("temperature", 1);
  sampling_.top_k = count("top_k").value_or(samples_ ? kUnsetTopK : 0);
  sampling_.top_p = number("top_p", 1);
  sampling_.min_p = number("min_p", 0);
  NamingErrors(defaults.name(), [&] { Check(sampling_); });
  if (sampling_.temperature == 0) samples_ = false, sampling_.temperature = 1;
}

Settings GenerationDefaults::For(const Prompt& prompt, int64_t vocabulary_size,
                                 int64_t context) const {
  const GenerateOptions& options = prompt.options;
  const int64_t max_length = MaxLength(prompt, context);
  CheckIds("a prompt", prompt.ids, vocabulary_size);
  if (options.end_tokens) CheckIds("end_tokens", *options.end_tokens, vocabulary_size);
  return {SamplingFor(options), options.end_tokens.value_or(end_tokens_), max_length,
          options.draft};
}

int64_t GenerationDefaults::MaxLength(const Prompt& prompt, int64_t context) const {
  const int64_t length = std::ssize(prompt.ids);
  Require(length > 0, "a prompt must have at least one token");
  if (length >= context) {
    Fail<ErrorCode::kOutOfRange>("a prompt has ", length, " tokens, which leaves no room in the ",
                                 "model's context of ", context, "; shorten it");
  }
  if (const auto most =
          prompt.options.max_new_tokens ? prompt.options.max_new_tokens : max_new_tokens_) {
    Require(*most >= 0, "max_new_tokens must be at least 0, got ", *most);
    return length + std::min(*most, context - length);
  }
  const int64_t limit = std::min(context, max_length_.value_or(context));
  if (length >= limit) {
    Fail<ErrorCode::kOutOfRange>("a prompt has ", length,
                                 " tokens, and the folder's max_length is ", limit,
                                 "; give max_new_tokens");
  }
  return limit;
}

Sampling GenerationDefaults::SamplingFor(const GenerateOptions& options) const {
  const bool samples = samples_ || options.top_k || options.top_p || options.min_p;
  Sampling sampling = {options.repetition_penalty.value_or(sampling_.repetition_penalty),
                       options.temperature.value_or(samples ? sampling_.temperature : 0),
                       options.top_k.value_or(sampling_.top_k),
                       options.top_p.value_or(sampling_.top_p),
                       options.min_p.value_or(sampling_.min_p)};
  Check(sampling);
  if (sampling.temperature > 0) sampling.seed = options.seed ? *options.seed : NewSeed();
  return sampling;
}

}  // namespace seqfuse::models
