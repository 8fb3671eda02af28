// The packer: what lies in a packed weight's memory. Only the matrix product knows that as well.
#pragma once

#include <string_view>

#include "base/arithmetic.h"
#include "base/copy.h"
#include "seqfuse/tensor.h"

namespace seqfuse {

using Layout = WeightFormat::Layout;

// A panel holds 16 outputs of an [out, in] weight, as lines with an entry for each. The last panel
// is padded with zeros. Sixteen floats are a cache line, and a whole number of vectors on every
// instruction set. What an entry is depends on the layout:
//
//   kPanels  One value.
//   kPairs   A 32-bit word of two bfloat16 values, the earlier in the high half.
//   kQuads   A 32-bit word of four int8 values, or of a run's header. See int8_format.h.
//
// Panels of quads are followed by the balance of their inputs, which all of them share.
inline constexpr int64_t kPanelWidth = 16;
inline constexpr WeightFormat kExactPanels = {.layout = Layout::kPanels};

inline constexpr int64_t kRotatedBlock = 64;
inline constexpr int64_t kInt8Run = 512;
inline constexpr int64_t kInt8HeaderWords = 2;

// Rounding an activation takes about as long as multiplying it by one panel in float32, and int8
// pads the inputs to a block. So such a weight would gain little or nothing, and stays exact.
inline bool IsTooNarrowToRound(const Tensor& weight) {
  return weight.shape[0] <= kPanelWidth || weight.shape[1] < kRotatedBlock;
}

constexpr bool HoldsWords(Layout layout) { return layout > Layout::kPanels; }

// The lines of a panel that hold its first `depth` values.
constexpr int64_t PanelLines(Layout layout, int64_t depth) {
  if (!HoldsWords(layout)) return depth;
  if (layout == Layout::kPairs) return DivideUp(depth, 2);
  return RoundUp(depth, kRotatedBlock) / 4 + DivideUp(depth, kInt8Run) * kInt8HeaderWords;
}

// The dtype of a packed weight's entries. Words count as int32.
inline DType EntryType(const Tensor& packed) {
  if (HoldsWords(packed.format.layout)) return DType::kInt32;
  return packed.format.precision == Precision::kExact ? packed.dtype : DType::kBFloat16;
}

// "exact", "bfloat16" or "int8". Any other name is an error that lists these.
Precision PrecisionNamed(std::string_view name);

// Whether the packer makes this format, on some CPU, for a weight of this dtype.
bool IsKnown(const WeightFormat& format, DType dtype);
// What `weight` would be once packed, but for its address. It refuses what cannot be packed.
Tensor PackedLike(const Tensor& weight, Precision precision);
// The format of a weight that is rounded to this precision on this CPU, however narrow it is.
WeightFormat FormatFor(const Tensor& weight, Precision precision);
// A packed weight lies in this many bytes from its address on.
int64_t PackedBytes(const Tensor& packed);

void PackWeight(const Tensor& weight, const Tensor& packed);
void UnpackWeight(const Tensor& packed, const Tensor& weight, StripCopier copy);

// weight.Slice(0, begin, count), of a packed weight too. Linear takes any such slice.
Tensor SliceOutputs(const Tensor& weight, int64_t begin, int64_t count);

}  // namespace seqfuse
