#include "models/pooling.h"

#include <cmath>
#include <numeric>

#include "models/checkpoint.h"

namespace seqfuse::models {
namespace {

// Both in the order of Pooling. Older folders have a flag for each mode instead of its name.
constexpr std::array kNames = {"cls",          "max",       "mean",  "mean_sqrt_len_tokens",
                               "weightedmean", "lasttoken", "pooler"};
constexpr std::array kFlags = {"cls_token",           "max_tokens",
                               "mean_tokens",         "mean_sqrt_len_tokens",
                               "weightedmean_tokens", "lasttoken"};

template <class... Parts>
void RequireSupport(bool condition, const Parts&... parts) {
  if (!condition) Fail<ErrorCode::kUnimplemented>(parts..., ", which seqfuse lacks");
}

Pooling ModeOf(const Json& config) {
  RequireSupport(config["include_prompt"].FlagOr(true), config.name(), " leaves out the prompt");
  std::vector<std::string> modes;
  if (const Json named = config["pooling_mode"]; named.is_text()) {
    modes = {named.Text()};
  } else if (named) {
    for (int64_t i = 0; i < named.size(); ++i) modes.push_back(named.At(i).Text());
  } else {
    for (size_t i = 0; i < kFlags.size(); ++i) {
      if (config[Concat("pooling_mode_", kFlags[i])].FlagOr(false)) modes.emplace_back(kNames[i]);
    }
  }
  RequireSupport(modes.size() <= 1, config.name(), " joins the modes ", Listed(modes));
  if (modes.empty()) return Pooling::kMean;
  RequireSupport(modes[0] != "pooler", config.name(), " has the mode pooler");
  return NamingErrors(config.name(), [&] { return PoolingNamed(modes[0]); });
}

PoolingRecipe RecipeIn(const std::filesystem::path& folder) {
  Require(Exists(folder / "modules.json"), folder.native(),
          " has no modules.json to say how to pool");
  const Json modules = Json::Read(folder / "modules.json");
  constexpr std::array kOrder = {".Transformer", ".Pooling", ".Normalize"};
  for (int64_t i = 0; i < modules.size(); ++i) {
    const std::string type = modules.At(i)["type"].Text();
    RequireSupport(i < std::ssize(kOrder) && type.starts_with("sentence_transformers.") &&
                       type.ends_with(kOrder[i]),
                   modules.At(i).name(), " is a ", type);
  }
  const auto config_of = [&](int64_t i) {
    return Within(folder, modules.At(i)["path"]) / "config.json";
  };
  const bool normalize = modules.size() > 2;
  if (normalize && Exists(config_of(2))) {
    const Json config = Json::Read(config_of(2));
    for (const char* end : {"module_input_name", "module_output_name"}) {
      const std::string name = config[end].TextOr("sentence_embedding");
      RequireSupport(name == "sentence_embedding", config[end].name(), " is ", name);
    }
  }
  return {ModeOf(Json::Read(config_of(1))), normalize};
}

}  // namespace

Pooling PoolingNamed(std::string_view name) {
  const auto* const found = std::ranges::find(kNames, name);
  if (found != kNames.end()) return static_cast<Pooling>(found - kNames.begin());
  Fail("pooling must be one of ", Listed({kNames.begin(), kNames.end()}), ", got '", name, "'");
}

PoolingRecipe RecipeOf(const std::filesystem::path& folder, const EncoderModelOptions& options) {
  Require(options.pooling <= Pooling::kPooler, "pooling is none of its values");
  try {
    PoolingRecipe recipe = options.pooling ? PoolingRecipe{*options.pooling} : RecipeIn(folder);
    recipe.normalize = options.normalize.value_or(recipe.normalize);
    return recipe;
  } catch (const Error& error) {
    return {.failure = Error(error.code(), Concat(error.what(), "; load it with a pooling"))};
  }
}

void Pool(Pooling mode, const float* states, std::span<const int64_t> places,
          std::span<float> pooled) {
  const size_t count = places.size(), width = pooled.size();
  const size_t first = mode == Pooling::kLastToken ? count - 1 : 0;
  std::copy_n(states + first * width, width, pooled.begin());
  if (mode == Pooling::kCls || mode == Pooling::kLastToken || mode == Pooling::kPooler) return;

  float total = 1;
  for (size_t token = 1; token < count; ++token) {
    const float* row = states + token * width;
    const auto weight = float(mode == Pooling::kWeightedMean ? places[token] - places[0] + 1 : 1);
    total += weight;
    if (mode == Pooling::kMax) {
      for (size_t i = 0; i < width; ++i)
        pooled[i] = row[i] > pooled[i] || std::isnan(row[i]) ? row[i] : pooled[i];
    } else {
      for (size_t i = 0; i < width; ++i) pooled[i] += weight * row[i];
    }
  }
  if (mode == Pooling::kMax) return;
  for (float& value : pooled) value /= mode == Pooling::kMeanSqrtLength ? std::sqrt(total) : total;
}

void Normalize(std::span<float> embedding) {
  const double squares =
      std::inner_product(embedding.begin(), embedding.end(), embedding.begin(), 0.0);
  const auto length = static_cast<float>(std::max(std::sqrt(squares), 1e-12));
  for (float& value : embedding) value /= length;
}

}  // namespace seqfuse::models
