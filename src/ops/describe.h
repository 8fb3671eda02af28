// The vocabulary in which each operator's file writes its description.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <limits>
#include <type_traits>

#include "base/dropout.h"
#include "cpu/kernels.h"
#include "ops/gpu_implementation.h"
#include "ops/reference.h"
#include "plan/description.h"
#include "plan/stamp.h"
#include "seqfuse/options.h"

namespace seqfuse::detail {

using enum Kind;

// Slots.

template <class Tensors, class Field>
Slot MakeSlot(Role role, const char* name, Field Tensors::* member, Kind kind,
              std::string_view pattern, unsigned traits) {
  const Tensors probe{};
  Slot slot{};
  slot.name = name;
  slot.offset = reinterpret_cast<const std::byte*>(&(probe.*member)) -
                reinterpret_cast<const std::byte*>(&probe);
  slot.is_list = std::is_same_v<Field, TensorList>;
  slot.role = role;
  slot.kind = kind;
  slot.pattern = pattern;
  slot.traits = traits;
  return slot;
}

Slot Input(const char* name, auto member, Kind kind, std::string_view pattern,
           unsigned traits = 0) {
  return MakeSlot(Role::kInput, name, member, kind, pattern, traits);
}
Slot Output(const char* name, auto member, Kind kind, std::string_view pattern,
            unsigned traits = 0) {
  return MakeSlot(Role::kOutput, name, member, kind, pattern, traits);
}
Slot Saved(const char* name, auto member, Kind kind, std::string_view pattern,
           unsigned traits = 0) {
  return MakeSlot(Role::kSaved, name, member, kind, pattern, traits);
}
Slot Bias(const char* name, auto member, std::string_view pattern) {
  return Input(name, member, kDataOrFloat32, pattern, kOptional | kLearned);
}
Slot NormParameter(const char* name, auto member, std::string_view pattern) {
  return Input(name, member, kDataOrFloat32, pattern, kOptional | kLearned | kOfNorm);
}
Slot OutputScale(auto member) {  // Its extent is bound only if it is given.
  return Input("output_scale", member, kDataOrFloat32, "scaled", kOptional | kLearned | kCpuOnly);
}
Slot OutputNormScale(auto member, std::string_view extent) {  // Likewise.
  return Input("output_norm_scale", member, kDataOrFloat32, extent,
               kOptional | kLearned | kOfNorm | kCpuOnly);
}
Slot Lora(const char* name, auto member, std::string_view pattern) {
  return Input(name, member, kDataOrFloat32, pattern, kOptional | kLearned | kCpuOnly);
}
Slot Lengths(const char* name, auto member, std::string_view pattern, unsigned traits = 0) {
  return Input(name, member, kIndex, pattern, kOptional | kLengths | traits);
}
Slot Seed(auto member) { return Input("seed", member, kInt64, "", kOptional | kSeed); }

// Options. Exported PyTorch programs hold them in the table's order, so a new one goes last.

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kMaxFloat = std::numeric_limits<float>::max();
inline constexpr double kMaxCount = 0x1p40;  // Sums and small multiples of it cannot overflow.

template <class Options, class Member>
Option Field(std::string_view name, Member Options::* member, double low = 0, double high = 1) {
  constexpr bool kMayBeUnset = std::is_class_v<Member>;
  using Value = typename decltype(std::optional(std::declval<Member>()))::value_type;
  using Held = std::conditional_t<std::is_enum_v<Value>, int64_t, Value>;
  return {.name = name,
          .get =
              [member](const void* options) {
                const std::optional<Value> value = static_cast<const Options*>(options)->*member;
                return value ? OptionValue(static_cast<Held>(*value)) : OptionValue();
              },
          .set =
              [member](void* options, OptionValue value) {
                const Held* held = std::get_if<Held>(&value);
                static_cast<Options*>(options)->*member =
                    held ? Member(static_cast<Value>(*held)) : Member();
              },
          .type = Held{},
          .may_be_unset = kMayBeUnset,
          .low = low,
          .high = high,
          .choices = {}};
}

Option Choice(std::string_view name, auto member, std::vector<std::string_view> choices) {
  Option option = Field(name, member, 0, static_cast<double>(choices.size() - 1));
  option.choices = std::move(choices);
  return option;
}
inline Option OnlyOnCpu(OptionValue value, Option option) {
  option.cpu_only.push_back(value);
  return option;
}
Option ActivationChoice(auto member) {
  Option option =
      Choice("activation", member,
             {"none", "relu", "gelu", "gelu_tanh", "silu", "quick_gelu", "sigmoid", "tanh"});
  for (const Activation value : {Activation::kQuickGelu, Activation::kSigmoid, Activation::kTanh})
    option.cpu_only.emplace_back(static_cast<int64_t>(value));
  return option;
}
Option StackedGate(auto member) { return OnlyOnCpu(true, Field("stacked_gate", member)); }
Option ZeroCentered(auto member) { return OnlyOnCpu(true, Field("zero_centered", member)); }
Option NormChoice(auto member) { return Choice("norm", member, {"none", "layer", "rms"}); }
Option Epsilon(auto member) { return Field("epsilon", member, 0, kMaxFloat); }
Option Training(auto member) {
  Option option = Field("training", member);
  option.is_training = true;
  return option;
}
Option AllowBFloat16(auto member) {
  Option option = Field("allow_bfloat16", member);
  option.allows_bfloat16 = true;
  return option;
}
Option LoraScale(auto member) { return Field("lora_scale", member, -kMaxFloat, kMaxFloat); }
Option RankCount(auto member) { return Field("nranks", member, 1, Dropout::kMaxHeads); }
Option RingId(auto member) { return Field("ring_id", member, -1, kMaxCount); }
Option DropoutLayer(auto member) {
  return Field("dropout_layer", member, 0, Dropout::kMaxLayers - 1);
}

// Implementations. Every operator has one per back end, at the same index. Completed() adds the
// GPU's after these.

template <class Op>
std::vector<Implementation> TunedThenReference() {
  std::vector<Implementation> implementations = cpu::Implementations<Op>();
  implementations.push_back(Implement<Op>(reference::kBackend, reference::Run));
  return implementations;
}

// For an operator that takes its tensors as they come. Its parts run on the back end it is given.
template <class Op>
std::vector<Implementation> OnEveryCpuBackend(Kernel<Op> kernel) {
  std::vector<Backend> backends = cpu::Backends();
  backends.push_back(reference::kBackend);
  std::vector<Implementation> implementations;
  for (Backend backend : backends) {
    backend.staging = Staging::kNone;
    implementations.push_back(Implement<Op>(backend, kernel));
  }
  return implementations;
}

// Likewise, for an operator that touches no data itself.
template <class Op>
std::vector<Implementation> OnEveryBackend(Kernel<Op> composition) {
  std::vector<Implementation> implementations = OnEveryCpuBackend<Op>(composition);
  implementations.push_back(Implement<Op>({.device = DeviceType::kCuda}, composition));
  return implementations;
}

// Descriptions.

template <class Op>
using Check = void (*)(const typename Op::Tensors&, const typename Op::Options&);

template <class Op>
struct Table {
  const char* name;
  std::vector<Slot> slots;
  std::vector<Option> options = {};
  void (*bind_options)(const typename Op::Options&, Extents&) = nullptr;
  void (*bind_tensors)(const typename Op::Tensors&, const typename Op::Options&,
                       Extents&) = nullptr;
  bool (*updates)(const typename Op::Options&) = nullptr;
  Check<Op> check = nullptr;
  Check<Op> check_data = nullptr;
  std::vector<Implementation> implementations = TunedThenReference<Op>();
  std::vector<GpuKernels> gpu_kernels = {{name}};
};

template <class Struct>
std::shared_ptr<void> NewStruct(const void* from) {
  return std::make_shared<Struct>(from ? *static_cast<const Struct*>(from) : Struct{});
}

// Sets what depends on the operator's types, and replaces the checks that are given.
template <class Op>
Description Completed(Description description, std::vector<Implementation> implementations,
                      Check<Op> check, Check<Op> check_data) {
  const auto erase = [](Check<Op> hook) {
    return [hook](const void* tensors, const void* options) {
      hook(*static_cast<const typename Op::Tensors*>(tensors),
           *static_cast<const typename Op::Options*>(options));
    };
  };
  if (check) description.check = erase(check);
  if (check_data) description.check_data = erase(check_data);
  description.implementations = std::move(implementations);
  description.tensors_type = &typeid(typename Op::Tensors);
  AddGpuImplementations(description);
  description.new_tensors = NewStruct<typename Op::Tensors>;
  description.new_options = NewStruct<typename Op::Options>;
  description.tensors_size = sizeof(typename Op::Tensors);
  description.Finish();
  return description;
}

template <class Op>
Description Build(Table<Op> table) {
  using Options = typename Op::Options;
  Description description;
  description.name = table.name;
  description.slots = std::move(table.slots);
  description.options = std::move(table.options);
  description.gpu_kernels = std::move(table.gpu_kernels);
  if constexpr (requires { &Op::Tensors::saved_plan; }) {
    description.slots.push_back(
        Output(kStampName, &Op::Tensors::saved_plan, kInt64, "", kOptional | kKept | kStamp));
  }
  if constexpr (requires { Options::ring_id; }) {
    description.sharding = [](const void* erased) {
      const auto* options = static_cast<const Options*>(erased);
      return Sharding{options->nranks, options->ring_id};
    };
  }
  if (const auto hook = table.bind_options) {
    description.bind_options = [hook](const void* options, Extents& extents) {
      hook(*static_cast<const Options*>(options), extents);
    };
  }
  if (const auto hook = table.bind_tensors) {
    description.bind_tensors = [hook](const void* tensors, const void* options, Extents& extents) {
      hook(*static_cast<const typename Op::Tensors*>(tensors),
           *static_cast<const Options*>(options), extents);
    };
  }
  if (const auto hook = table.updates) {
    description.updates = [hook](const void* options) {
      return hook(*static_cast<const Options*>(options));
    };
  }
  return Completed<Op>(std::move(description), std::move(table.implementations), table.check,
                       table.check_data);
}

// The forward operator's checks apply to `forward`, unless others are given here.
template <class Op>
Description BuildBackward(std::vector<Implementation> implementations = TunedThenReference<Op>(),
                          Check<Op> check = nullptr, Check<Op> check_data = nullptr) {
  return Completed<Op>(DeriveBackward(Describe<decltype(Op::Tensors::forward)>()),
                       std::move(implementations), check, check_data);
}

}  // namespace seqfuse::detail
