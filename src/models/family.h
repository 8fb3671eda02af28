// A model's entry in families.json, together with its config.json.
// docs/families.md says what the fields of an entry mean.
#pragma once

#include "models/json.h"

namespace seqfuse::models {

inline constexpr Range kSizes = {1, int64_t{1} << 31};
inline constexpr std::string_view kGlobalLayer = "full_attention";
inline constexpr std::string_view kLocalLayer = "sliding_attention";

// All of families.json.
const Json& KnownFacts();
// An entry of its "layouts" or its "models", as a merge patch of the entry that it is "like".
Json Resolved(const Json& entries, const std::string& name);

[[noreturn]] void FailToSupport(const Json& field, std::string_view value);

class Family {
 public:
  // It refuses a config that asks for something that we lack.
  explicit Family(const Json& whole, const Json& live = {}, const Json& facts = KnownFacts());

  // A field of config.json, under either of its names, or its default.
  Json Field(const std::string& name) const;
  // The same, by the name that families.json has for it in every family.
  Json Setting(const std::string& name) const;
  int64_t Size(const std::string& setting) const { return Setting(setting).Integer(kSizes); }

  bool is_causal() const;
  // The operators' name for an activation that a config names.
  Json Activation(const Json& name) const;
  std::string LayerPath(int64_t layer) const;  // It ends in a dot.
  bool HasWindow(int64_t layer) const;

  const Json config;
  // What the modules of a model in memory have now, which wins over its config: "settings", and
  // under "options" those of each lone norm by its path, and of each block by its layer's path and
  // its name.
  const Json live;
  const Json facts;
  const Json model;   // The paths outside the layers,
  const Json layout;  // and those within one.
};

}  // namespace seqfuse::models
