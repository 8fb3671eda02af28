// What seqfuse/_models wraps.
#pragma once

#include <nanobind/nanobind.h>

namespace seqfuse::python {

void BindModels(nanobind::module_& module);

}  // namespace seqfuse::python
