#include "base/int4_format.h"

#include <cmath>
#include <cstring>

namespace seqfuse {
namespace {

using Lanes = std::array<float, kPanelWidth>;  // One for each output.

struct Run {
  float scales[kPanelWidth];
  int32_t offsets[kPanelWidth];
  uint32_t indices[kInt8Run / 8][kPanelWidth];

  // A step's line, and its bits in each word there.
  static constexpr std::pair<int64_t, int64_t> Place(int64_t step) {
    const auto [word, byte] = PlaceInQuads(step);
    return {word / 2, 8 * byte + 4 * (word % 2)};
  }
  static size_t Bytes(int64_t depth) {
    return PanelLines(Layout::kOctets, depth) * kPanelWidth * 4;
  }
};

// The deviation that the levels are to fit. It is the run's, unless one block is far larger than
// the rest and would be clipped.
Lanes Deviations(const PanelValues& values, int64_t depth) {
  constexpr double kShareOfLargest = 0.56;
  std::array<double, kPanelWidth> all = {}, largest = {};
  for (int64_t first = 0; first < depth; first += kRotatedBlock) {
    std::array<double, kPanelWidth> squares = {};
    for (int64_t step = first; step < first + kRotatedBlock; ++step) {
#pragma GCC unroll 1
      for (int64_t i = 0; i < kPanelWidth; ++i)
        squares[i] += double{values[step][i]} * values[step][i];
    }
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      all[i] += squares[i] / double(depth);
      largest[i] = std::max(largest[i], kShareOfLargest * squares[i] / kRotatedBlock);
    }
  }
  Lanes deviations;
  for (int64_t i = 0; i < kPanelWidth; ++i)
    deviations[i] = static_cast<float>(std::sqrt(std::max(all[i], largest[i])));
  return deviations;
}

}  // namespace

void PackOctets(PanelValues& values, const Tensor& panel, Range inputs, void* lines) {
  const int64_t depth = BalanceAndRotate(values, panel, inputs);
  const Lanes deviations = Deviations(values, depth);
  Lanes inverses, squares = {}, products = {};
  for (int64_t i = 0; i < kPanelWidth; ++i)
    inverses[i] = kInt4Deviation / std::max(deviations[i], kLeastInt8Range);

  Run run = {};
  for (int64_t step = 0; step < depth; ++step) {
    const auto [line, shift] = Run::Place(step);
    // The outputs are innermost and not unrolled, so that GCC takes them in vectors.
#pragma GCC unroll 1
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      const float value = values[step][i] * inverses[i], size = std::abs(value);
      int32_t rank = 0, level = kInt4Levels[8];
#pragma GCC unroll 7
      for (int k = 8; k < 15; ++k) {
        const int32_t beyond = size > 0.5f * float(kInt4Levels[k] + kInt4Levels[k + 1]) ? -1 : 0;
        rank -= beyond;
        level += beyond & (kInt4Levels[k + 1] - kInt4Levels[k]);
      }
      run.indices[line][i] |= uint32_t(value < 0 ? 7 - rank : 8 + rank) << shift;
      run.offsets[i] -= 128 * (value < 0 ? -level : level);
      squares[i] += size * size;
      products[i] += size * float(level);
    }
  }
  // Least squares would shrink every weight by 1%, and that adds up over a model's layers. With
  // this scale the error is at right angles to the weight. It is NaN if any value is not finite.
  for (int64_t i = 0; i < kPanelWidth; ++i)
    run.scales[i] = products[i] == 0 ? 0 : squares[i] / products[i] / inverses[i] * kRotatedBlock;
  std::memcpy(lines, &run, Run::Bytes(depth));
}

void UnpackOctets(const void* lines, const Tensor& panel, Range inputs, PanelValues& values) {
  const int64_t depth = RoundUp(inputs.size(), kRotatedBlock);
  Run run;
  std::memcpy(&run, lines, Run::Bytes(depth));
  for (int64_t step = 0; step < depth; ++step) {
    const auto [line, shift] = Run::Place(step);
    for (int64_t i = 0; i < kPanelWidth; ++i)
      values[step][i] = kInt4Levels[run.indices[line][i] >> shift & 15];
  }
  RotateBack(values, run.scales, panel, inputs);
}

}  // namespace seqfuse
