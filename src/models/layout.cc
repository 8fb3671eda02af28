#include "models/layout.h"

#include "seqfuse/feed_forward.h"
#include "seqfuse/multi_head_attention.h"

namespace seqfuse::models {
namespace {

using detail::Description;

// "query_*" stands for the slots query_weight and query_bias, and "norm_*" for a scale and a shift.
void AddParts(const Description& description, Part::Kind kind, const Json& paths,
              std::vector<Part>& parts) {
  if (!paths) return;
  paths.ForEachMember([&](const std::string& pattern, const Json& path) {
    const auto slot = [&](std::string_view word) {
      std::string name = pattern;
      if (const size_t star = name.find('*'); star != name.npos) name.replace(star, 1, word);
      return description.Find(name) < 0 ? "" : name;
    };
    const bool is_norm = kind == Part::kNorm;
    parts.push_back({kind, path.Text(), slot(is_norm ? "scale" : "weight"),
                     kind == Part::kTensor ? "" : slot(is_norm ? "shift" : "bias")});
    Require(!parts.back().slot.empty(), path.name(), " is no slot of ", description.name);
  });
}

BlockLayout BlockOf(const Json& layout, const char* name, const Description& description) {
  static const Json common = Json::Parse(R"({"add_residual": true})", "families.json");
  const Json entry = layout[name];
  BlockLayout block = {name, &description,
                       common.PatchedWith(layout["options"]).PatchedWith(entry["options"]),
                       entry["first_layer_options"]};
  for (const char* linears : {"linears", "or_linears"}) {
    if (!entry[linears]) continue;
    std::vector<Part>& parts = block.choices.emplace_back();
    AddParts(description, Part::kLinear, entry[linears], parts);
    AddParts(description, Part::kNorm, entry["norms"], parts);
    AddParts(description, Part::kTensor, entry["tensors"], parts);
  }
  Require(!block.choices.empty(), entry["linears"].name(), " is missing");
  return block;
}

}  // namespace

std::vector<BlockLayout> BlocksOf(const Json& layout) {
  std::vector blocks = {BlockOf(layout, "attention", MultiHeadAttention::description())};
  if (layout["cross_attention"])
    blocks.push_back(BlockOf(layout, "cross_attention", MultiHeadAttention::description()));
  blocks.push_back(BlockOf(layout, "feed_forward", FeedForward::description()));
  return blocks;
}

const detail::Option* FindOption(const Description& description, std::string_view name) {
  const auto found = std::ranges::find(description.options, name, &detail::Option::name);
  return found == description.options.end() ? nullptr : &*found;
}

}  // namespace seqfuse::models
