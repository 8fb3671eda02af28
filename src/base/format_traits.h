// The formats of packed weights, a row each. Only the packer and the matrix product read them.
//
// A panel holds 16 outputs of an [out, in] weight, as lines with an entry for each. The last panel
// is padded with zeros. Sixteen floats are a cache line, and a whole number of vectors on every
// instruction set.
#pragma once

#include <array>
#include <bit>

#include "base/arithmetic.h"
#include "platform/instruction_sets.h"
#include "seqfuse/tensor.h"

namespace seqfuse {

using Layout = WeightFormat::Layout;

inline constexpr int64_t kPanelWidth = 16;
inline constexpr WeightFormat kExactPanels = {.layout = Layout::kPanels};

// A product sums its depth in runs, and every format's run divides this one.
inline constexpr int64_t kLongestRun = 512;
// That many steps of depth of one panel: [depth][output]. Zeros follow the last.
using PanelValues = std::array<std::array<float, kPanelWidth>, kLongestRun>;

// Between the values of some of a panel's inputs, which packing may overwrite, and their lines.
using PackInputs = void(PanelValues& values, const Tensor& panel, Range inputs, void* lines);
using UnpackInputs = void(const void* lines, const Tensor& panel, Range inputs,
                          PanelValues& values);
PackInputs PackPairs, PackQuads, PackOctets;
UnpackInputs UnpackPairs, UnpackQuads, UnpackOctets;

struct FormatTraits {
  Layout layout;
  Precision precision = Precision::kExact;  // Of what it stores.
  WeightFormat::Scales scales = WeightFormat::Scales::kNone;
  cpu::DotProducts needs = cpu::kNoDots;  // Of the CPU, or the packer makes plain panels instead.

  // The format to which the left operand of its product is narrowed. That format's microkernel
  // multiplies this one too.
  Layout activations = Layout::kStrided;
  // Whether it can be widened for another format's microkernel.
  bool widens = true;
  // Whether its panels are followed by the balance of their inputs. See balance.h.
  bool balanced = false;

  // Steps of depth, each a power of two: in one entry, to which the depth is padded, and in a run.
  uint64_t entry = 1, block = 1, run = 256;
  int64_t header_lines = 0;  // Of each run.

  // Null if an entry is one value, and no 32-bit word.
  PackInputs* pack = nullptr;
  UnpackInputs* unpack = nullptr;
};

// In the order of `Layout`.
inline constexpr std::array<FormatTraits, 5> kFormatTraits = {{
    {.layout = Layout::kStrided},
    // Values of the weight's dtype, or of bfloat16 if that is its precision.
    {.layout = Layout::kPanels},
    // bfloat16_format.cc
    {.layout = Layout::kPairs,
     .precision = Precision::kBFloat16,
     .needs = cpu::kBFloat16Dot,
     .activations = Layout::kPairs,
     .entry = 2,
     .block = 2,
     .pack = PackPairs,
     .unpack = UnpackPairs},
    // int8_format.h
    {.layout = Layout::kQuads,
     .precision = Precision::kInt8,
     .scales = WeightFormat::Scales::kPerOutput,
     .activations = Layout::kQuads,
     .widens = false,
     .balanced = true,
     .entry = 4,
     .block = 64,
     .run = 512,
     .header_lines = 2,
     .pack = PackQuads,
     .unpack = UnpackQuads},
    // int4_format.h
    {.layout = Layout::kOctets,
     .precision = Precision::kInt4,
     .scales = WeightFormat::Scales::kPerOutput,
     .activations = Layout::kQuads,
     .widens = false,
     .balanced = true,
     .entry = 8,
     .block = 64,
     .run = 512,
     .header_lines = 2,
     .pack = PackOctets,
     .unpack = UnpackOctets},
}};

constexpr const FormatTraits& TraitsOf(Layout layout) {
  return kFormatTraits[static_cast<size_t>(layout)];
}

constexpr bool HoldsWords(Layout layout) { return layout > Layout::kPanels; }

// The lines of a panel that hold its first `depth` values, and the words of a narrowed row.
constexpr int64_t PanelLines(Layout layout, int64_t depth) {
  if (!HoldsWords(layout)) return depth;
  const FormatTraits& traits = TraitsOf(layout);
  const uint64_t padded = (depth + traits.block - 1) & -traits.block;
  const uint64_t runs = (depth + traits.run - 1) >> std::countr_zero(traits.run);
  return int64_t(padded >> std::countr_zero(traits.entry)) + int64_t(runs) * traits.header_lines;
}

// The dtype of a packed weight's entries. Words count as int32.
inline DType EntryType(const Tensor& packed) {
  if (HoldsWords(packed.format.layout)) return DType::kInt32;
  return packed.format.precision == Precision::kExact ? packed.dtype : DType::kBFloat16;
}

}  // namespace seqfuse
