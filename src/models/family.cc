#include "models/family.h"

#include <algorithm>

#include "models/checkpoint.h"

namespace seqfuse::models {

extern const char kFamiliesJson[];  // The build makes it from families.json.

namespace {

constexpr Range kSizes = {1, int64_t{1} << 31};
constexpr const char* kGlobal = "full_attention";
constexpr const char* kLocal = "sliding_attention";

const Json& Specification() {
  static const Json specification = Json::Parse(kFamiliesJson, "families.json");
  return specification;
}

[[noreturn]] void FailToSupport(const Json& field, std::string_view value) {
  Fail<ErrorCode::kUnimplemented>(field.name(), " is ", value, ", which seqfuse lacks");
}

Json Resolved(const std::string& name, FunctionRef<Json(const std::string&)> entry_named) {
  const Json entry = entry_named(name), like = entry["like"];
  return like ? Resolved(like.Text(), entry_named).PatchedWith(entry) : entry;
}

// The name of its package in transformers.models.
std::string FamilyName(const Json& config) {
  const Json type = config["model_type"];
  std::string name = type.Text();
  std::ranges::replace(name, '-', '_');
  std::vector<std::string> known;
  Specification()["families"].ForEachMember([&](const std::string& family, const Json& entry) {
    if (entry["text_encoder"]) known.push_back(family);
  });
  if (std::ranges::find(known, name) != known.end()) return name;
  Fail<ErrorCode::kUnimplemented>(type.name(), " is '", type.Text(),
                                  "', and the text encoders that seqfuse knows are ",
                                  Listed(known));
}

Json EncoderOf(const std::string& family) {
  return Resolved(family, [](const std::string& name) {
    return Specification()["families"][name]["text_encoder"];
  });
}

// A text encoder has one class of layer, with one layout.
Json LayoutOf(const std::string& family) {
  std::string layout;
  Specification()["families"][family]["layers"].ForEachMember(
      [&](const std::string&, const Json& layouts) { layout = layouts.At(0).Text(); });
  return Resolved(layout, [](const std::string& name) { return Specification()["layouts"][name]; });
}

}  // namespace

Family::Family(const Json& config)
    : config(config), encoder(EncoderOf(FamilyName(config))), layout(LayoutOf(FamilyName(config))) {
  for (const char* flag : {"is_decoder", "is_causal", "add_cross_attention"}) {
    if (config[flag].FlagOr(false)) FailToSupport(config[flag], "true");
  }
  for (const char* option :
       {"configuration_files", "quantization_config", "rope_scaling", "transformers_weights"}) {
    if (config[option]) FailToSupport(config[option], "set");
  }
  if (const Json layers = config["per_layer_config"])
    layers.ForEachMember([](const std::string&, const Json& own) { FailToSupport(own, "set"); });
  if (const Json code = config["auto_map"]["AutoModel"]) {
    Fail<ErrorCode::kUnimplemented>(code.name(), " names code of the model's own, which seqfuse ",
                                    "cannot run; if it computes what transformers' class does, ",
                                    "delete the field");
  }
  const Json positions = config["position_embedding_type"];
  if (encoder["positions"] && positions.TextOr("absolute") != "absolute")
    FailToSupport(positions, positions.Text());
}

Json Family::Field(const std::string& name) const {
  if (const Json alias = encoder["aliases"][name]; alias && config[alias.Text()])
    return config[alias.Text()];
  const Json given = config[name], otherwise = encoder["defaults"][name];
  return given || !otherwise ? given : otherwise;
}

Json Family::Setting(const std::string& name) const {
  const Json source = encoder["config"][name];
  return source.is_text() ? Field(source.Text()) : source;
}

int64_t Family::Size(const std::string& setting) const { return Setting(setting).Integer(kSizes); }

Activation Family::activation() const {
  using enum Activation;
  constexpr std::pair<std::string_view, Activation> kKnown[] = {{"gelu", kGelu},
                                                                {"gelu_python", kGelu},
                                                                {"gelu_new", kGeluTanh},
                                                                {"gelu_fast", kGeluTanh},
                                                                {"gelu_accurate", kGeluTanh},
                                                                {"gelu_pytorch_tanh", kGeluTanh},
                                                                {"relu", kRelu},
                                                                {"gelu_python_tanh", kGeluTanh},
                                                                {"quick_gelu", kQuickGelu},
                                                                {"silu", kSilu},
                                                                {"swish", kSilu}};
  const Json name = Setting("activation");
  for (const auto& [known, activation] : kKnown) {
    if (name.Text() == known) return activation;
  }
  FailToSupport(name, name.Text());
}

int64_t Family::Reach() const {
  const Json reach = config["sliding_window"];  // transformers makes the window twice this.
  return reach ? reach.Integer(kSizes) : Size("window") / 2;
}

int64_t Family::GlobalEvery() const {
  const Json types = config["layer_types"];
  if (!types) return Size("global_every");
  const int64_t layers = Size("num_layers");
  int64_t step = 1;
  while (step < layers && types.At(step).Text() != kGlobal) ++step;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (types.At(layer).Text() != (layer % step == 0 ? kGlobal : kLocal))
      FailToSupport(types, "not full attention at even steps from the first layer");
  }
  return step;
}

double Family::RotaryBase(bool global) const {
  const Json by_layer_type = config["rope_parameters"];
  if (by_layer_type) {
    by_layer_type.ForEachMember([](const std::string& key, const Json& value) {
      if (key != kGlobal && key != kLocal) FailToSupport(value, "set for no type of layer");
    });
  }
  const Json parameters = by_layer_type[global ? kGlobal : kLocal];
  const Json type = parameters[parameters["rope_type"] ? "rope_type" : "type"];
  if (type.TextOr("default") != "default") FailToSupport(type, type.Text());
  if (const Json base = parameters["rope_theta"]) return base.Positive();
  // transformers 4 has two fields instead, and a local one that is null means the global one.
  const bool shared = config.Has("local_rope_theta") && !config["local_rope_theta"];
  return Field(global || shared ? "global_rope_theta" : "local_rope_theta").Positive();
}

}  // namespace seqfuse::models
