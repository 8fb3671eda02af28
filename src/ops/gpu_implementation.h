#pragma once

#include "plan/description.h"

namespace seqfuse::detail {

// Ends the operator's implementations with one for each of its gpu_kernels, in libseqfuse_cuda. A
// composition has its own there already, which this completes.
void AddGpuImplementations(Description& description);

}  // namespace seqfuse::detail
