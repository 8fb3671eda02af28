#pragma once

#include "seqfuse/tensor.h"

namespace seqfuse {

// A copy of an [out, in] weight in the order the matrix product reads it, for inference.
// Pass it wherever a forward operator takes a weight. Copy(packed, plain) unpacks it exactly.
class SEQFUSE_API PackedWeight : public Array {
 public:
  PackedWeight() = default;
  explicit PackedWeight(const Tensor& weight);
  explicit PackedWeight(const Array&& weight) : PackedWeight(weight) {}
};

}  // namespace seqfuse
