#include "models/reader.h"

#include <cmath>

#include "plan/signature.h"
#include "seqfuse/layer_norm.h"
#include "seqfuse/linear.h"
#include "seqfuse/multi_head_attention.h"

namespace seqfuse::models {
namespace {

using detail::Description;
using detail::Option;
using detail::OptionValue;

OptionValue ValueOf(const Option& option, const Json& value) {
  if (!value) return {};
  if (!option.choices.empty()) {
    const auto found = std::ranges::find(option.choices, value.Text());
    if (found == option.choices.end()) FailToSupport(value, value.Text());
    return int64_t{found - option.choices.begin()};
  }
  if (std::holds_alternative<bool>(option.type)) return value.FlagOr(false);
  if (std::holds_alternative<double>(option.type)) return value.Number();
  return value.Integer({int64_t(std::max(option.low, 0.0)), kSizes.end});
}

Shape ShapeOf(const Description& description, const std::string& slot,
              const detail::Extents& extents) {
  Shape shape;
  for (const detail::Axis& axis : description.slots[description.Find(slot)].axes) {
    const auto known = std::ranges::find_if(
        axis.choices, [&](int choice) { return extents.values[choice].has_value(); });
    Require(known != axis.choices.end(), "no setting gives the shape of ", slot);
    shape.push_back(extents.values[*known].value_or(0));
  }
  return shape;
}

}  // namespace

Block::Block(const Description& description)
    : description_(&description),
      tensors_(description.new_tensors(nullptr)),
      options_(description.new_options(nullptr)) {}

Tensor& Block::tensor(std::string_view slot) {
  return description_->slots[description_->FindEntry(slot).slot].Writable(tensors_.get(), {})[0];
}

OptionValue Block::option(std::string_view name) const {
  const Option* option = FindOption(*description_, name);
  return option != nullptr ? option->get(options_.get()) : OptionValue();
}

void Block::Set(const Option& option, const Json& value) {
  option.set(options_.get(), ValueOf(option, value));
}

void Block::SetAll(const Json& options) {
  if (!options) return;
  options.ForEachMember([&](const std::string& name, const Json& value) {
    const Option* option = FindOption(*description_, name);
    Require(option != nullptr, value.name(), " is no option of ", description_->name);
    Set(*option, value);
  });
}

// Each of the family's settings that has the name of an option gives that option.
void Reader::Configure(Block& block, const Json& own) const {
  for (const Option& option : block.description().options) {
    const std::string name(option.name);
    if (!family_.model["config"].Has(name) || own.Has(name)) continue;
    const Json setting = family_.Setting(name);
    if (!setting && option.may_be_unset) continue;
    Require(bool(setting), setting.name(), " is missing");
    if (name == "epsilon") setting.Positive();
    block.Set(option, name == "activation" ? family_.Activation(setting) : setting);
  }
  block.SetAll(own);
}

void Reader::ConfigureAttention(Block& block, int64_t layer) const {
  MultiHeadAttentionOptions& options = block.options<MultiHeadAttention>();
  if (!options.head_dim) {
    Require(options.d_model % options.n_heads == 0, family_.Setting("n_heads").name(),
            " must divide the hidden size ", options.d_model, ", got ", options.n_heads);
    options.head_dim = options.d_model / options.n_heads;
  }
  const bool by_head_dim = family_.Setting("scales_by_head_dim").FlagOr(true);
  const bool by_depth = family_.Setting("scales_by_depth").FlagOr(false);
  if (!options.scale && (by_depth || !by_head_dim)) {
    options.scale = (by_head_dim ? 1 / std::sqrt(double(*options.head_dim)) : 1) /
                    double(by_depth ? layer + 1 : 1);
  }

  if (!options.scale && family_.Setting("scale_dim"))
    options.scale = 1 / std::sqrt(family_.Setting("scale_dim").Positive());

  options.causal = family_.is_causal();
  if (!family_.HasWindow(layer)) return;
  if (options.causal) {
    options.window_left = family_.Size("window") - 1;  // A window counts the query itself.
  } else {
    options.window_left = options.window_right =
        family_.Setting("reach") ? family_.Size("reach") : family_.Size("window") / 2;
  }
}

const std::vector<Part>& Reader::ChooseParts(const BlockLayout& layout,
                                             const std::string& prefix) const {
  const auto is_there = [&](const Part& part) {
    return part.kind != Part::kLinear || weights_.Has(prefix + part.path + ".weight");
  };
  for (const std::vector<Part>& parts : layout.choices) {
    if (std::ranges::all_of(parts, is_there)) return parts;
  }
  return layout.choices.front();  // Reading it will say what is missing.
}

// Those that the operator's options bind, and those that it would learn from its tensors.
detail::Extents Reader::ExtentsOf(const Block& block) const {
  detail::Extents extents = detail::CheckOptions(block.description(), block.any_options());
  const int64_t width = family_.Size("d_model");
  const int64_t hidden = family_.Setting("hidden") || !family_.Setting("hidden_factor")
                             ? family_.Size("hidden")
                             : family_.Size("hidden_factor") * width;
  for (const char* name : {"width", "scaled", "normed"}) extents.Set(name, width);
  for (const char* name : {"gates", "activated"}) extents.Set(name, hidden);
  extents.Set("hidden", block.option("stacked_gate") == OptionValue(true) ? 2 * hidden : hidden);
  return extents;
}

Block Reader::InLayer(const BlockLayout& layout, int64_t layer) {
  const Description& description = *layout.description;
  const std::string prefix = family_.LayerPath(layer);
  Block block(description);
  Configure(block, layout.options.PatchedWith(layer == 0 ? layout.first_layer_options : Json())
                       .PatchedWith(family_.live["options"][prefix + layout.name]));
  if (layout.name == "attention") ConfigureAttention(block, layer);

  const detail::Extents extents = ExtentsOf(block);
  const auto read = [&](const std::string& slot, const std::string& name,
                        Parameter::Use use = Parameter::kVector, bool is_expected = true) {
    if (slot.empty()) return;
    block.tensor(slot) =
        weights_.Read({prefix + name, use, ShapeOf(description, slot, extents), is_expected});
  };
  const auto has_norm = [&](seqfuse::Norm kind) {
    return block.option("norm") == OptionValue(static_cast<int64_t>(kind));
  };
  const bool is_in_out = family_.layout["is_in_out"].FlagOr(false);
  const bool has_biases = family_.Setting(layout.name + "_bias").FlagOr(true);
  const bool has_shifts =
      has_norm(seqfuse::Norm::kLayer) && family_.Setting("norm_bias").FlagOr(true);
  for (const auto& [kind, path, slot, second_slot] : ChooseParts(layout, prefix)) {
    if (kind == Part::kTensor) {
      read(slot, path);
    } else if (kind == Part::kLinear) {
      read(slot, path + ".weight", is_in_out ? Parameter::kInOutMatrix : Parameter::kMatrix);
      read(second_slot, path + ".bias", Parameter::kVector,
           family_.Setting(second_slot).FlagOr(has_biases));
    } else if (slot != "norm_scale" || !has_norm(seqfuse::Norm::kNone)) {
      read(slot, path + ".weight");
      read(second_slot, path + ".bias", Parameter::kVector, has_shifts);
    }
  }
  return block;
}

// It is of the layers' kind, and has those of their common options that apply to it.
Block Reader::Norm(const std::string& path, int64_t width) {
  Block block(LayerNorm::description());
  const Json common = family_.layout["options"];
  common.ForEachMember([&](const std::string& name, const Json& value) {
    if (const Option* option = FindOption(block.description(), name)) block.Set(*option, value);
  });
  bool& is_rms = block.options<LayerNorm>().rms = common["norm"].Text() == "rms";
  Configure(block, family_.live["options"][path]);
  const bool has_shift = !is_rms && family_.Setting("norm_bias").FlagOr(true);
  block.tensor("scale") = weights_.Read({path + ".weight", Parameter::kVector, {width}});
  block.tensor("shift") = weights_.Read({path + ".bias", Parameter::kVector, {width}, has_shift});
  return block;
}

Block Reader::Linear(const std::string& path, int64_t out, int64_t in, bool has_bias) {
  Block block(seqfuse::Linear::description());
  block.tensor("weight") = weights_.Read({path + ".weight", Parameter::kHead, {out, in}});
  block.tensor("bias") = weights_.Read({path + ".bias", Parameter::kVector, {out}, has_bias});
  return block;
}

}  // namespace seqfuse::models
