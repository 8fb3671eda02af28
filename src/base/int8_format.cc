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

// Multiplies each block by the Hadamard matrix, whose square is 64 times the identity. Each pass
// takes two levels of butterflies.
void Hadamard(PanelValues& values, int64_t depth) {
  for (int64_t distance = 1; distance < kRotatedBlock; distance *= 4) {
    for (int64_t step = 0; step < depth; ++step) {
      if ((step & 3 * distance) != 0) continue;
      auto &a = values[step], &b = values[step + distance];
      auto &c = values[step + 2 * distance], &d = values[step + 3 * distance];
#pragma GCC unroll 1
      for (int64_t i = 0; i < kPanelWidth; ++i) {
        const float low_sum = a[i] + b[i], low_difference = a[i] - b[i];
        const float high_sum = c[i] + d[i], high_difference = c[i] - d[i];
        a[i] = low_sum + high_sum;
        b[i] = low_difference + high_difference;
        c[i] = low_sum - high_sum;
        d[i] = low_difference - high_difference;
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

  // The outputs are innermost and not unrolled, so that GCC takes them in vectors.
  std::array<float, kPanelWidth> ranges, poison = {}, inverses;
  ranges.fill(kLeastInt8Range);
  for (int64_t step = 0; step < depth; ++step) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      const float range = ranges[i], magnitude = std::abs(values[step][i]);
      ranges[i] = magnitude > range ? magnitude : range;
      poison[i] += 0 * magnitude;  // NaN once a value is not finite.
    }
  }
  Run run;
  for (int64_t i = 0; i < kPanelWidth; ++i) {
    const bool finite = poison[i] == 0;
    // Both operands' rotations shrink them by 8. The weight's scale makes up for the two.
    run.scales[i] = finite ? ranges[i] / kLargestInt8 * kRotatedBlock : NAN;
    run.offsets[i] = 0;
    inverses[i] = finite ? kLargestInt8 / ranges[i] : 0;
    for (int64_t step = 0; !finite && step < depth; ++step) values[step][i] = 0;
  }
  for (int64_t word = 0; word < depth / 4; ++word) {
    const int64_t first = word / kBlockWords * kRotatedBlock + word % kBlockWords;
    std::array<uint32_t, kPanelWidth> words = {};
    for (int byte = 0; byte < 4; ++byte) {
      const auto& row = values[first + byte * kBlockWords];
#pragma GCC unroll 1
      for (int64_t i = 0; i < kPanelWidth; ++i) {
        constexpr float kRounder = 0x1.8p23f;  // Adding it leaves no fraction.
        const auto integer = static_cast<int32_t>(row[i] * inverses[i] + kRounder - kRounder);
        words[i] |= static_cast<uint32_t>(integer & 0xFF) << 8 * byte;
        run.offsets[i] -= 128 * integer;
      }
    }
    std::memcpy(run.integers[word], words.data(), sizeof(words));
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
