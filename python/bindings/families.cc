#include "families.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "arrays.h"
#include "interrupts.h"
#include "models/probe.h"
#include "models/tokens.h"

namespace seqfuse::python {
namespace {

using namespace nb::literals;
using namespace models;

nb::object ToPython(const Json& value) {
  return nb::module_::import_("json").attr("loads")(value.Dump());
}

// Another families.json, or if that is empty the library's own.
Json FactsIn(const std::string& text) {
  return text.empty() ? KnownFacts() : Json::Parse(text, "the facts");
}

// Each form of the block, with its quirks. In a later form, a quirk "or_x" takes the place of "x".
nb::list FormsOf(const BlockLayout& block, const Json& quirks) {
  constexpr std::array kKinds = {"linear", "norm", "tensor"};
  nb::list forms;
  for (const std::vector<Part>& choice : block.choices) {
    const auto form = nb::cast<nb::dict>(ToPython(quirks));
    quirks.ForEachMember([&](const std::string& key, const Json& value) {
      if (key.starts_with("or_") && !forms.empty()) form[key.c_str() + 3] = ToPython(value);
    });
    nb::list parts;
    for (const auto& [kind, path, slot, second_slot] : choice)
      parts.append(nb::make_tuple(kKinds[kind], path, slot, second_slot));
    form["parts"] = nb::tuple(parts);
    form["options"] = ToPython(block.options);
    forms.append(form);
  }
  return forms;
}

nb::dict ReadFamilies(const std::string& text, const std::string& other_facts) {
  const Json facts = FactsIn(other_facts), quirks = Json::Parse(text, "quirks.json");
  const auto merged = [&](const char* section, const std::string& name) {
    return Resolved(facts[section], name).PatchedWith(Resolved(quirks[section], name));
  };
  const auto all = nb::cast<nb::dict>(ToPython(quirks));
  quirks["layouts"].ForEachMember([&](const std::string& name, const Json&) {
    const Json layout = merged("layouts", name);
    const nb::object entry = all["layouts"][name.c_str()] = ToPython(layout);
    const nb::dict blocks;
    for (const BlockLayout& block : BlocksOf(layout))
      blocks[block.name.c_str()] = FormsOf(block, layout[block.name]);
    entry["blocks"] = blocks;
  });
  quirks["models"].ForEachMember([&](const std::string& name, const Json&) {
    all["models"][name.c_str()] = ToPython(merged("models", name));
  });
  quirks["activation_classes"].ForEachMember([&](const std::string& kind, const Json& name) {
    all["activation_classes"][kind.c_str()] = facts["activations"][name.Text()].Text();
  });
  return all;
}

// Views of a live model's parameters, which are good for one call.
class LiveWeights : public Weights {
 public:
  LiveWeights(const std::vector<std::string>& names, const std::vector<Tensor>& views, DType dtype)
      : dtype_(dtype) {
    for (size_t i = 0; i < names.size(); ++i) views_[names[i]] = views[i];
  }

  DType dtype() const override { return dtype_; }
  bool Has(const std::string& name) const override { return views_.contains(name); }

  // The stack checks the shapes against each other, and the config's do not matter.
  Tensor Read(const Parameter& parameter) override {
    const std::string& name = parameter.name;
    if (!Has(name)) {
      Require(parameter.use == Parameter::kVector, name, " is missing");
      return {};
    }
    const Tensor& view = views_.at(name);
    const bool is_table =
        parameter.use == Parameter::kTable || parameter.use == Parameter::kTiedTable;
    Require(!is_table || view.dtype == dtype_, name, " must be ", dtype_);
    Require(parameter.use == Parameter::kVector || view.ndim() == 2, name, " must be a matrix");
    return parameter.use == Parameter::kInOutMatrix && !view.format.packed() ? view.Transposed()
                                                                             : view;
  }

 private:
  std::map<std::string, Tensor> views_;
  DType dtype_;
};

InputSizes ProbeLive(const std::string& config, const nb::dict& weights) {
  std::vector<nb::object> keep_alive;
  std::vector<std::string> names;
  std::vector<Tensor> views;
  for (const auto [name, array] : weights) {
    names.push_back(nb::cast<std::string>(name));
    views.push_back(ViewOf(array, keep_alive));
  }
  LiveWeights source(names, views, DType::kFloat32);
  const nb::gil_scoped_release released;
  return Probe(Family(Json::Parse(config, "the config")), source);
}

bool IsSameView(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.device == b.device && a.format == b.format &&
         a.shape == b.shape && a.strides == b.strides;
}

// It keeps no weight alive, since that would stop a frozen one from being packed or freed. Each
// call hands it the weights, and it reads the model anew if one of them has moved.
class LiveModel {
 public:
  LiveModel(const std::string& config, const std::string& live, std::vector<std::string> names,
            bool gives_logits, const std::string& other_facts)
      : family_(Json::Parse(config, "the config"), Json::Parse(live, "the live settings"),
                FactsIn(other_facts)),
        names_(std::move(names)),
        output_(gives_logits ? Transformer::Output::kLogits : Transformer::Output::kStates) {}

