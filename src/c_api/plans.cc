// Completing a descriptor into a plan, and executing it.
#include "c_api/support.h"
#include "plan/loose_tensors.h"
#include "plan/plan.h"
#include "plan/signature.h"
#include "plan/stamp.h"

namespace seqfuse::c_api {
namespace {

using detail::Description;
using detail::Place;
using detail::Slot;
using Layouts = decltype(seqfuse_op_desc::tensors);

// The entries of `layouts` that an operator has, in its Tensors struct.
class Arguments {
 public:
  Arguments(const Description& description, const Layouts& layouts) : struct_(description) {
    for (const auto& [name, layout] : layouts) {
      const std::string_view slot = std::string_view(name).substr(0, name.find('['));
      if (description.Find(slot) < 0 || !(layout || layout.allocate)) continue;
      names.push_back(name);
      places.push_back(description.FindEntry(name));
    }
    struct_.MakeRoom(places);
    for (size_t i = 0; i < names.size(); ++i) struct_[places[i]] = layouts.at(names[i]);
  }

  const detail::LooseTensors& tensors() const { return struct_; }

  std::vector<std::string> names;
  std::vector<Place> places;

 private:
  detail::LooseTensors struct_;
};

void LayOutMissing(const Description& description, const void* options, bool save,
                   Layouts& layouts) {
  const Arguments arguments(description, layouts);
  for (const detail::Allocation& output :
       detail::MissingOutputs(description, arguments.tensors().get(), options, save)) {
    layouts[output.slot->EntryName(output.entry)] =
        detail::LayoutAfter(*output.model, output.dtype, output.shape);
  }
}

// Adds the gradients that the propagation kind implies, where the caller has not spoken.
void AddGradients(const seqfuse_op_desc& desc, Layouts& layouts) {
  const Arguments forward(*desc.forward, layouts);
  for (size_t i = 0; i < forward.names.size(); ++i) {
    const Slot& slot = desc.forward->slots[forward.places[i].slot];
    const Tensor& of = forward.tensors()[forward.places[i]];
    if (!slot.differentiable() ||
        (desc.prop_kind == seqfuse_backward_data && slot.has(detail::kLearned)))
      continue;
    const std::string name = "grad." + forward.names[i];
    const bool follows = !layouts.contains(name) || layouts[name].allocate;
    if (follows) layouts[name] = detail::LayoutAfter(of, of.dtype, of.shape);
  }
}

}  // namespace
}  // namespace seqfuse::c_api

using namespace seqfuse;
using namespace seqfuse::c_api;

// NOLINTNEXTLINE(readability-identifier-naming)
struct seqfuse_plan : Passes {
  Arguments arguments;
  std::shared_ptr<const detail::Plan> plan = {};
  std::optional<Place> stamp_place = {};
  int64_t stamp = 0;
  bool trains = false;
  std::vector<Array> owned = {};

  // -1 if the plan does not use it.
  int64_t Find(std::string_view name) const {
    const auto found = std::ranges::find(arguments.names, name);
    return found == arguments.names.end() ? -1 : found - arguments.names.begin();
  }
};

seqfuse_status_t seqfuse_plan_create(seqfuse_plan_t* plan, seqfuse_op_desc_t desc,
                                     int32_t implementation_index) {
  return Guarded([&] {
    NotNull(plan, "plan");
    const Description& forward = *NotNull(desc, "desc")->forward;
    const bool trains = desc->prop_kind != seqfuse_forward_inference;
    const std::shared_ptr<void> options = forward.new_options(desc->options.get());
    for (const detail::Option& option : forward.options) {
      if (option.is_training && !desc->training_is_set) option.set(options.get(), trains);
    }
    Layouts layouts = desc->tensors;
    if (trains && forward.Find(detail::kStampName) >= 0) {
      layouts.emplace(detail::kStampName, kAllocate);
    }
    NamingErrors(forward.name, [&] {
      LayOutMissing(forward, options.get(), trains, layouts);
      if (desc->is_backward()) AddGradients(*desc, layouts);
    });
    const Description& description = desc->is_backward() ? *desc->backward : forward;
    auto made = std::make_unique<seqfuse_plan>(
        seqfuse_plan{{&forward, desc->backward}, {description, layouts}});
    Config config;
    if (implementation_index != -1) config.implementation_index = implementation_index;
    const void* tensors = made->arguments.tensors().get();
    made->plan = detail::MakePlan(description, config, tensors, options.get());
    if (const int64_t index = made->Find(detail::kStampName); index >= 0) {
      made->stamp_place = made->arguments.places[index];
      made->stamp = detail::Stamp(description, tensors, options.get()).value();
    }
    made->trains = trains;
    made->owned = desc->owned;
    *plan = made.release();
  });
}

void seqfuse_plan_destroy(seqfuse_plan_t plan) { delete plan; }

const char* seqfuse_plan_tensor_name(seqfuse_plan_t plan, int32_t index) {
  if (plan == nullptr || !Range{0, std::ssize(plan->arguments.names)}.contains(index))
    return nullptr;
  return plan->arguments.names[index].c_str();
}

seqfuse_status_t seqfuse_plan_query_tensor(seqfuse_plan_t plan, const char* name,
                                           seqfuse_memory_desc_t* memory) {
  return Guarded([&] {
    const int64_t index = NotNull(plan, "plan")->Find(NotNull(name, "name"));
    Require(index >= 0, plan->forward->name, ": the plan has no tensor named ", name);
    *NotNull(memory, "memory") = ToC(plan->arguments.tensors()[plan->arguments.places[index]]);
  });
}

seqfuse_status_t seqfuse_plan_workspace_size(seqfuse_plan_t plan, int32_t threads, size_t* bytes) {
  return Guarded(
      [&] { *NotNull(bytes, "bytes") = NotNull(plan, "plan")->plan->WorkspaceSize(threads); });
}

seqfuse_status_t seqfuse_execute(seqfuse_plan_t plan, const seqfuse_handle_t* handle, int32_t count,
                                 const seqfuse_arg_t* args) {
  return Guarded([&] {
    thread_local detail::LooseTensors tensors;  // Keeps its memory from one call to the next.
    tensors = NotNull(plan, "plan")->arguments.tensors();
    NamingErrors(plan->plan->description().name, [&] {
      for (int32_t i = 0; i < count; ++i) {
        const auto [name, data] = NotNull(args, "args")[i];
        if (const int64_t index = plan->Find(NotNull(name, "name")); index >= 0) {
          tensors[plan->arguments.places[index]].data = data;
        } else {
          plan->CheckName(name);
        }
      }
      // A caller who brings no stamp gets the plan's own, and so no check.
      int64_t stamp = plan->stamp;
      if (plan->stamp_place && tensors[*plan->stamp_place].data == nullptr) {
        tensors[*plan->stamp_place].data = &stamp;
      }
      plan->plan->Run(FromC(handle), tensors.get(), plan->trains);
    });
  });
}
