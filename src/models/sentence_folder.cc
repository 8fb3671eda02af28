#include "models/sentence_folder.h"

#include <algorithm>

#include "models/pooling.h"

namespace seqfuse::models {
namespace {

using Names = std::initializer_list<std::string_view>;

template <class... Parts>
void RequireSupport(bool condition, const Parts&... parts) {
  if (condition) return;
  Fail<ErrorCode::kUnimplemented>(
      parts..., ", which seqfuse lacks; run this model with sentence-transformers");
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

// What the Transformer module is set to compute, and the names of its result.
struct Task {
  const char *name, *field, *feature;
};
constexpr Task kStates = {"feature-extraction", "last_hidden_state", "token_embeddings"};
constexpr Task kLogits = {"sequence-classification", "logits", "scores"};

void CheckTask(const Json& transformer, const Task& task) {
  // The lengths and the expansion are for encode_query() and encode_document() alone.
  const Json unknown = OtherMember(
      transformer,
      {"backend", "cache_dir", "config_args", "config_kwargs", "do_lower_case", "document_length",
       "max_seq_length", "modality_config", "model_args", "model_kwargs", "module_output_name",
       "processing_kwargs", "processor_kwargs", "query_expansion", "query_length", "tokenizer_args",
       "tokenizer_name_or_path", "transformer_task", "unpad_inputs"});
  RequireSupport(!unknown, unknown.name(), " is set");
  RequireText(transformer["transformer_task"], task.name);
  RequireText(transformer["module_output_name"], task.feature);

  const Json modalities = transformer["modality_config"], other = OtherMember(modalities, {"text"});
  RequireSupport(!other, other.name(), " is set");
  if (!modalities) return;
  RequireText(modalities["text"]["method"], "forward");
  const Json output = modalities["text"]["method_output_name"];  // A name, or a path of them.
  const Json name = output && !output.is_text() && output.size() == 1 ? output.At(0) : output;
  RequireSupport(name.is_text() && name.Text() == task.field, output.name(),
                 " takes another output than ", task.field);
}

// In the order of Pooling. Older folders have a flag for each mode instead of its name.
constexpr std::array<std::string_view, 6> kModeFlags = {
    "pooling_mode_cls_token",           "pooling_mode_max_tokens",
    "pooling_mode_mean_tokens",         "pooling_mode_mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens", "pooling_mode_lasttoken"};

std::vector<Pooling> ModesOf(const Json& config) {
  const Json unknown = OtherMember(config, [](const std::string& key) {
    return std::ranges::find(kModeFlags, key) != kModeFlags.end() ||
           IsAmong(key, {"embedding_dimension", "include_prompt", "pooling_mode",
                         "word_embedding_dimension"});
  });
  RequireSupport(!unknown, unknown.name(), " is set");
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
  if (modes.empty()) return {Pooling::kMean};
  RequireSupport(modes.size() <= kModeFlags.size(), config.name(), " repeats a mode");
  std::vector<Pooling> known;
  for (const std::string& mode : modes) {
    RequireSupport(mode != "pooler", config.name(), " has the mode pooler");
    known.push_back(NamingErrors(config.name(), [&] { return PoolingNamed(mode); }));
  }
  return known;
}

void CheckAllRead(const Checkpoint& file) {
  const auto unread = file.Unread([](std::string_view) { return true; });
  RequireSupport(!unread, file.name(), " holds ", unread.value_or(""));
}

void AddDense(Head& head, const std::filesystem::path& folder, const Json& config) {
  const Json unknown =
      OtherMember(config, {"activation_function", "bias", "in_features", "module_input_name",
                           "module_output_name", "out_features", "use_residual"});
  RequireSupport(!unknown, unknown.name(), " is set");
  const Json activation = config["activation_function"];
  Checkpoint file = Checkpoint::OfFolder(folder);
  head.AddLinear(
      file, {"linear.weight", config["bias"].FlagOr(true) ? "linear.bias" : ""},
      activation ? ActivationOfClass(activation) : Activation::kTanh,
      config["use_residual"].FlagOr(false) ? std::optional("residual.weight") : std::nullopt);
  CheckAllRead(file);
}

void AddLayerNorm(Head& head, const std::filesystem::path& folder) {
  constexpr double kEpsilon = 1e-5;  // It has PyTorch's default.
  Checkpoint file = Checkpoint::OfFolder(folder);
  head.AddLayerNorm(file, {"norm.weight", "norm.bias"}, kEpsilon);
  CheckAllRead(file);
}

}  // namespace

SentenceFolder::SentenceFolder(const std::filesystem::path& folder)
    : folder_(folder),
      modules_(ReadIfThere(folder / "modules.json")),
      encoder_(EncoderFolder(modules_, folder)),
      transformer_(TransformerConfig(encoder_)),
      tokenizer_(ReadIfThere(encoder_ / "tokenizer_config.json")),
      settings_(ReadIfThere(folder / "config_sentence_transformers.json")) {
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

bool SentenceFolder::is_cross_encoder() const {
  return modules_ && settings_["model_type"].TextOr("") == "CrossEncoder";
}

bool SentenceFolder::HasOnlyClassifier() const {
  if (modules_.size() > 1) return false;
  RequireSupport(IsModule(modules_.At(0), "Transformer"), modules_.At(0).name(), " is a ",
                 modules_.At(0)["type"].Text());
  CheckTask(transformer_, kLogits);
  return true;
}

SentenceFolder::Modules SentenceFolder::ReadModules(int64_t hidden_size) const {
  if (!is_cross_encoder()) RequireText(settings_["model_type"], "SentenceTransformer");
  for (int64_t i = 0; i < modules_.size(); ++i) {
    const Json module = modules_.At(i);
    const auto is = [&](const char* kind) { return IsModule(module, kind); };
    RequireSupport(i == 0   ? is("Transformer")
                   : i == 1 ? is("Pooling")
                            : is("Dense") || is("LayerNorm") || is("Normalize") || is("Dropout"),
                   module.name(), " is a ", module["type"].Text());
  }
  Require(modules_.size() > 1, modules_.name(), " lists no Pooling; load it with a pooling");
  CheckTask(transformer_, kStates);

  const Json pooling = Json::Read(Within(folder_, modules_.At(1)["path"]) / "config.json");
  const std::vector<Pooling> modes = ModesOf(pooling);
  Modules modules = {{.modes = modes,
                      .pools_prompt = pooling["include_prompt"].FlagOr(true),
                      .head = Head(std::ssize(modes) * hidden_size)}};
  Head& head = modules.readout.head;
  constexpr const char* kPooled = "sentence_embedding";
  std::string feature = kPooled;  // Modules name what they take and give, and we follow one chain.
  for (int64_t i = 2; i < modules_.size(); ++i) {
    const Json module = modules_.At(i);
    if (IsModule(module, "Dropout")) continue;
    const std::filesystem::path folder = Within(folder_, module["path"]),
                                file = folder / "config.json";
    const Json config = IsModule(module, "Dense") ? Json::Read(file) : ReadIfThere(file);
    const std::string input = config["module_input_name"].TextOr(kPooled);
    RequireSupport(input == feature, module.name(), " takes ", input);
    feature = config["module_output_name"].TextOr(input);
    if (modules.normalizes) head.AddNormalizing();
    modules.normalizes = IsModule(module, "Normalize");
    if (IsModule(module, "Dense")) AddDense(head, folder, config);
    if (IsModule(module, "LayerNorm")) AddLayerNorm(head, folder);
  }
  RequireSupport(feature == (is_cross_encoder() ? kLogits.feature : kPooled), modules_.name(),
                 " ends in ", feature);
  return modules;
}

std::vector<Json> SentenceFolder::UnknownTextSettings() const {
  const Json processing = transformer_["processing_kwargs"];
  std::vector<Json> settings = {transformer_["tokenizer_name_or_path"],
                                OtherMember(processing["common"], Names{}),
                                OtherMember(processing["text"], Names{})};
  std::erase_if(settings, [](const Json& setting) { return !setting; });
  return settings;
}

TextRecipe SentenceFolder::ReadTextRecipe() const {
  for (const Json& setting : UnknownTextSettings())
    RequireSupport(false, setting.name(), " is set");
  const Json arguments = TokenizerArguments(transformer_);
  Require(!arguments || arguments.is_object(), arguments.name(), " must be an object");
  TextRecipe recipe = {.tokenizer_folder = encoder_,
                       .prompts = {{"document", ""}, {"query", ""}},
                       .lower_cases = transformer_["do_lower_case"].FlagOr(false),
                       .tokenizer_settings = arguments.Dump()};
  if (const Json prompts = settings_["prompts"]) {
    prompts.ForEachMember(
        [&](const std::string& name, const Json& text) { recipe.prompts[name] = text.TextOr(""); });
  }
  if (const Json name = settings_["default_prompt_name"]) {
    Require(recipe.prompts.contains(name.Text()), name.name(), " is ", name.Text(),
            ", which is none of the prompts");
    recipe.default_prompt = recipe.prompts[name.Text()];
  }
  return recipe;
}

void SentenceFolder::CheckTextIsUnchanged() const {
  std::vector<std::string> changes;
  if (const Json name = settings_["default_prompt_name"]) {
    const std::string prompt = settings_["prompts"][name.Text()].TextOr("");
    if (!prompt.empty()) changes.push_back(Concat(name.name(), " puts '", prompt, "' before it"));
  }
  if (const Json lower = transformer_["do_lower_case"];
      lower.FlagOr(false) && !tokenizer_["do_lower_case"].FlagOr(false)) {
    changes.push_back(lower.name() + " lower-cases it");
  }
  const auto is_followed = [](const std::string& name) {
    return IsHubArgument(name) || IsAmong(name, {"model_max_length", "padding_side", "use_fast"});
  };
  std::vector<Json> settings = UnknownTextSettings();
  settings.push_back(OtherMember(TokenizerArguments(transformer_), is_followed));
  for (const Json& setting : settings) {
    if (setting) changes.push_back(setting.name() + " says how to tokenize it");
  }
  if (changes.empty()) return;
  std::string all;
  for (const std::string& change : changes) all += change + "; ";
  Fail<ErrorCode::kUnimplemented>(
      "this model changes each text, and seqfuse is given only ids. ", all,
      "pass texts from Python, or do so yourself and load it with prepared_text");
}

}  // namespace seqfuse::models
