#include "support/pass.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include "base/weight_format.h"

#include <cmath>
#include <cstring>

#include "ops/formulas.h"
#include "plan/signature.h"
#include "plan/stamp.h"
#include "platform/crowding.h"
#include "support/gpu.h"

namespace seqfuse::test {

using detail::Description;
using detail::Role;
using detail::Slot;

namespace {

void Rewrite(Random& owner, const Slot& slot, void* tensors, const TensorList& from,
             const std::function<Tensor(const Tensor&, size_t)>& change) {
  const std::span<Tensor> changed =
      owner.List(std::ssize(from), [&](int64_t entry) { return change(from[entry], entry); });
  std::ranges::copy(changed, slot.Writable(tensors, changed).begin());
}

}  // namespace

bool Same(const std::vector<double>& a, const std::vector<double>& b) {
  return std::ranges::equal(
      a, b, [](double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); });
}

void Replace(Random& owner, const Slot& slot, size_t entry, void* tensors,
             const Tensor& replacement) {
  Rewrite(owner, slot, tensors, slot.In(tensors),
          [&](const Tensor& old, size_t index) { return index == entry ? replacement : old; });
}

Pass::Pass(const ErasedProblem& problem, DType data, uint64_t seed, Setup setup)
    : problem_(problem),
      setup_(std::move(setup)),
      data_(data),
      seed_(seed),
      random_(seed, data),
      nudges_(setup_.nudge.draw, DType::kFloat64),
      tensors_(problem.backward->new_tensors(nullptr)) {
  const Description& forward = *problem.forward;
  for (const Slot& slot : forward.slots) {
    Rewrite(random_, slot, tensors_.get(), slot.In(problem.tensors.get()),
            [&](const Tensor& given, size_t) { return Input(slot, given); });
  }
  Run(forward, setup_.implementation);
  if (setup_.nudge) NudgeSavedState();
  if (!setup_.inference) {
    for (const Slot& slot : problem.backward->slots) {
      if (!slot.is_gradient) continue;
      const Slot& source = forward.slots[forward.Find(slot.name.substr(std::strlen("grad.")))];
      Rewrite(random_, slot, tensors_.get(), source.In(tensors_.get()),
              [&](const Tensor& of, size_t entry) { return Gradient(slot, entry, of); });
    }
    Run(*problem.backward, setup_.backward_implementation.value_or(setup_.implementation));
  }
  EXPECT_TRUE(random_.GuardsIntact());
}

// Choices about one entry, which are the same in every setup.
Random Pass::About(const std::string& name) const {
  return {seed_ ^ std::hash<std::string>()(name), data_};
}

Tensor Pass::Blank(const Shape& shape, DType dtype, int64_t skew) {
  Tensor tensor(nullptr, dtype, shape);
  if (!setup_.vast || tensor.size() < 2) return random_.Poisoned(shape, dtype, skew);
  int axis = 0;
  while (shape[axis] == 1) ++axis;
  tensor.strides[axis] += (int64_t{1} << 32) / (shape[axis] - 1);
  // Only the pages that are touched take memory.
  const size_t bytes = shape[axis] * tensor.strides[axis] * SizeOf(dtype);
  tensor.data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Require(tensor.data != MAP_FAILED, "cannot map ", bytes, " bytes");
  madvise(tensor.data, bytes, MADV_NOHUGEPAGE);
  mappings_.emplace_back(tensor.data, [bytes](void* start) { munmap(start, bytes); });
  return tensor;
}

// In another layout, but broadcast where the source is.
Tensor Pass::CopyOf(const Tensor& source, DType dtype, int64_t skew) {
  const Tensor copy = Blank(Stored(source).shape, dtype, skew);
  Copy(Stored(source), copy);
  return Expanded(copy, source.shape);
}

// Equal values round alike, as in the rows of a broadcast gradient, and their errors then add up
// instead of cancelling. Odd draws do so too. Even ones break ties instead.
double Pass::Nudged(double value, double share) {
  const int draw = setup_.nudge.draw;
  const bool up =
      draw % 2 == 1 ? (std::hash<double>()(value) >> (draw % 64)) % 2 == 1 : nudges_.Chance();
  return value * (up ? 1 + share : 1 - share);
}

Tensor Pass::Nudged(const Tensor& source, double share) {
  const std::vector<double> values = Values(source);
  return nudges_.With(source.shape, DType::kFloat64,
                      [&, next = values.begin()]() mutable { return Nudged(*next++, share); });
}

void Pass::NudgeSavedState() {
  for (const Argument& argument : Arguments(*problem_.forward, tensors_.get())) {
    if (argument.slot->role == Role::kSaved && IsFloat(argument.tensor.dtype))
      Copy(Nudged(argument.tensor, kFloat32Rounding), argument.tensor);
  }
}

// Most random weights are too narrow to be rounded, so two problems in three round them anyway.
// Not one of a single input, since a plan resets the stride that a slice of it would need.
Tensor Pass::Packed(const Tensor& weight) {
  Tensor packed = PackedLike(weight, setup_.precision);
  if (seed_ % 3 != 0 && weight.shape[1] > 1) packed.format = FormatFor(weight, setup_.precision);
  packed.data = packed_.emplace_back(DType::kBool, Shape{PackedBytes(packed)}).data;
  PackWeight(weight, packed);
  return packed;
}

