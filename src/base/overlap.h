#pragma once

#include "seqfuse/tensor.h"

namespace seqfuse::detail {

// Whether a view reaches too far for its offsets to be computed.
bool StridesOverflow(const Tensor& view);

// Whether any byte belongs to both views. Views with gaps may interleave without sharing one, like
// the column blocks of a matrix. The question is NP-complete, so strides that leave it open after
// about a millisecond count as sharing; slices of one array are settled in a few steps.
bool SharesMemory(const Tensor& a, const Tensor& b);

}  // namespace seqfuse::detail
