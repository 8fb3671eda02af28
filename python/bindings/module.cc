// seqfuse._native. The build derives its type stub from these bindings.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "best_tokens.h"
#include "bound_operator.h"
#include "families.h"
#include "fingerprint.h"
#include "generator.h"
#include "gpu_call.h"
#include "models.h"
#include "ops/registry.h"
#include "packed_weight.h"
#include "platform/huge_pages.h"
#include "platform/team.h"
#include "quick_checks.h"
#include "replay.h"
#include "rings.h"
#include "seqfuse/lstm.h"
#include "stack.h"

namespace seqfuse::python {
namespace {

using namespace nb::literals;
using detail::Option;
using detail::Slot;

void BindErrors(nb::module_& module) {
  // PyTorch raises either of these for a bad argument, and callers catch either.
  const nb::object argument_error = nb::steal(PyErr_NewExceptionWithDoc(
      "seqfuse.ArgumentError", "A wrong shape, dtype, device or option.",
      nb::make_tuple(nb::handle(PyExc_ValueError), nb::handle(PyExc_RuntimeError)).ptr(), nullptr));
  module.attr("ArgumentError") = argument_error;
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* invalid_argument) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          // Unlike PyErr_SetString, this takes a message with a path that is not UTF-8.
          PyErr_Format(error.code() == ErrorCode::kOutOfRange      ? PyExc_IndexError
                       : error.code() == ErrorCode::kUnimplemented ? PyExc_NotImplementedError
                       : error.code() == ErrorCode::kDevice
                           ? PyExc_RuntimeError
                           : static_cast<PyObject*>(invalid_argument),
                       "%s", error.what());
        }
      },
      argument_error.ptr());
}

nb::object InPython(const Option& option, const detail::OptionValue& value) {
  const int64_t* choice = option.choices.empty() ? nullptr : std::get_if<int64_t>(&value);
  return choice != nullptr ? nb::cast(option.choices[*choice]) : nb::cast(value);
}

nb::list CpuOnlyValues(const Option& option) {
  nb::list values;
  for (const detail::OptionValue& value : option.cpu_only) values.append(InPython(option, value));
  return values;
}

nb::dict Defaults(const BoundOperator& op) {
  const std::shared_ptr<void> untouched = op.description().new_options(nullptr);
  nb::dict values;
  for (const Option& option : op.description().options)
    values[nb::cast(option.name)] = InPython(option, option.get(untouched.get()));
  return values;
}

