#include "gpu_call.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "ops/registry.h"
#include "plan/gpu.h"

namespace seqfuse::python {
namespace {

bool MayHoldFault(const detail::Description& description, const void* tensors) {
  return std::ranges::any_of(description.slots, [&](const detail::Slot& slot) {
    return (slot.kind == detail::Kind::kIndex || slot.kind == detail::Kind::kFlag) &&
           !slot.has(detail::kChecked) &&
           std::ranges::any_of(slot.In(tensors), [](const Tensor& entry) {
             return entry && entry.dtype != DType::kBool;
           });
  });
}

}  // namespace

void RunOnGpu(const detail::Plan& plan, const void* tensors, nb::handle resources) {
  Require(!resources.is_none(), "arrays on a GPU must be PyTorch's, and go through seqfuse.torch");
  const size_t bytes = plan.WorkspaceSize(1);
  const auto [stream, workspace, allow_tf32, checks] =
      nb::cast<std::tuple<intptr_t, nb::object, bool, bool>>(
          resources(plan.device().index, bytes, MayHoldFault(plan.description(), tensors)));
  std::vector<nb::object> keep_alive;
  const Handle handle = {.stream = reinterpret_cast<void*>(stream),
                         .threads = 1,
                         .workspace = bytes > 0 ? ViewOf(workspace, keep_alive).data : nullptr,
                         .workspace_size_in_bytes = bytes,
                         .allow_tf32 = allow_tf32};
  const nb::gil_scoped_release unlocked;
  plan.Run(handle, tensors);
  if (checks) handle.check(plan.device().index);
}

void BindGpu(nb::module_& module) {
  module.def("runs_on_gpu_by_default", [](std::string_view name) {
    const detail::Description* description = detail::FindOperator(name);
    Require(description != nullptr, "there is no operator named ", name);
    return !description->gpu_kernels.empty() && description->gpu_kernels.front().RunByDefault();
  });
  module.def("why_no_gpu", Gpu::Unavailable);
  module.def(
      "check_gpu",
      [](int device, intptr_t stream) {
        Handle{.stream = reinterpret_cast<void*>(stream)}.check(device);
      },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace seqfuse::python
