#pragma once

#include <nanobind/nanobind.h>

namespace seqfuse::python {

// The reader of the families' facts, for models that PyTorch holds.
void BindFamilies(nanobind::module_& module);

}  // namespace seqfuse::python
