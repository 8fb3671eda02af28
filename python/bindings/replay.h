#pragma once

#include "arrays.h"

namespace seqfuse::python {

// A module's call that was one operator's, run again with no Python. See convert/_replay.py.
void BindReplay(nb::module_& module);

}  // namespace seqfuse::python