Tensor Pass::Input(const Slot& slot, const Tensor& given) {
  if (slot.name == detail::kStampName && !setup_.inference) return kAllocate;
  if (!given) return given;
  if (setup_.inference && !setup_.gpu && slot.has(detail::kWeight)) {
    Tensor packed = Packed(given);
    if (!setup_.in_float64) return packed;
    const Tensor rounded = Blank(given.shape, DType::kFloat64);
    Copy(packed, rounded);
    return setup_.nudge ? Nudged(rounded, setup_.nudge.of_inputs) : rounded;
  }
  if (setup_.nudge && slot.differentiable()) return Nudged(given, setup_.nudge.of_inputs);
  const DType dtype = setup_.in_float64 && IsFloat(given.dtype) ? DType::kFloat64 : given.dtype;
  const bool updated = slot.has(detail::kUpdated);
  const int64_t skew = !updated && random_.Chance(0.1) ? 1 : 0;
  const bool as_it_is = dtype == given.dtype && !updated && skew == 0 && !setup_.vast;
  return as_it_is ? given : CopyOf(given, dtype, skew);
}

Tensor Pass::Gradient(const Slot& slot, size_t entry, const Tensor& of) {
  const std::string name = slot.EntryName(entry);
  Random about = About("given " + name);
  if (!of || (slot.has(detail::kOptional) && !setup_.every_gradient && about.Chance(0.15))) {
    return {};
  }
  if (slot.role == Role::kOutput) return kAllocate;
  Shape stored = of.shape;
  if (about.Chance(0.1)) {  // As after a sum over some axes.
    for (int axis = 0; axis < stored.size(); ++axis)
      stored[axis] = about.Chance() ? 1 : stored[axis];
  }
  const Tensor values = about.Normal(stored);
  if (name == problem_.hostility.victim) problem_.hostility.Spoil(values, about);
  const Tensor gradient = CopyOf(Expanded(values, of.shape), of.dtype, about.Chance(0.1) ? 1 : 0);
  incoming[name.substr(std::strlen("grad."))] = Values(gradient);
  return setup_.nudge ? Nudged(gradient, setup_.nudge.of_inputs) : gradient;
}

void Pass::Allocate(const Description& description) {
  for (const detail::Allocation& wanted : detail::MissingOutputs(
           description, tensors_.get(), problem_.options.get(), !setup_.inference)) {
    // The tensors are still on the host, and only a CPU narrows its saved state.
    const bool is_wide = setup_.gpu && wanted.slot->has(detail::kNarrows);
    Tensor output = Blank(wanted.shape, is_wide ? DType::kFloat32 : wanted.dtype);
    Random about = About(wanted.slot->EntryName(wanted.entry));
    if (wanted.slot->is_gradient && !setup_.every_gradient && about.Chance(0.2)) {
      Copy(about.Normal(wanted.shape), output);
      output.accumulate = true;
    }
    Replace(random_, *wanted.slot, wanted.entry, tensors_.get(), output);
  }
}

void Pass::RunInGuardedWorkspace(const detail::Plan& plan) {
  const size_t bytes = detail::WorkspaceSize(plan, setup_.threads);
  constexpr size_t kGuard = 4 * kWorkspaceAlignment;
  const Array workspace(DType::kBool, {static_cast<int64_t>(bytes + 2 * kGuard)});
  auto* start = workspace.pointer<uint8_t>();
  std::memset(start, 0xFF, workspace.size());
  const auto in_float32 = [&](double value) { return Nudged(value, kFloat32Rounding); };
  const auto between_stages = [&](double value) { return Nudged(value, setup_.nudge.of_inputs); };
  if (setup_.nudge) reference::perturbation = {in_float32, between_stages};
  ResumeLockstep();
  detail::RunPlan(
      plan,
      {.threads = setup_.threads, .workspace = start + kGuard, .workspace_size_in_bytes = bytes},
      tensors_.get());
  reference::perturbation = {};
  EXPECT_EQ(std::count(start, start + kGuard, 0xFF), kGuard);
  EXPECT_EQ(std::count(start + kGuard + bytes, start + 2 * kGuard + bytes, 0xFF), kGuard);
}

void Pass::Run(const Description& description, int implementation) {
  Allocate(description);
  if (setup_.before_each_run) setup_.before_each_run(description, tensors_.get());
  const std::vector<Argument> arguments = Arguments(description, tensors_.get());
  Results inputs;
  for (const Argument& argument : arguments) {
    if (Writes(description, *argument.slot, problem_.options.get())) continue;
    inputs[argument.name] = Values(Stored(argument.tensor));
  }
  if (setup_.gpu) {
    RunOnGpu(description, tensors_.get(), problem_.options.get(), seed_, *setup_.gpu);
  } else {
    RunInGuardedWorkspace(*detail::MakePlan(description, {.implementation_index = implementation},
                                            tensors_.get(), problem_.options.get()));
  }
  for (const auto& [slot, entry, tensor, name] : arguments) {
    if (inputs.contains(name)) {
      EXPECT_TRUE(Same(Values(Stored(tensor)), inputs[name])) << name << " was written to";
    } else if (slot->role != Role::kSaved && name != detail::kStampName) {
      results[name] = Values(tensor);
    }
  }
}

}  // namespace seqfuse::test
