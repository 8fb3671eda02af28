#pragma once

#include "arrays.h"

namespace seqfuse::python {

// What PyTorch's side asks before every call. As loops in Python, they would take longer than a
// small operator does.
void BindQuickChecks(nb::module_& module);

// DLPack would drop a tensor's pending negation.
bool IsNegated(nb::handle tensor);

// A frozen weight's attribute "packed" or "kept". Null if a kernel cannot read that in its place.
nb::object FormOf(nb::handle weight, nb::handle form);

// Its __dict__.
nb::object DictOf(nb::handle object);

// Whether all that a Guard of guard/_guard.py has noted is still true of the module.
bool Holds(const nb::tuple& guard, nb::handle module);

}  // namespace seqfuse::python
