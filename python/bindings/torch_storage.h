// A PyTorch tensor lets go of its memory when `.data` is assigned. It also keeps its shape when its
// storage is shrunk or freed, as FSDP and offloading do. DLPack guards against neither.
#pragma once

#include <nanobind/nanobind.h>

#include "seqfuse/tensor.h"

namespace seqfuse::python {

namespace nb = nanobind;

// Returns the storage of `tensor`, and throws unless all of `view` lies in it. Null if another
// thread has given the tensor other memory since the view was exported.
using StorageHolder = nb::object (*)(nb::handle tensor, const Tensor& view);

// The one for every array of this one's type. Null if it is not PyTorch's.
StorageHolder StorageHolderFor(nb::handle array);

}  // namespace seqfuse::python
