#include "models.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "base/weight_format.h"
#include "interrupts.h"
#include "models/classifier.h"
#include "models/pooling.h"
#include "models/recurrent_network.h"
#include "models/text_encoder.h"

namespace seqfuse::python {
namespace {

using namespace nb::literals;
using models::Classifier;
using models::TextEncoder;
using models::TextRecipe;

// Arrays by name, where None and a missing name are both left out.
class NamedArrays {
 public:
  explicit NamedArrays(nb::dict arrays) : arrays_(std::move(arrays)) {}

  Tensor operator[](const char* name) {
    if (!arrays_.contains(name) || arrays_[name].is_none()) return {};
    return NamingErrors(name, [&] { return ViewOf(nb::object(arrays_[name]), keep_alive_); });
  }

 private:
  nb::dict arrays_;
  std::vector<nb::object> keep_alive_;
};

std::filesystem::path PathOf(const nb::bytes& path) {
  const std::string_view text(path.c_str(), path.size());
  Require(text.find('\0') == text.npos, "a path cannot hold a null byte");
  return text;
}

// Runs body(batch, y, handle) without the GIL.
template <class Model>
void RunOnBatch(nb::dict given, std::optional<int64_t> prompt_tokens, int threads,
                FunctionRef<void(const TokenBatch&, const Tensor&, const Handle&)> body) {
  NamedArrays arrays(std::move(given));
  const TokenBatch batch = {arrays["input_ids"], arrays["attention_mask"], arrays["token_type_ids"],
                            arrays["token_offsets"], prompt_tokens};
  const Tensor y = arrays["y"];
  const Interruptible call(threads);
  NamingErrors(Model::kName, [&] { body(batch, y, call.handle()); });
}

template <class Model, class Options>
void Load(Model* self, const nb::bytes& folder, const Options& options) {
  const std::filesystem::path path = PathOf(folder);
  const nb::gil_scoped_release released;
  new (self) Model(NamingErrors(Model::kName, [&] { return Model::Load(path, options); }));
}

// These are the insides of the public classes, since only Python can follow a text's recipe.
template <class Model>
nb::class_<Model> BindTextModel(nb::module_& module, const char* name) {
  return nb::class_<Model>(module, name)
      .def("text_recipe", [](const Model& self) { return self.text.get(); })
      .def("check_takes_ids",
           [](const Model& self) { NamingErrors(Model::kName, [&] { self.takes_ids.get(); }); })
      .def_ro("max_tokens", &Model::max_tokens)
      .def_prop_ro("vocabulary_size",
                   [](const Model& self) { return self.transformer.vocabulary_size(); });
}

void BindTextRecipe(nb::module_& module) {
  nb::class_<TextRecipe>(module, "TextRecipe")
      .def_prop_ro("tokenizer_folder",
                   [](const TextRecipe& self) { return nb::bytes(self.tokenizer_folder.c_str()); })
      .def_ro("prompts", &TextRecipe::prompts)
      .def_ro("default_prompt", &TextRecipe::default_prompt)
      .def_ro("lower_cases", &TextRecipe::lower_cases)
      .def_ro("tokenizer_settings", &TextRecipe::tokenizer_settings);
}

void BindEncoder(nb::module_& module) {
  BindTextModel<TextEncoder>(module, "EncoderModel")
      .def(
          "__init__",
          [](TextEncoder* self, const nb::bytes& folder, const std::string& precision,
             const std::optional<std::string>& pooling, std::optional<bool> normalize,
             bool prepared_text) {
            EncoderModelOptions options = {PrecisionNamed(precision), std::nullopt, normalize,
                                           prepared_text};
            if (pooling) options.pooling = models::PoolingNamed(*pooling);
            Load(self, folder, options);
          },
          "folder"_a, "precision"_a, "pooling"_a.none(), "normalize"_a.none(), "prepared_text"_a)
      .def("states",
           [](const TextEncoder& self, nb::dict arrays, int threads) {
             RunOnBatch<TextEncoder>(std::move(arrays), {}, threads,
                                     [&](const auto&... all) { self.States(all...); });
           })
      .def(
          "embed",
          [](const TextEncoder& self, nb::dict arrays, std::optional<int64_t> prompt_tokens,
             int threads) {
            RunOnBatch<TextEncoder>(
                std::move(arrays), prompt_tokens, threads,
                [&](const TokenBatch& batch, const Tensor& y, const Handle& handle) {
                  self.Embed(batch, y.shape[-1], y, handle);
                });
          },
          "arrays"_a, "prompt_tokens"_a.none(), "threads"_a)
      .def("untruncated_size",
           [](const TextEncoder& self) { return self.embedding.get().readout.head.output_size(); })
      .def_prop_ro("has_default_pooling",
                   [](const TextEncoder& self) { return self.embedding.get().has_default_pooling; })
      .def_prop_ro("hidden_size",
                   [](const TextEncoder& self) { return self.transformer.hidden_size(); })
      .def_prop_ro("embedding_size", &TextEncoder::embedding_size);
}

void BindClassifier(nb::module_& module) {
  BindTextModel<Classifier>(module, "ClassifierModel")
      .def(
          "__init__",
          [](Classifier* self, const nb::bytes& folder, const std::string& precision,
             bool prepared_text) {
            Load(self, folder, ClassifierModelOptions{PrecisionNamed(precision), prepared_text});
          },
          "folder"_a, "precision"_a, "prepared_text"_a)
      .def(
          "score",
          [](const Classifier& self, nb::dict arrays, const std::string& scores,
             std::optional<int64_t> prompt_tokens, int threads) {
            RunOnBatch<Classifier>(
                std::move(arrays), prompt_tokens, threads,
                [&](const TokenBatch& batch, const Tensor& y, const Handle& handle) {
                  self.Score(batch, models::ScoresNamed(scores), y, handle);
                });
          },
          "arrays"_a, "scores"_a, "prompt_tokens"_a.none(), "threads"_a)
      .def_ro("labels", &Classifier::labels)
      .def_prop_ro("labels_tokens",
                   [](const Classifier& self) { return self.readout.modes.empty(); });
}

void BindRecurrent(nb::module_& module) {
  const auto size = [](int64_t RecurrentSizes::* member) {
    return [member](const RecurrentModel& self) { return self.sizes().*member; };
  };
  nb::class_<RecurrentModel>(module, "RecurrentModel")
      .def(
          "__init__",
          [](RecurrentModel* self, const nb::bytes& file, const std::optional<std::string>& prefix,
             const std::string& precision, const std::optional<std::string>& nonlinearity) {
            RecurrentModelOptions options = {prefix, PrecisionNamed(precision)};
            if (nonlinearity) options.nonlinearity = models::NonlinearityNamed(*nonlinearity);
            const std::filesystem::path path = PathOf(file);
            const nb::gil_scoped_release released;
            new (self) RecurrentModel(path, options);
          },
          "file"_a, "prefix"_a.none(), "precision"_a, "nonlinearity"_a.none())
      .def("run",
           [](const RecurrentModel& self, nb::dict given, int threads) {
             NamedArrays arrays(std::move(given));
             const SequenceBatch batch = {arrays["x"],  arrays["lengths"], arrays["hx"],
                                          arrays["cx"], arrays["y"],       arrays["hy"],
                                          arrays["cy"]};
             const nb::gil_scoped_release released;
             self.Run(batch, threads);
           })
      .def_prop_ro("kind",
                   [](const RecurrentModel& self) { return models::NameOf(self.sizes().kind); })
      .def_prop_ro("input_size", size(&RecurrentSizes::input_size))
      .def_prop_ro("hidden_size", size(&RecurrentSizes::hidden_size))
      .def_prop_ro("h_size", size(&RecurrentSizes::h_size))
      .def_prop_ro("num_layers", size(&RecurrentSizes::num_layers))
      .def_prop_ro("directions", size(&RecurrentSizes::directions));
}

// Its wrapper holds a lock around each method, and gives it dense float32 arrays.
void BindStream(nb::module_& module) {
  nb::class_<RecurrentStream>(module, "RecurrentStream")
      .def(nb::init<const RecurrentModel&, int64_t, int64_t>())
      .def("run",
           [](RecurrentStream& self, nb::handle x, nb::handle y) {
             std::vector<nb::object> keep_alive;
             const Tensor from = ViewOf(x, keep_alive), to = ViewOf(y, keep_alive);
             const nb::gil_scoped_release released;
             self(std::span(from.pointer<float>(), from.size()),
                  std::span(to.pointer<float>(), to.size()));
           })
      .def("reset", &RecurrentStream::Reset)
      .def("copy_state", [](const RecurrentStream& self, nb::dict given) {
        NamedArrays arrays(std::move(given));
        const Tensor hx = arrays["hx"], cx = arrays["cx"], hy = arrays["hy"], cy = arrays["cy"];
        for (const auto& [from, to] :
             {std::pair(hx, self.h()), {cx, self.c()}, {self.h(), hy}, {self.c(), cy}}) {
          if (from && to) Copy(from, to);
        }
      });
}

}  // namespace

void BindModels(nb::module_& module) {
  BindTextRecipe(module);
  BindEncoder(module);
  BindClassifier(module);
  BindRecurrent(module);
  BindStream(module);
}

}  // namespace seqfuse::python
