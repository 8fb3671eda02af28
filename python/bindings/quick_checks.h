#pragma once

#include "arrays.h"

namespace seqfuse::python {

// What PyTorch's side asks before every call. As loops in Python, they would take longer than a
// small operator does.
void BindQuickChecks(nb::module_& module);

}  // namespace seqfuse::python
