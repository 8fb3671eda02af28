// Runs any operator many times from C++ or from C, on plans and buffers that are kept.
#include <vector>

#include "c_api/support.h"
#include "plan/loose_tensors.h"

namespace seqfuse {
namespace {

// A forward or backward call, made ready for both interfaces.
struct Pass {
  seqfuse_plan_t c_plan;
  std::vector<seqfuse_arg_t> c_arguments;
  std::shared_ptr<const detail::Plan> plan;
  detail::LooseTensors tensors;
};
using Program = std::vector<Pass>;

}  // namespace

#pragma GCC visibility push(default)

extern "C" void* seqfuse_program_new() { return new Program; }

extern "C" void seqfuse_program_delete(void* program) {
  const std::unique_ptr<Program> passes(static_cast<Program*>(program));
  for (const Pass& pass : *passes) seqfuse_plan_destroy(pass.c_plan);
}

// Takes over `c_plan`, which was made from `desc`. `data` has a pointer for each of its tensors.
extern "C" seqfuse_status_t seqfuse_program_add(void* program, seqfuse_op_desc_t desc,
                                                seqfuse_plan_t c_plan, void* const* data) {
  return c_api::Guarded([&] {
    const detail::Description& description =
        *(desc->is_backward() ? desc->backward : desc->forward);
    Pass& pass = static_cast<Program*>(program)->emplace_back(
        Pass{.c_plan = c_plan, .tensors = detail::LooseTensors(description)});
    std::vector<detail::Place> places;
    for (int i = 0; const char* name = seqfuse_plan_tensor_name(c_plan, i); ++i) {
      pass.c_arguments.push_back({name, data[i]});
      places.push_back(description.FindEntry(name));
    }
    pass.tensors.MakeRoom(places);
    for (size_t i = 0; i < places.size(); ++i) {
      seqfuse_memory_desc_t layout{};
      seqfuse_plan_query_tensor(c_plan, pass.c_arguments[i].name, &layout);
      pass.tensors[places[i]] = c_api::FromC(layout);
      pass.tensors[places[i]].data = data[i];
    }
    pass.plan = detail::MakePlan(description, {}, pass.tensors.get(), desc->options.get());
  });
}

// RunPlan() is the whole body of a typed plan's operator().
extern "C" seqfuse_status_t seqfuse_program_run_from_cpp(void* program, int count) {
  return c_api::Guarded([&] {
    for (int i = 0; i < count; ++i) {
      for (const Pass& pass : *static_cast<Program*>(program))
        detail::RunPlan(*pass.plan, {}, pass.tensors.get());
    }
  });
}

extern "C" seqfuse_status_t seqfuse_program_run_from_c(void* program, int count) {
  for (int i = 0; i < count; ++i) {
    for (const Pass& pass : *static_cast<Program*>(program)) {
      const seqfuse_status_t status = seqfuse_execute(
          pass.c_plan, nullptr, int32_t(pass.c_arguments.size()), pass.c_arguments.data());
      if (status != seqfuse_success) return status;
    }
  }
  return seqfuse_success;
}

#pragma GCC visibility pop

}  // namespace seqfuse
