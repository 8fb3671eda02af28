#include "generator.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/weight_format.h"
#include "interrupts.h"
#include "seqfuse/generator.h"

namespace seqfuse::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

using Ids = std::vector<int64_t>;

// It hands each token over once. Its wrapper lets one thread use it at a time.
class ReportingGeneration : public Generation {
 public:
  // A sample's index, its tokens since the last report, and whether the last is an end token.
  using News = std::tuple<int64_t, Ids, bool>;

  ReportingGeneration(const GeneratorModel& model, std::span<const Prompt> prompts)
      : Generation(model, prompts), reported_(prompts.size()) {}

  std::vector<News> Advance(bool to_the_end, int threads) {
    const Interruptible call(threads);
    do Step(call.handle());
    while (to_the_end && !done());
    std::vector<News> news;
    for (int64_t sample = 0; sample < std::ssize(reported_); ++sample) {
      const std::span fresh = tokens(sample).subspan(reported_[sample]);
      if (fresh.empty()) continue;
      news.emplace_back(sample, Ids(fresh.begin(), fresh.end()),
                        ending(sample) == Ending::kEndToken);
      reported_[sample] += fresh.size();
    }
    return news;
  }

 private:
  std::vector<size_t> reported_;
};

void BindModel(nb::module_& module) {
  nb::class_<GeneratorModel>(module, "GeneratorModel")
      .def(
          "__init__",
          [](GeneratorModel* self, const nb::bytes& folder, const std::string& precision,
             bool generation_defaults) {
            const std::string_view path(folder.c_str(), folder.size());
            Require(path.find('\0') == path.npos, "a path cannot hold a null byte");
            const nb::gil_scoped_release released;
            new (self) GeneratorModel(path, {PrecisionNamed(precision), generation_defaults});
          },
          "folder"_a, "precision"_a, "generation_defaults"_a)
      .def_prop_ro("vocabulary_size", &GeneratorModel::vocabulary_size)
      .def_prop_ro("max_tokens", &GeneratorModel::max_tokens)
      .def_prop_ro("end_tokens", [](const GeneratorModel& self) {
        return Ids(self.end_tokens().begin(), self.end_tokens().end());
      });
}

void BindGeneration(nb::module_& module) {
  using Options = GenerateOptions;
  nb::class_<Options>(module, "GenerateOptions")
      .def(nb::init())
      .def_rw("max_new_tokens", &Options::max_new_tokens)
      .def_rw("end_tokens", &Options::end_tokens)
      .def_rw("repetition_penalty", &Options::repetition_penalty)
      .def_rw("temperature", &Options::temperature)
      .def_rw("top_k", &Options::top_k)
      .def_rw("top_p", &Options::top_p)
      .def_rw("min_p", &Options::min_p)
      .def_rw("draft", &Options::draft)
      .def_rw("reuse_prefix", &Options::reuse_prefix);

  nb::class_<ReportingGeneration>(module, "Generation")
      .def("__init__",
           [](ReportingGeneration* self, const GeneratorModel& model, const std::vector<Ids>& ids,
              const Options& options, const std::vector<std::optional<uint64_t>>& seeds) {
             std::vector<Prompt> prompts;
             for (size_t sample = 0; sample < ids.size(); ++sample)
               prompts.emplace_back(Prompt{ids[sample], options}).options.seed = seeds.at(sample);
             new (self) ReportingGeneration(model, prompts);
           })
      .def("advance", &ReportingGeneration::Advance)
      .def("stop", [](ReportingGeneration& self, int64_t sample) { self.Stop(sample); })
      .def_prop_ro("done", [](const ReportingGeneration& self) { return self.done(); });
}

}  // namespace

void BindGenerator(nb::module_& module) {
  BindModel(module);
  BindGeneration(module);
}

}  // namespace seqfuse::python
