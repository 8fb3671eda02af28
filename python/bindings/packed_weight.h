// seqfuse.PackedWeight.
#pragma once

#include <nanobind/nanobind.h>

#include "seqfuse/packed_weight.h"

namespace seqfuse::python {

namespace nb = nanobind;

struct BoundPackedWeight {
  PackedWeight weight;
  nb::object dtype;  // As the array that it was made from spells it.
};

void BindPackedWeight(nb::module_& module);

// A program exported from a frozen model in format 1 stores each packed weight as a constant of
// shape [out, panels, in, kPanelWidth], whose first axis is broadcast. This views one as a weight.
Tensor FromStoredPanels(const Tensor& panels);

}  // namespace seqfuse::python
