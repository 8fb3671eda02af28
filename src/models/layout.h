// Which of a layer's modules fills which slot of which operator, by an entry of "layouts".
#pragma once

#include <string>
#include <vector>

#include "models/json.h"
#include "plan/description.h"

namespace seqfuse::models {

struct Part {
  enum Kind : uint8_t { kLinear, kNorm, kTensor };

  Kind kind;
  std::string path;         // From the layer: of a module, or of the tensor itself.
  std::string slot;         // Of the module's weight, or of the tensor.
  std::string second_slot;  // Of the module's bias. It is empty if the operator has none.
};

struct BlockLayout {
  std::string name;  // "attention", "cross_attention" or "feed_forward"
  const detail::Description* description;
  Json options, first_layer_options;
  // Its linears and then its other parts. A layer has the first choice whose linears it has.
  std::vector<std::vector<Part>> choices;
};

// In the order in which they run.
std::vector<BlockLayout> BlocksOf(const Json& layout);

// Null if the operator has none of this name.
const detail::Option* FindOption(const detail::Description& description, std::string_view name);

}  // namespace seqfuse::models
