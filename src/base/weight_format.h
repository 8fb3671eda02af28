// The packer: what lies in a packed weight's memory. Only the matrix product knows that as well.
#pragma once

#include <span>
#include <string_view>

#include "base/copy.h"
#include "base/format_traits.h"
#include "seqfuse/tensor.h"

namespace seqfuse {

// Rounding an activation takes about as long as multiplying it by one panel in float32, and int8
// pads the inputs to a block. So such a weight would gain little or nothing, and stays exact.
inline bool IsTooNarrowToRound(const Tensor& weight) {
  return weight.shape[0] <= kPanelWidth ||
         weight.shape[1] < int64_t(TraitsOf(Layout::kQuads).block);
}

// Whether a product with this weight first narrows its activations, which others may then share.
inline bool NarrowsActivations(const Tensor& weight) {
  return TraitsOf(weight.format.layout).activations != Layout::kStrided;
}

// Those that a packed weight, or a slice of one, reaches into.
inline int64_t OwnPanels(const Tensor& packed) {
  return DivideUp(packed.format.first_lane + packed.shape[0], kPanelWidth);
}

// "exact", "bfloat16", "int8" or "int4". Any other name is an error that lists these.
Precision PrecisionNamed(std::string_view name);

// Whether the packer makes this format, on some CPU, for a weight of this dtype.
bool IsKnown(const WeightFormat& format, DType dtype);
// What `weight` would be once packed, but for its address. It refuses what cannot be packed.
Tensor PackedLike(const Tensor& weight, Precision precision);
// The format of a weight that is rounded to this precision on this CPU, however narrow it is.
WeightFormat FormatFor(const Tensor& weight, Precision precision);
// A packed weight lies in this many bytes from its address on.
int64_t PackedBytes(const Tensor& packed);

// `input_sizes` is as in PackedWeight.
void PackWeight(const Tensor& weight, const Tensor& packed,
                std::span<const float> input_sizes = {});
void UnpackWeight(const Tensor& packed, const Tensor& weight, StripCopier copy);

// weight.Slice(0, begin, count), of a packed weight too. Linear takes any such slice.
Tensor SliceOutputs(const Tensor& weight, int64_t begin, int64_t count);

}  // namespace seqfuse
