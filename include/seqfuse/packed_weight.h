#pragma once

#include "seqfuse/tensor.h"

namespace seqfuse {

// A copy of an [out, in] weight in the order the matrix product reads it, for inference.
// Pass it wherever a forward operator takes a weight, and that call runs at its precision. It keeps
// the weight's shape and dtype. Copy(packed, plain) unpacks it: exactly, unless it was rounded.
class SEQFUSE_API PackedWeight : public Array {
 public:
  PackedWeight() = default;
  explicit PackedWeight(const Tensor& weight, Precision precision = Precision::kExact);
  explicit PackedWeight(const Array&& weight, Precision precision = Precision::kExact)
      : PackedWeight(weight, precision) {}
};

}  // namespace seqfuse
