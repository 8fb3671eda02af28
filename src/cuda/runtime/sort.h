#pragma once

#include "cuda/runtime/launch.h"

namespace seqfuse::cuda {

// Sorts by these bits alone, keeping the order of keys that agree in them. The result is in
// scratch.
const uint64_t* SortByBits(Context& context, const uint64_t* keys, int64_t count, Range bits);

}  // namespace seqfuse::cuda
