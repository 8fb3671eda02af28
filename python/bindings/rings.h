#pragma once

#include <nanobind/nanobind.h>

namespace seqfuse::python {

// Adds register_ring, for communicators whose collectives are Python functions.
void BindRings(nanobind::module_& module);

}  // namespace seqfuse::python
