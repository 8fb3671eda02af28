// How both operands of an int8 product are rounded. This file does it for weights, and
// cpu/matmul/quantize.cc for activations.
//
// 1. If the weight calls for it, both operands are balanced. See balance.h.
// 2. Each block of 64 values along the depth, padded with zeros, is multiplied by fixed random
//    signs and then by the Hadamard matrix over 64. That is a rotation, up to a factor: done to
//    both operands it leaves their product alone, but it spreads an outlier over its whole block.
// 3. Each run of 512 rotated values, of one token or one output, is scaled so that the largest is
//    127, and rounded. A run's sum of products is below 2^23, so int32 and float32 both hold it.
// 4. A run is stored as two words of header, and then 16 words for each block: word j has the
//    block's values j, j + 16, j + 32 and j + 48, the first in its lowest byte. The header has the
//    scale, which is NaN if any value is not finite. A weight's also has -128 times the sum of its
//    integers, which cancels the 128 that x86 needs added to the activations. A token's has
//    its exact product with the balance's means, which every output gets.
#pragma once

#include <array>

#include "base/balance.h"
#include "base/weight_format.h"

namespace seqfuse {

inline constexpr int64_t kRotatedBlock = TraitsOf(Layout::kQuads).block;
inline constexpr int64_t kInt8Run = TraitsOf(Layout::kQuads).run;
inline constexpr int64_t kInt8HeaderWords = TraitsOf(Layout::kQuads).header_lines;

// A step's word after the header, and its byte in that.
constexpr std::pair<int64_t, int64_t> PlaceInQuads(int64_t step) {
  constexpr int64_t kWords = kRotatedBlock / 4;
  return {step / kRotatedBlock * kWords + step % kWords, step % kRotatedBlock / kWords};
}

// The signs, over 64 so that no sum of a block can overflow.
inline constexpr std::array<float, kRotatedBlock> kRotationFactors = [] {
  constexpr uint64_t kSigns = 0x9E37'79B9'7F4A'7C15;  // The golden ratio's first bits.
  std::array<float, kRotatedBlock> factors = {};
  for (int i = 0; i < kRotatedBlock; ++i)
    factors[i] = ((kSigns >> i & 1) != 0 ? -1.0f : 1.0f) / kRotatedBlock;
  return factors;
}();

inline constexpr float kLargestInt8 = 127;
// A run's largest value counts as at least this, so that its scale and the inverse are both normal.
inline constexpr float kLeastInt8Range = 0x1p-118f;

// A weight's last panel is followed by one of these for each run.
struct RunBalance {
  std::array<float, kInt8Run> factors;  // Times kRotationFactors.
  std::array<float, kInt8Run> means;
  int32_t applies, has_means;  // If the weight needs no balance, all is zero.
  // For each of the weight's exact inputs: 1 more than its place in this run, or 0.
  std::array<int32_t, kMostExactInputs> exact_inputs;
  std::array<int32_t, 10> padding;  // To a cache line.

  // Calls body(which exact input, its place) on those among the first `inputs`.
  template <class Body>
  void ForEachExactInput(int64_t inputs, const Body& body) const {
    for (int which = 0; which < kMostExactInputs; ++which) {
      if (exact_inputs[which] > 0 && exact_inputs[which] <= inputs)
        body(which, exact_inputs[which] - 1);
    }
  }
};

// And those by room for the weights of the exact inputs: one of these for each panel, the last
// panel's first.
using ExactWeights = std::array<std::array<float, kPanelWidth>, kMostExactInputs>;

// The bytes of both.
constexpr int64_t BalanceBytes(int64_t inputs) {
  return DivideUp(inputs, kInt8Run) * int64_t{sizeof(RunBalance)} +
         DivideUp(MostOutputsForExactInputs(inputs), kPanelWidth) * int64_t{sizeof(ExactWeights)};
}

// Where they lie, from some run and some panel on. The next panel's exact weights come before.
struct BalancePlaces {
  RunBalance* runs;
  ExactWeights* exact_weights;
};
// For a panel that is the first of the weight's last `panels`, which have `lines` each.
inline BalancePlaces BalanceAfter(void* panel, Layout layout, int64_t panels, int64_t lines,
                                  int64_t run) {
  const int64_t count = layout == Layout::kQuads
                            ? DivideUp(lines, PanelLines(Layout::kQuads, kInt8Run))
                            : DivideUp(lines, PanelLines(Layout::kOctets, kInt8Run));
  const intptr_t runs = reinterpret_cast<intptr_t>(panel) + panels * lines * kPanelWidth * 4;
  const intptr_t exact_weights =
      runs + count * int64_t{sizeof(RunBalance)} + (panels - 1) * int64_t{sizeof(ExactWeights)};
  return {reinterpret_cast<RunBalance*>(runs) + run,
          reinterpret_cast<ExactWeights*>(exact_weights)};
}
// That number of panels, for a balanced weight or any slice of one. A slice's strides have no other
// use, so the last one steps over the panels that were cut off its end: it is 1 more than those.
inline int64_t PanelsToBalance(const Tensor& packed) {
  return OwnPanels(packed) - 1 + packed.strides[1];
}

void StoreBalance(const std::optional<Balance>& balance, const Tensor& packed);

// Steps 1 and 2 on a run of a panel. Returns its depth with the padding.
int64_t BalanceAndRotate(PanelValues& values, const Tensor& panel, Range inputs);
// From a run's integers back to the weight's values.
void RotateBack(PanelValues& values, const float* scales, const Tensor& panel, Range inputs);

}  // namespace seqfuse
