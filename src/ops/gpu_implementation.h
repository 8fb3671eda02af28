#pragma once

#include "plan/description.h"

namespace seqfuse::detail {

// Ends the operator's implementations with "cuda": the composition that is there already, or else
// the kernel of this name in libseqfuse_cuda. After that, the LSTM has "cuda_persistent" and
// attention has "cudnn".
void CompleteGpuImplementation(Description& description);

}  // namespace seqfuse::detail
