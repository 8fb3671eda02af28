// What seqfuse/_models/_generator.py wraps.
#pragma once

#include <nanobind/nanobind.h>

namespace seqfuse::python {

void BindGenerator(nanobind::module_& module);

}  // namespace seqfuse::python
