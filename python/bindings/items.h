// Borrowed items of Python's containers, with none of the checks that would show in a short call.
#pragma once

#include <nanobind/nanobind.h>

namespace seqfuse::python {

namespace nb = nanobind;

inline nb::handle Item(nb::handle tuple, size_t index) {
  return NB_TUPLE_GET_ITEM(tuple.ptr(), index);
}

// Null if the dict lacks the key.
inline nb::handle Lookup(nb::handle dict, nb::handle key) {
  return PyDict_GetItem(dict.ptr(), key.ptr());
}

}  // namespace seqfuse::python
