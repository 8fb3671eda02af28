// Python arrays as Tensor views, over DLPack. Nothing here links PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "seqfuse/tensor.h"

namespace seqfuse::python {

namespace nb = nanobind;

// Views the array's memory. What must outlive the view is added to `keep_alive`.
Tensor ViewOf(nb::handle array, std::vector<nb::object>& keep_alive);

// Python holds a packed weight as an [out, panels, in, kPanelWidth] array whose first axis is
// broadcast, so that it is an ordinary array and still tells its true shape. This gives it that
// shape.
Tensor AsPacked(Tensor panels);

}  // namespace seqfuse::python
