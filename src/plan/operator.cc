// The entry points behind Operator<>.
#include "seqfuse/operator.h"

#include <utility>

#include "plan/gpu.h"
#include "plan/plan_cache.h"
#include "plan/signature.h"

namespace seqfuse::detail {
namespace {

// Gives each missing output its layout, and then hands it to `finish`.
void FillInOutputs(const Description& description, void* tensors, const void* options, bool save,
                   auto finish) {
  const Slot* open_slot = nullptr;
  std::span<Tensor> entries;
  for (const Allocation& wanted : MissingOutputs(description, tensors, options, save)) {
    if (std::exchange(open_slot, wanted.slot) != wanted.slot) {
      const TensorList given = open_slot->In(tensors);
      Ownership list;
      if (open_slot->is_list)
        entries = list.emplace<std::vector<Tensor>>(given.begin(), given.end());
      entries = open_slot->Writable(tensors, entries, std::move(list));
    }
    Tensor& output = entries[wanted.entry] = LayoutAfter(*wanted.model, wanted.dtype, wanted.shape);
    output.device = description.slots[0].In(tensors)[0].device;
    finish(output);
  }
}

void Allocate(const Description& description, const Config& config, void* tensors,
              const void* options) {
  const bool save = config.save_for_backward;
  // To train, an operator that takes a stamp gets one.
  if (const Slot& last = description.slots.back(); save && last.has(kStamp) && !last.In(tensors)[0])
    GiveMemory(last.Writable(tensors, {})[0] = Tensor(nullptr, DType::kInt64, {}));
  FillInOutputs(description, tensors, options, save, GiveMemory);
}

}  // namespace

std::shared_ptr<const Plan> MakePlan(const Description& description, const Config& config,
                                     const void* tensors, const void* options) {
  return NamingErrors(description.name, [&] {
    return std::make_shared<const Plan>(description, config.implementation_index, tensors, options);
  });
}

void RunPlan(const Plan& plan, const Handle& handle, const void* tensors) {
  NamingErrors(plan.description().name, [&] {
    plan.CheckLayout(tensors);
    plan.Run(handle, tensors);
  });
}

size_t WorkspaceSize(const Plan& plan, int threads) { return plan.WorkspaceSize(threads); }
int ImplementationIndex(const Plan& plan) { return plan.implementation_index(); }

void LayOutOutputs(const Description& description, void* tensors, const void* options) {
  NamingErrors(description.name, [&] {
    FillInOutputs(description, tensors, options, false, [](Tensor&) {});
    Signature(description, tensors, options).Check();
  });
}

void AllocateOutputs(const Description& description, const Config& config, void* tensors,
                     const void* options) {
  NamingErrors(description.name, [&] {
    Allocate(description, config, tensors, options);
    Signature(description, tensors, options).Check();
  });
}

void AllocateAndCall(const Description& description, const Handle& handle, const Config& config,
                     void* tensors, const void* options) {
  NamingErrors(description.name, [&] {
    Allocate(description, config, tensors, options);
    CachedPlan(description, config.implementation_index, tensors, options)
        ->Run(handle, tensors, config.save_for_backward);
  });
}

std::vector<int> ActiveImplementations(const Description& description, DeviceType device) {
  std::vector<int> active;
  for (int index = 0; index < std::ssize(description.implementations); ++index) {
    const Implementation& implementation = description.implementations[index];
    if (implementation.backend.device == device && implementation.WhyUnavailable().empty())
      active.push_back(index);
  }
  return active;
}

std::string_view ImplementationName(const Description& description, int index) {
  Require(0 <= index && index < std::ssize(description.implementations), description.name,
          ": there is no implementation ", index);
  return description.implementations[index].backend.name;
}

}  // namespace seqfuse::detail