  void Run(const nb::dict& weights, nb::handle ids, nb::handle real, nb::handle token_types,
           nb::handle y, const nb::dict& angles, bool skips_padding, bool first_only, int threads) {
    std::vector<nb::object> keep_alive;
    keep_alive.reserve(names_.size() + 8);
    const auto view = [&](nb::handle array) {
      return array.is_none() ? Tensor() : ViewOf(array, keep_alive);
    };
    const TokenBatch batch = {
        .input_ids = view(ids), .attention_mask = view(real), .token_type_ids = view(token_types)};
    TransformerStep step = {.y = view(y)};
    const std::shared_ptr<const Transformer> model = Current(weights, step.y.dtype, keep_alive);
    for (size_t type = 0; !angles.empty() && type < model->layer_types().size(); ++type) {
      for (const nb::handle table : nb::object(angles[model->layer_types()[type].c_str()]))
        step.angles.push_back(view(keep_alive.emplace_back(nb::borrow(table))));
    }
    Shape shape = batch.input_ids.shape;
    shape.push_back(model->output_size());
    Require(shape.size() == 3 && step.y.shape == shape && step.y.device == Device{} &&
                step.y.strides == Tensor(nullptr, step.y.dtype, shape).strides,
            "y must be dense, with shape ", shape, ", got ", step.y);

    const Interruptible interruptible(threads);
    if (skips_padding || (first_only && !batch.attention_mask)) {
      const Tokens tokens(*model, batch);
      std::vector<int64_t> firsts = tokens.offsets;
      firsts.erase(std::ranges::unique(firsts).begin() - 1, firsts.end());
      if (first_only) step.rows = Tensor(firsts.data(), {std::ssize(firsts)});
      return EncodeToPlaces(*model, interruptible.handle(), tokens, step);
    }
    step.ids = batch.input_ids, step.token_types = batch.token_type_ids;
    std::vector<int64_t> seen;
    const auto mask = Flattened<double>("real", batch.attention_mask, batch.input_ids.shape);
    for (int64_t row = 0; row < std::ssize(mask); ++row) {
      if (mask[row] != 0) seen.push_back(row);
    }
    if (batch.attention_mask) step.key_rows = Tensor(seen.data(), {std::ssize(seen)});
    (*model)(interruptible.handle(), step);
  }

 private:
  std::shared_ptr<const Transformer> Current(const nb::dict& weights, DType dtype,
                                             std::vector<nb::object>& keep_alive) {
    Require(weights.size() == names_.size(), "there must be ", names_.size(), " weights");
    std::vector<Tensor> views;
    views.reserve(names_.size());
    for (const auto [name, array] : weights)
      views.push_back(ViewOf(keep_alive.emplace_back(nb::borrow(array)), keep_alive));
    if (model_ && model_->dtype() == dtype && std::ranges::equal(views, views_, IsSameView))
      return model_;
    for (Tensor& view : views) view.ownership = {};
    LiveWeights source(names_, views, dtype);
    model_ = std::make_shared<Transformer>(family_, source, output_);
    views_ = std::move(views);
    return model_;
  }

  Family family_;
  std::vector<std::string> names_;
  Transformer::Output output_;
  std::vector<Tensor> views_;  // Those from which model_ was read.
  std::shared_ptr<const Transformer> model_;
};

}  // namespace

void BindFamilies(nb::module_& module) {
  module.def("read_families", ReadFamilies, "quirks"_a, "facts"_a = "",
             "The quirks, with each entry merged into the facts of the same name.");
  module.def(
      "facts_of",
      [](const std::string& model) { return ToPython(Resolved(KnownFacts()["models"], model)); },
      "model"_a);
  module.def("probe", ProbeLive, "config"_a, "weights"_a,
             "By name, how large the inputs of a decoder's matrices are.");
  nb::class_<LiveModel>(module, "Transformer", "A model in memory, from its token ids.")
      .def(nb::init<const std::string&, const std::string&, std::vector<std::string>, bool,
                    const std::string&>(),
           "config"_a, "live"_a, "names"_a, "gives_logits"_a = false, "facts"_a = "")
      .def("run", &LiveModel::Run, "weights"_a, "ids"_a, "real"_a.none(), "token_types"_a.none(),
           "y"_a, "angles"_a, "skips_padding"_a, "first_only"_a, "threads"_a,
           "The weights come in the order of their names. The angles are by the type of layer. "
           "Rows of y that it leaves out are zeros.");
}

}  // namespace seqfuse::python
