#include "models/family.h"

#include <algorithm>

#include "models/checkpoint.h"

namespace seqfuse::models {

extern const char kFamiliesJson[];  // The build makes it from families.json.

namespace {

// Of a model that also reads images, only the part that reads text is loaded.
Json TextConfigOf(const Json& config, const Json& facts) {
  const Json field = facts["text_configs"][config["model_type"].Text()];
  if (!field) return config;
  Require(config[field.Text()].is_object(), config[field.Text()].name(), " must be an object");
  return config.PatchedWith(config[field.Text()]);
}

Json ModelOf(const Json& config, const Json& models) {
  const Json type = config["model_type"];
  std::string name = type.Text();
  std::ranges::replace(name, '-', '_');
  if (models[name]) return Resolved(models, name);
  std::vector<std::string> known;
  models.ForEachMember([&](const std::string& family, const Json&) { known.push_back(family); });
  Fail<ErrorCode::kUnimplemented>(type.name(), " is '", type.Text(),
                                  "', and the models that seqfuse can load are ", Listed(known));
}

void CheckIsAmong(const Json& field, const Json& allowed) {
  for (int64_t i = 0; i < allowed.size(); ++i) {
    if (!field || field.Dump() == allowed.At(i).Dump()) return;
  }
  FailToSupport(field, field.is_text() ? field.Text() : field.Dump());
}

}  // namespace

const Json& KnownFacts() {
  static const Json facts = Json::Parse(kFamiliesJson, "families.json");
  return facts;
}

Json Resolved(const Json& entries, const std::string& name) {
  const Json entry = entries[name], like = entry["like"];
  Require(bool(entry), entry.name(), " is missing");
  return like ? Resolved(entries, like.Text()).PatchedWith(entry) : entry;
}

void FailToSupport(const Json& field, std::string_view value) {
  Fail<ErrorCode::kUnimplemented>(field.name(), " is ", value, ", which seqfuse lacks");
}

Family::Family(const Json& whole, const Json& live, const Json& facts)
    : config(TextConfigOf(whole, facts)),
      live(live),
      facts(facts),
      model(ModelOf(config, facts["models"])),
      layout(Resolved(facts["layouts"], model["layout"].Text())) {
  if (config["is_causal"].FlagOr(is_causal()) != is_causal())
    FailToSupport(config["is_causal"], is_causal() ? "false" : "true");
  if (config["is_decoder"].FlagOr(false) && !is_causal())
    FailToSupport(config["is_decoder"], "true");
  if (const Json crosses = config["add_cross_attention"]; crosses.FlagOr(false))
    FailToSupport(crosses, "true");
  for (const char* field : {"configuration_files", "quantization_config", "transformers_weights"}) {
    if (config[field]) FailToSupport(config[field], "set");
  }
  if (const Json layers = config["per_layer_config"])
    layers.ForEachMember([](const std::string&, const Json& own) { FailToSupport(own, "set"); });
  const Json code = config["auto_map"]["AutoModel"], known = model["own_code"];
  if (code && !(known && code.Text().ends_with(known.Text()))) {
    Fail<ErrorCode::kUnimplemented>(code.name(), " names code of the model's own, which seqfuse ",
                                    "cannot run; if it computes what transformers' class does, ",
                                    "delete the field");
  }
  if (const Json required = model["requires"]) {
    required.ForEachMember(
        [&](const std::string& name, const Json& allowed) { CheckIsAmong(Field(name), allowed); });
  }
}

Json Family::Field(const std::string& name) const {
  if (const Json alias = model["aliases"][name]; alias && config[alias.Text()])
    return config[alias.Text()];
  const Json otherwise = model["defaults"][name];
  return config.Has(name) || !otherwise ? config[name] : otherwise;  // A null turns a default off.
}

Json Family::Setting(const std::string& name) const {
  if (Json own = live["settings"][name]) return own;
  const Json source = model["config"][name];
  return source.is_text() ? Field(source.Text()) : source;
}

bool Family::is_causal() const {
  return layout["is_decoder"].FlagOr(false) && !Setting("is_bidirectional").FlagOr(false);
}

Json Family::Activation(const Json& name) const {
  Json known = facts["activations"][name.Text()];
  if (!known) FailToSupport(name, name.Text());
  return known;
}

std::string Family::LayerPath(int64_t layer) const {
  return Concat(model["layers"].Text(), '.', layer, '.');
}

bool Family::HasWindow(int64_t layer) const {
  const bool may_have = Setting("window") && Setting("has_windows").FlagOr(true);
  if (const Json types = Setting("layer_types")) {
    const Json type = types.At(layer);
    if (type.Text() == kGlobalLayer) return false;
    if (type.Text() != kLocalLayer) FailToSupport(type, type.Text());
    Require(may_have, type.name(), " is ", kLocalLayer, ", but the config gives no window");
    return true;
  }
  if (!may_have) return false;
  if (Setting("global_every")) return layer % Size("global_every") != 0;
  if (Setting("global_last_of")) return (layer + 1) % Size("global_last_of") != 0;
  const Json first = Setting("first_windowed");
  return !first || layer >= first.Integer({0, kSizes.end});
}

}  // namespace seqfuse::models
