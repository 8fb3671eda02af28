// Stack and StackCache, on which the PyTorch layer and the loaders run whole models.
#pragma once

#include <nanobind/nanobind.h>

namespace seqfuse::python {

void BindStack(nanobind::module_& module);

}  // namespace seqfuse::python
