// A text encoder's entry in families.json, together with a checkpoint's config.json.
// python/seqfuse/torch/convert/hugging_face/_families.py says what the fields mean.
#pragma once

#include "models/json.h"
#include "seqfuse/options.h"

namespace seqfuse::models {

class Family {
 public:
  // It refuses a config that asks for something that we lack.
  explicit Family(const Json& config);

  // A field of config.json, under either of its names, or its default.
  Json Field(const std::string& name) const;
  // The same, by the name that the specification has for it in every family.
  Json Setting(const std::string& name) const;
  int64_t Size(const std::string& setting) const;

  Activation activation() const;
  // How far a query sees on either side, in a layer that has a window.
  int64_t Reach() const;
  // Layers 0, this, twice this and so on have no window.
  int64_t GlobalEvery() const;
  double RotaryBase(bool global) const;

  const Json config;
  const Json encoder;  // The paths outside the layers,
  const Json layout;   // and those within one.
};

}  // namespace seqfuse::models
