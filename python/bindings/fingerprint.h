#pragma once

#include "arrays.h"

namespace seqfuse::python {

// A hash of an array's memory, at the speed of reading it. It tells whether a weight that others
// can write to still has the values that were packed.
void BindFingerprint(nb::module_& module);

}  // namespace seqfuse::python
