// The packer: what lies in a packed weight's memory. Only the matrix product knows that as well.
#pragma once

#include "base/arithmetic.h"
#include "base/copy.h"
#include "seqfuse/tensor.h"

namespace seqfuse {

// Panels hold an [out, in] weight as [panels, in, kPanelWidth], and the last is padded with zeros.
// Sixteen floats are a cache line, and a whole number of vectors on every instruction set.
inline constexpr int64_t kPanelWidth = 16;
inline constexpr WeightFormat kExactPanels = {.layout = WeightFormat::Layout::kPanels};

// What `weight` would be once packed, but for its address.
Tensor PackedLike(const Tensor& weight);
// A packed weight lies in this many bytes from its address on.
int64_t PackedBytes(const Tensor& packed);

void PackWeight(const Tensor& weight, const Tensor& packed);
void UnpackWeight(const Tensor& packed, const Tensor& weight, StripCopier copy);

// weight.Slice(0, begin, count), of a packed weight too. Linear takes any such slice.
Tensor SliceOutputs(const Tensor& weight, int64_t begin, int64_t count);

}  // namespace seqfuse
