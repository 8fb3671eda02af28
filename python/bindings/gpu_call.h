#pragma once

#include "arrays.h"
#include "plan/plan.h"

namespace seqfuse::python {

// Runs a plan on the GPU. resources(device, workspace bytes, whether the data may hold a fault)
// returns the stream, the workspace, whether TF32 is allowed and whether to check for a fault.
void RunOnGpu(const detail::Plan& plan, const void* tensors, nb::handle resources);

void BindGpu(nb::module_& module);

}  // namespace seqfuse::python
