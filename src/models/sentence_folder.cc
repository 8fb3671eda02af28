#include "models/sentence_folder.h"

#include <algorithm>

#include "models/checkpoint.h"

namespace seqfuse::models {
namespace {

using Names = std::initializer_list<std::string_view>;

template <class... Parts>
void RequireSupport(bool condition, const Parts&... parts) {
  if (condition) return;
  Fail<ErrorCode::kUnimplemented>(parts...,
                                  ", which seqfuse lacks; embed with sentence-transformers");
}

void RequireText(const Json& field, const std::string& supported) {
  RequireSupport(!field || field.is_text(), field.name(), " is not ", supported);
  RequireSupport(field.TextOr(supported) == supported, field.name(), " is ", field.TextOr(""));
}

bool IsAmong(std::string_view name, Names names) {
  return std::ranges::find(names, name) != names.end();
}

// The first member that is none of those named, if there is one.
Json OtherMember(const Json& object, FunctionRef<bool(const std::string& key)> is_named) {
  Json other;
  if (!object) return other;
  object.ForEachMember([&](const std::string& key, const Json& value) {
    if (!other && !is_named(key)) other = value;
  });
  return other;
}

Json OtherMember(const Json& object, Names names) {
  return OtherMember(object, [&](const std::string& key) { return IsAmong(key, names); });
}

Json ReadIfThere(const std::filesystem::path& file) {
  return Exists(file) ? Json::Read(file) : Json();
}

// Its class has moved from package to package.
bool IsModule(const Json& module, const char* kind) {
  const std::string type = module["type"].Text();
  return type.starts_with("sentence_transformers.") && type.ends_with(Concat('.', kind));
}

std::filesystem::path FolderOf(const Json& module, const std::filesystem::path& folder) {
  return module["path"] ? Within(folder, module["path"]) : folder;
}

std::filesystem::path EncoderFolder(const Json& modules, const std::filesystem::path& folder) {
  if (!modules) return folder;
  const Json first = modules.At(0);
  if (IsModule(first, "Transformer")) return FolderOf(first, folder);
  // A class of the folder's own may still have a plain checkpoint, which gives hidden states.
  RequireSupport(Exists(folder / "config.json"), first.name(), " is a ", first["type"].Text());
  return folder;
}

// The file was once named after the family. The first that says anything holds.
Json TransformerConfig(const std::filesystem::path& folder) {
  for (const char* family :
       {"bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"}) {
    Json config = ReadIfThere(folder / Concat("sentence_", family, "_config.json"));
    if (OtherMember(config, Names{})) return config;
  }
  return {};
}

// What the Transformer module hands to a from_pretrained(). The old name wins.
Json Arguments(const Json& transformer, const char* old_name, const char* name) {
  return transformer[transformer.Has(old_name) ? old_name : name];
}

Json TokenizerArguments(const Json& transformer) {
  return Arguments(transformer, "tokenizer_args", "processor_kwargs");
}

// sentence-transformers overwrites these with its own.
bool IsHubArgument(std::string_view name) {
  return IsAmong(name, {"cache_dir", "local_files_only", "revision", "subfolder", "token",
                        "trust_remote_code"});
}

void CheckNoOverrides(const Json& transformer) {
  const auto is_harmless = [](const std::string& name) {
    return IsHubArgument(name) || name.find("dropout") != name.npos ||
           IsAmong(name, {"add_pooling_layer", "attn_implementation", "device_map", "dtype",
                          "low_cpu_mem_usage", "output_attentions", "output_hidden_states",
                          "torch_dtype", "use_cache", "use_safetensors"});
  };
  for (const Json& arguments : {Arguments(transformer, "config_args", "config_kwargs"),
                                Arguments(transformer, "model_args", "model_kwargs")}) {
    if (const Json other = OtherMember(arguments, is_harmless)) {
      Fail<ErrorCode::kUnimplemented>(
          other.name(),
          " overrides the checkpoint; load the folder with sentence-transformers and ",
          "save it again, which applies the override");
    }
  }
}

void CheckGivesLastHiddenState(const Json& transformer) {
  // The lengths and the expansion are for encode_query() and encode_document() alone.
  const Json unknown = OtherMember(
      transformer,
      {"backend", "cache_dir", "config_args", "config_kwargs", "do_lower_case", "document_length",
       "max_seq_length", "modality_config", "model_args", "model_kwargs", "module_output_name",
       "processing_kwargs", "processor_kwargs", "query_expansion", "query_length", "tokenizer_args",
       "tokenizer_name_or_path", "transformer_task", "unpad_inputs"});
  RequireSupport(!unknown, unknown.name(), " is set");
  RequireText(transformer["transformer_task"], "feature-extraction");
  RequireText(transformer["module_output_name"], "token_embeddings");

  const Json modalities = transformer["modality_config"], other = OtherMember(modalities, {"text"});
  RequireSupport(!other, other.name(), " is set");
  if (!modalities) return;
  RequireText(modalities["text"]["method"], "forward");
  const Json output = modalities["text"]["method_output_name"];  // A name, or a path of them.
  const Json name = output && !output.is_text() && output.size() == 1 ? output.At(0) : output;
  RequireSupport(name.is_text() && name.Text() == "last_hidden_state", output.name(),
                 " pools another output than last_hidden_state");
}

// In the order of Pooling. Older folders have a flag for each mode instead of its name.
constexpr std::array<std::string_view, 6> kModeFlags = {
    "pooling_mode_cls_token",           "pooling_mode_max_tokens",
    "pooling_mode_mean_tokens",         "pooling_mode_mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens", "pooling_mode_lasttoken"};

Pooling ModeOf(const Json& config) {
  const Json unknown = OtherMember(config, [](const std::string& key) {
    return std::ranges::find(kModeFlags, key) != kModeFlags.end() ||
           IsAmong(key, {"embedding_dimension", "include_prompt", "pooling_mode",
                         "word_embedding_dimension"});
  });
  RequireSupport(!unknown, unknown.name(), " is set");
  RequireSupport(config["include_prompt"].FlagOr(true), config.name(), " leaves out the prompt");
  std::vector<std::string> modes;
  if (const Json named = config["pooling_mode"]; named.is_text()) {
    modes = {named.Text()};
  } else if (named) {
    for (int64_t i = 0; i < named.size(); ++i) modes.push_back(named.At(i).Text());
    Require(!modes.empty(), named.name(), " is empty");
  } else {
    for (size_t i = 0; i < kModeFlags.size(); ++i) {
      if (config[std::string(kModeFlags[i])].FlagOr(false))
        modes.emplace_back(NameOf(static_cast<Pooling>(i)));
    }
  }
  RequireSupport(modes.size() <= 1, config.name(), " joins the modes ", Listed(modes));
  if (modes.empty()) return Pooling::kMean;
  RequireSupport(modes[0] != "pooler", config.name(), " has the mode pooler");
  return NamingErrors(config.name(), [&] { return PoolingNamed(modes[0]); });
}

}  // namespace

SentenceFolder::SentenceFolder(const std::filesystem::path& folder)
    : folder_(folder),
      modules_(ReadIfThere(folder / "modules.json")),
      encoder_(EncoderFolder(modules_, folder)),
      transformer_(TransformerConfig(encoder_)),
      tokenizer_(ReadIfThere(encoder_ / "tokenizer_config.json")),
      model_(ReadIfThere(folder / "config_sentence_transformers.json")) {
  CheckNoOverrides(transformer_);
}

int64_t SentenceFolder::MaxTokens(int64_t max_positions) const {
  for (const Json& limit :
       {TokenizerArguments(transformer_)["model_max_length"], transformer_["max_seq_length"],
        tokenizer_["model_max_length"], tokenizer_["max_len"]}) {
    if (!limit) continue;
    // A tokenizer that has no limit says 1e30, which is no integer of ours.
    const bool is_past_positions =
        limit.is_text() ? limit.Text() == "Infinity" : limit.Positive() >= double(max_positions);
    return is_past_positions ? max_positions : limit.Integer({1, max_positions});
  }
  return max_positions;
}

PoolingRecipe SentenceFolder::Recipe(const EncoderModelOptions& options) const {
  Require(options.pooling <= Pooling::kPooler, "pooling is none of its values");
  try {
    PoolingRecipe recipe = options.pooling ? PoolingRecipe{*options.pooling} : OwnRecipe();
    if (!options.pooling && !options.prepared_text) CheckTextIsUnchanged();
    if (options.normalize)
      recipe.normalize = *options.normalize ? Normalizing::kWhatIsKept : Normalizing::kNothing;
    return recipe;
  } catch (const Error& error) {
    return {.failure = error};
  }
}

PoolingRecipe SentenceFolder::OwnRecipe() const {
  Require(bool(modules_), folder_.native(),
          " has no modules.json to say how to pool; load it with a pooling");
  RequireText(model_["model_type"], "SentenceTransformer");
  constexpr std::array kOrder = {"Transformer", "Pooling", "Normalize"};
  for (int64_t i = 0; i < modules_.size(); ++i) {
    const Json module = modules_.At(i);
    RequireSupport(i < std::ssize(kOrder) && IsModule(module, kOrder[i]), module.name(), " is a ",
                   module["type"].Text());
  }
  Require(modules_.size() > 1, modules_.name(), " lists no Pooling; load it with a pooling");
  CheckGivesLastHiddenState(transformer_);

  const auto config_of = [&](int64_t i) {
    return Within(folder_, modules_.At(i)["path"]) / "config.json";
  };
  PoolingRecipe recipe = {.mode = ModeOf(Json::Read(config_of(1))), .needs_truncated_text = true};
  if (modules_.size() > 2) {
    const Json config = ReadIfThere(config_of(2));
    for (const char* end : {"module_input_name", "module_output_name"})
      RequireText(config[end], "sentence_embedding");
    recipe.normalize = Normalizing::kAllFeatures;
  }
  if (const Json size = model_["truncate_dim"]) recipe.max_size = size.Integer({1, kMaxElements});
  return recipe;
}

// Ids do not show what was done to their text, so the caller has to say so.
void SentenceFolder::CheckTextIsUnchanged() const {
  std::vector<std::string> changes;
  if (const Json name = model_["default_prompt_name"]) {
    const std::string prompt = model_["prompts"][name.Text()].TextOr("");
    if (!prompt.empty()) changes.push_back(Concat(name.name(), " puts '", prompt, "' before it"));
  }
  if (const Json lower = transformer_["do_lower_case"];
      lower.FlagOr(false) && !tokenizer_["do_lower_case"].FlagOr(false)) {
    changes.push_back(lower.name() + " lower-cases it");
  }
  const auto is_followed = [](const std::string& name) {
    return IsHubArgument(name) || IsAmong(name, {"model_max_length", "padding_side", "use_fast"});
  };
  const Json processing = transformer_["processing_kwargs"];
  for (const Json& setting :
       {transformer_["tokenizer_name_or_path"],
        OtherMember(TokenizerArguments(transformer_), is_followed),
        OtherMember(processing["common"], Names{}), OtherMember(processing["text"], Names{})}) {
    if (setting) changes.push_back(setting.name() + " says how to tokenize it");
  }
  if (changes.empty()) return;
  std::string all;
  for (const std::string& change : changes) all += change + "; ";
  Fail<ErrorCode::kUnimplemented>("this model changes each text, and seqfuse is given only ids. ",
                                  all, "do so yourself, and load it with prepared_text");
}

}  // namespace seqfuse::models
