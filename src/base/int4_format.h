// A 4-bit weight is an int8 one whose integers take only 16 values, and are stored as their
// indices. So it is balanced, rotated and multiplied as int8_format.h lays down, and a byte shuffle
// decodes it.
//
// A run has the same header. Each of its lines then stands for two of int8's: the first in the low
// half of every byte, and the second in the high half.
#pragma once

#include "base/int8_format.h"

namespace seqfuse {

// The rotation leaves a block's values close to Gaussian, for which these are the levels of Lloyd
// and Max, times 127 over the largest.
alignas(16) inline constexpr std::array<int8_t, 16> kInt4Levels = {
    -127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127};
inline constexpr float kInt4Deviation = 127 / 2.733f;

// Otherwise its headers and its padding would bring a weight above 4.5 bits, and it stays at 8.
constexpr bool IsDeepEnoughForInt4(int64_t inputs) {
  return 64 * PanelLines(Layout::kOctets, inputs) <= 9 * inputs;
}

}  // namespace seqfuse
