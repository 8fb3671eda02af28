#pragma once

#include "arrays.h"

namespace seqfuse::python {

// A beam search's log_softmax and top-k, while each row of logits is in the cache.
void BindBestTokens(nb::module_& module);

}  // namespace seqfuse::python
