#include "base/int8_format.h"

#include <cmath>
#include <cstring>

namespace seqfuse {
namespace {

constexpr int64_t kBlockWords = kRotatedBlock / 4;

struct Run {
  float scales[kPanelWidth];
  int32_t offsets[kPanelWidth];
  int8_t integers[kInt8Run / 4][kPanelWidth][4];

  int8_t& At(int64_t step, int64_t output) {
    return integers[step / kRotatedBlock * kBlockWords + step % kBlockWords][output]
                   [step % kRotatedBlock / kBlockWords];
  }
  static size_t Bytes(int64_t depth) { return PanelLines(Layout::kQuads, depth) * kPanelWidth * 4; }
};

// Multiplies each block by the Hadamard matrix, whose square is 64 times the identity.
void Hadamard(PanelValues& values, int64_t depth) {
  for (int64_t distance = 1; distance < kRotatedBlock; distance *= 2) {
    for (int64_t step = 0; step < depth; ++step) {
      if ((step & distance) != 0) continue;
      const auto low = values[step], high = values[step + distance];
      for (int64_t output = 0; output < kPanelWidth; ++output) {
        values[step][output] = low[output] + high[output];
        values[step + distance][output] = low[output] - high[output];
      }
    }
  }
}

void MultiplyByFactors(PanelValues& values, int64_t depth) {
  for (int64_t step = 0; step < depth; ++step) {
    for (float& value : values[step]) value *= kRotationFactors[step % kRotatedBlock];
  }
}

}  // namespace

void QuantizeRun(PanelValues& values, int64_t depth, void* lines) {
  depth = RoundUp(depth, kRotatedBlock);
  MultiplyByFactors(values, depth);
  Hadamard(values, depth);
  Run run;
  for (int64_t output = 0; output < kPanelWidth; ++output) {
    float range = kLeastInt8Range;
    bool finite = true;
    for (int64_t step = 0; step < depth; ++step) {
      range = std::max(range, std::abs(values[step][output]));
      finite &= std::isfinite(values[step][output]);
    }
    // Both operands' rotations shrink them by 8. The weight's scale makes up for the two.
    run.scales[output] = finite ? range / kLargestInt8 * kRotatedBlock : NAN;
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves no fraction.
    const float inverse = kLargestInt8 / range;
    int32_t sum = 0;
    for (int64_t step = 0; step < depth; ++step) {
      const float scaled = finite ? values[step][output] * inverse : 0;
      sum += run.At(step, output) = static_cast<int8_t>(scaled + kRounder - kRounder);
    }
    run.offsets[output] = -128 * sum;
  }
  std::memcpy(lines, &run, Run::Bytes(depth));
}

void DequantizeRun(const void* lines, int64_t depth, PanelValues& values) {
  depth = RoundUp(depth, kRotatedBlock);
  Run run;
  std::memcpy(&run, lines, Run::Bytes(depth));
  for (int64_t step = 0; step < depth; ++step) {
    for (int64_t output = 0; output < kPanelWidth; ++output)
      values[step][output] = run.At(step, output);
  }
  Hadamard(values, depth);
  MultiplyByFactors(values, depth);
  for (int64_t step = 0; step < depth; ++step) {
    for (int64_t output = 0; output < kPanelWidth; ++output)
      values[step][output] *= run.scales[output];
  }
}

}  // namespace seqfuse
