#include "models.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "arrays.h"
#include "base/weight_format.h"
#include "interrupts.h"
#include "models/pooling.h"
#include "models/recurrent_network.h"

namespace seqfuse::python {
namespace {

using namespace nb::literals;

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

void BindEncoder(nb::module_& module) {
  nb::class_<EncoderModel>(module, "EncoderModel")
      .def(
          "__init__",
          [](EncoderModel* self, const nb::bytes& folder, const std::string& precision,
             const std::optional<std::string>& pooling, std::optional<bool> normalize,
             bool prepared_text) {
            EncoderModelOptions options = {PrecisionNamed(precision), std::nullopt, normalize,
                                           prepared_text};
            if (pooling) options.pooling = models::PoolingNamed(*pooling);
            const std::filesystem::path path = PathOf(folder);
            const nb::gil_scoped_release released;
            new (self) EncoderModel(path, options);
          },
          "folder"_a, "precision"_a, "pooling"_a.none(), "normalize"_a.none(), "prepared_text"_a)
      .def("run",
           [](const EncoderModel& self, nb::dict given, bool pooled, int threads) {
             NamedArrays arrays(std::move(given));
             const TokenBatch batch = {arrays["input_ids"], arrays["attention_mask"],
                                       arrays["token_type_ids"], arrays["token_offsets"]};
             const Tensor y = arrays["y"];
             const Interruptible call(threads);
             pooled ? self.Embed(batch, y, call.handle()) : self(batch, y, call.handle());
           })
      .def_prop_ro("hidden_size", &EncoderModel::hidden_size)
      .def_prop_ro("embedding_size", &EncoderModel::embedding_size)
      .def_prop_ro("vocabulary_size", &EncoderModel::vocabulary_size)
      .def_prop_ro("max_tokens", &EncoderModel::max_tokens);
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
  BindEncoder(module);
  BindRecurrent(module);
  BindStream(module);
}

}  // namespace seqfuse::python
