#pragma once

#include <span>

#include "seqfuse/tensor.h"

namespace seqfuse {

// A copy of an [out, in] weight in the order the matrix product reads it, for inference.
// Pass it wherever a forward operator takes a weight, and that call runs at its precision. It keeps
// the weight's shape and dtype. Copy(packed, plain) unpacks it: exactly, unless it was rounded.
class SEQFUSE_API PackedWeight : public Array {
 public:
  PackedWeight() = default;
  // int4 loses less if it is told how large each input usually is, as a root mean square.
  explicit PackedWeight(const Tensor& weight, Precision precision = Precision::kExact,
                        std::span<const float> input_sizes = {});
  explicit PackedWeight(const Array&& weight, Precision precision = Precision::kExact,
                        std::span<const float> input_sizes = {})
      : PackedWeight(weight, precision, input_sizes) {}
};

}  // namespace seqfuse