void BindOperators(nb::module_& module) {
  nb::class_<AddedTo>(module, "AddTo", "Marks an output to be added to, not overwritten.")
      .def(nb::init<nb::object>(), "array"_a)
      .def_ro("array", &AddedTo::array);

  nb::class_<Allocator>(module, "Allocator")
      .def(nb::init<nb::object, nb::object, nb::object>(), "like"_a, "make"_a,
           "gpu_resources"_a = nb::none());

  nb::class_<Slot>(module, "Slot")
      .def_ro("name", &Slot::name)
      .def_ro("pattern", &Slot::pattern)
      .def_ro("is_list", &Slot::is_list)
      .def_prop_ro("role",
                   [](const Slot& slot) {
                     return std::array{"input", "output", "saved"}[static_cast<size_t>(slot.role)];
                   })
      .def_prop_ro("kind",
                   [](const Slot& slot) {
                     constexpr std::array kNames = {"data",  "data_or_float32", "accumulator",
                                                    "index", "int64",           "bool",
                                                    "flag"};
                     return kNames[static_cast<size_t>(slot.kind)];
                   })
      .def_prop_ro("broadcasts", [](const Slot& slot) { return slot.has(detail::kBroadcast); })
      .def_prop_ro("optional", [](const Slot& slot) { return slot.has(detail::kOptional); })
      .def_prop_ro("is_seed", [](const Slot& slot) { return slot.has(detail::kSeed); })
      .def_prop_ro("is_lengths", [](const Slot& slot) { return slot.has(detail::kLengths); })
      .def_prop_ro("is_cache", [](const Slot& slot) { return slot.has(detail::kCache); })
      .def_prop_ro("is_of_norm", [](const Slot& slot) { return slot.has(detail::kOfNorm); })
      .def_prop_ro("cpu_only", [](const Slot& slot) { return slot.has(detail::kCpuOnly); })
      .def_prop_ro("packable", [](const Slot& slot) { return slot.has(detail::kWeight); });

  nb::class_<Option>(module, "Option")
      .def_ro("name", &Option::name)
      .def_ro("choices", &Option::choices)
      .def_ro("low", &Option::low)
      .def_ro("high", &Option::high)
      .def_prop_ro("cpu_only", CpuOnlyValues)
      .def_prop_ro("type", [](const Option& option) {
        return option.choices.empty() ? std::array{"", "bool", "int", "float"}[option.type.index()]
                                      : "str";
      });

  nb::class_<BoundOperator>(module, "Operator")
      .def("call", &BoundOperator::Call, "tensors"_a, "options"_a, "wanted"_a, "save"_a,
           "allocator"_a, "threads"_a, "implementation"_a.none())
      .def("allocate", &BoundOperator::Allocate)
      .def("check", &BoundOperator::Check)
      .def_prop_ro("slots", [](const BoundOperator& op) { return op.description().slots; })
      .def_prop_ro("options", [](const BoundOperator& op) { return op.description().options; })
      .def_prop_ro("defaults", Defaults)
      .def_prop_ro("backward",
                   [](const BoundOperator& op) {
                     const detail::Description* backward = detail::BackwardOf(op.description());
                     return backward != nullptr ? std::optional(backward->name) : std::nullopt;
                   })
      .def_prop_ro("implementations", [](const BoundOperator& op) {
        std::map<int, std::string> names;
        for (const int index : detail::ActiveImplementations(op.description(), DeviceType::kCpu)) {
          names[index] = detail::ImplementationName(op.description(), index);
        }
        return names;
      });

  nb::dict operators;
  for (const detail::Description* description : detail::PublicOperators()) {
    operators[description->name.c_str()] = nb::cast(BoundOperator(*description));
  }
  module.attr("operators") = operators;
  module.def(
      "clear_cache",
      [all = nb::handle(operators.inc_ref())] {
        for (const auto [name, op] : nb::borrow<nb::dict>(all))
          nb::cast<BoundOperator&>(op).ForgetCalls();
        clear_cache();
      },
      "Empties the plan cache and frees the idle scratch.");
  module.def("return_freed_memory", ReturnFreedMemory);
}

void BindFlatLstmLayout(nb::module_& module) {
  // For each list of weights, the (offset, shape) of its entries in MXNet's flat vector.
  module.def(
      "flat_lstm_layout",
      [](int64_t size, int64_t input_size, int64_t state_size, int64_t num_layers,
         bool bidirectional, std::optional<int64_t> projection_size) {
        const FlatLstmWeights parts(Tensor(nullptr, DType::kBool, {size}), input_size,
                                    {.state_size = state_size,
                                     .num_layers = num_layers,
                                     .bidirectional = bidirectional,
                                     .projection_size = projection_size});
        const auto places = [](const std::vector<Tensor>& views) {
          nb::list list;
          for (const Tensor& view : views) {
            list.append(nb::make_tuple(reinterpret_cast<intptr_t>(view.data),
                                       std::vector(view.shape.begin(), view.shape.end())));
          }
          return list;
        };
        nb::dict layout;
        layout["weight_ih"] = places(parts.weight_ih);
        layout["weight_hh"] = places(parts.weight_hh);
        layout["weight_hr"] = places(parts.weight_hr);
        layout["bias_ih"] = places(parts.bias_ih);
        layout["bias_hh"] = places(parts.bias_hh);
        return layout;
      },
      "size"_a, "input_size"_a, "state_size"_a, "num_layers"_a, "bidirectional"_a,
      "projection_size"_a.none());
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // PyTorch's registry holds the operators until the process ends.
  BindErrors(module);
  BindOperators(module);
  BindPackedWeight(module);
  BindFlatLstmLayout(module);
  BindModels(module);
  BindGenerator(module);
  BindStack(module);
  BindFamilies(module);
  BindRings(module);
  BindGpu(module);
  BindQuickChecks(module);
  BindReplay(module);
  BindBestTokens(module);
  BindFingerprint(module);
  module.def("cached_plan_count", cached_plan_count);
  module.def("default_threads", [] { return ResolveThreads(0); });
}

}  // namespace seqfuse::python
