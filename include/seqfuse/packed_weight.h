#pragma once

#include "seqfuse/tensor.h"

namespace seqfuse {

// The matrix kernel reads a weight in panels of this many outputs: [panels, in, kPanelWidth].
// Sixteen floats are a cache line, and a whole number of vectors on every instruction set.
inline constexpr int64_t kPanelWidth = 16;

// A copy of an [out, in] weight in the order the matrix kernel reads it, for inference.
// Pass it wherever a forward operator takes a weight. Copy(packed, plain) unpacks it exactly.
class SEQFUSE_API PackedWeight : public Array {
 public:
  PackedWeight() = default;
  explicit PackedWeight(const Tensor& weight);
  explicit PackedWeight(const Array&& weight) : PackedWeight(weight) {}
};

}  // namespace seqfuse
