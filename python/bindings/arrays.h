// Python arrays as Tensor views, over DLPack. Nothing here links PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "seqfuse/tensor.h"

namespace seqfuse::python {

namespace nb = nanobind;

// Views the memory of an array or a packed weight. What must outlive the view is added to
// `keep_alive`.
Tensor ViewOf(nb::handle array, std::vector<nb::object>& keep_alive);
// The same for an array that has just been allocated, and that no other thread can reach.
Tensor ViewOfNew(nb::handle array, std::vector<nb::object>& keep_alive);

}  // namespace seqfuse::python
