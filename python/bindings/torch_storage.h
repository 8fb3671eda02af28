// A PyTorch tensor keeps its shape when its storage is shrunk or freed, as FSDP and offloading do,
// and DLPack does not tell.
#pragma once

#include <nanobind/nanobind.h>

#include "seqfuse/tensor.h"

namespace seqfuse::python {

namespace nb = nanobind;

// Throws unless all of `view`, which was exported from `tensor`, lies in that tensor's storage.
using StorageCheck = void (*)(nb::handle tensor, const Tensor& view);

// The check for every array of this one's type. Null if it is not PyTorch's.
StorageCheck StorageCheckFor(nb::handle array);

}  // namespace seqfuse::python
