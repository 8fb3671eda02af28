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

// Whether each (owner, name, value) still holds.
bool AttributesUnchanged(const nb::tuple& attributes);

}  // namespace seqfuse::python
