#include "base/int8_format.h"

#include <cmath>
#include <cstring>

namespace seqfuse {
namespace {

static_assert(kInt8Run == kLongestRun, "the packer hands over one run at a time");
constexpr int64_t kBlockWords = kRotatedBlock / 4;

struct Run {
  float scales[kPanelWidth];
  int32_t offsets[kPanelWidth];
  int8_t integers[kInt8Run / 4][kPanelWidth][4];

  int8_t& At(int64_t step, int64_t output) {
    return integers[PlaceInQuads(step).first][output][PlaceInQuads(step).second];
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

BalancePlaces BalanceOfRun(const Tensor& panel, Range inputs) {
  const Layout layout = panel.format.layout;
  return BalanceAfter(panel.data, layout, PanelsToBalance(panel),
                      PanelLines(layout, panel.shape[1]), inputs.begin / kInt8Run);
}

void Apply(BalancePlaces places, PanelValues& values, int64_t inputs) {
  const RunBalance& balance = *places.runs;
  balance.ForEachExactInput(
      inputs, [&](int which, int64_t step) { (*places.exact_weights)[which] = values[step]; });
  for (int64_t step = 0; balance.applies != 0 && step < inputs; ++step) {
    const float factor = balance.factors[step], mean = balance.means[step];
    const float inverse = factor == 0 ? 0 : kRotationFactors[step % kRotatedBlock] / factor;
    for (float& value : values[step]) value = (value - mean) * inverse;
  }
}

void Undo(BalancePlaces places, PanelValues& values, int64_t inputs) {
  const RunBalance& balance = *places.runs;
  for (int64_t step = 0; balance.applies != 0 && step < inputs; ++step) {
    const float factor = balance.factors[step] / kRotationFactors[step % kRotatedBlock];
    for (float& value : values[step]) value = value * factor + balance.means[step];
  }
  balance.ForEachExactInput(
      inputs, [&](int which, int64_t step) { values[step] = (*places.exact_weights)[which]; });
}

}  // namespace

void StoreBalance(const std::optional<Balance>& balance, const Tensor& packed) {
  const int64_t inputs = packed.shape[1];
  RunBalance* runs = BalanceOfRun(packed, {0, inputs}).runs;
  std::memset(runs, 0, BalanceBytes(inputs));
  if (!balance) return;
  for (int64_t input = 0, exact = 0; input < inputs; ++input) {
    RunBalance& run = runs[input / kInt8Run];
    const auto step = static_cast<int32_t>(input % kInt8Run);
    run.applies = 1;
    run.factors[step] = balance->factors[input] * kRotationFactors[step % kRotatedBlock];
    if (run.factors[step] == 0) run.exact_inputs[exact++] = step + 1;
    run.means[step] = balance->means.empty() ? 0 : balance->means[input];
    if (run.means[step] != 0) run.has_means = 1;
  }
}

int64_t BalanceAndRotate(PanelValues& values, const Tensor& panel, Range inputs) {
  Apply(BalanceOfRun(panel, inputs), values, inputs.size());
  const int64_t depth = RoundUp(inputs.size(), kRotatedBlock);
  MultiplyByFactors(values, depth);
  Hadamard(values, depth);
  return depth;
}

void RotateBack(PanelValues& values, const float* scales, const Tensor& panel, Range inputs) {
  const int64_t depth = RoundUp(inputs.size(), kRotatedBlock);
  Hadamard(values, depth);
  MultiplyByFactors(values, depth);
  for (int64_t step = 0; step < depth; ++step) {
    for (int64_t output = 0; output < kPanelWidth; ++output) values[step][output] *= scales[output];
  }
  Undo(BalanceOfRun(panel, inputs), values, inputs.size());
}

void PackQuads(PanelValues& values, const Tensor& panel, Range inputs, void* lines) {
  const int64_t depth = BalanceAndRotate(values, panel, inputs);

  // The outputs are innermost and not unrolled, so that GCC takes them in vectors.
  std::array<float, kPanelWidth> ranges, poison = {}, inverses;
  ranges.fill(kLeastInt8Range);
  for (int64_t step = 0; step < depth; step += 4) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      const auto size = [&](int64_t next) { return std::abs(values[step + next][i]); };
      const auto larger = [](float a, float b) { return a > b ? a : b; };
      ranges[i] = larger(larger(larger(size(0), size(1)), larger(size(2), size(3))), ranges[i]);
      // NaN once a value is not finite. The rotation has spread any such over its block.
      poison[i] += 0 * size(0);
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
    std::array<uint32_t, kPanelWidth> words;
#pragma GCC unroll 1
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      const auto integer = [&](int64_t byte) {
        constexpr float kRounder = 0x1.8p23f;  // Adding it leaves no fraction.
        return static_cast<int32_t>(values[first + byte * kBlockWords][i] * inverses[i] + kRounder -
                                    kRounder);
      };
      const int32_t a = integer(0), b = integer(1), c = integer(2), d = integer(3);
      words[i] = static_cast<uint32_t>((a & 0xFF) | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24);
      run.offsets[i] -= 128 * (a + b + c + d);
    }
    std::memcpy(run.integers[word], words.data(), sizeof(words));
  }
  std::memcpy(lines, &run, Run::Bytes(depth));
}

void UnpackQuads(const void* lines, const Tensor& panel, Range inputs, PanelValues& values) {
  const int64_t depth = RoundUp(inputs.size(), kRotatedBlock);
  Run run;
  std::memcpy(&run, lines, Run::Bytes(depth));
  for (int64_t step = 0; step < depth; ++step) {
    for (int64_t output = 0; output < kPanelWidth; ++output)
      values[step][output] = run.At(step, output);
  }
  RotateBack(values, run.scales, panel, inputs);
}

}  // namespace seqfuse
