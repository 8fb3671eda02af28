// Pairs: each 32-bit word has two bfloat16 values, the earlier step of depth in its high half.
#include <cstring>

#include "base/copy.h"
#include "base/format_traits.h"
#include "base/scalar.h"

namespace seqfuse {
namespace {

// One step of depth among the halves of words.
Strip StepAt(const void* lines, int64_t step) {
  auto* halves = static_cast<BFloat16*>(const_cast<void*>(lines));
  return {halves + step / 2 * 2 * kPanelWidth + 1 - step % 2, DType::kBFloat16, 2};
}

}  // namespace

void PackPairs(PanelValues& values, const Tensor& /*panel*/, Range inputs, void* lines) {
  for (int64_t pair = 0; pair < DivideUp(inputs.size(), 2); ++pair) {
    std::array<uint32_t, kPanelWidth> words;
#pragma GCC unroll 1  // So that GCC takes them in vectors.
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      words[i] = uint32_t{ToBFloat16(values[2 * pair][i]).bits} << 16 |
                 ToBFloat16(values[2 * pair + 1][i]).bits;
    }
    std::memcpy(static_cast<uint32_t*>(lines) + pair * kPanelWidth, words.data(), sizeof(words));
  }
}

void UnpackPairs(const void* lines, const Tensor& /*panel*/, Range inputs, PanelValues& values) {
  for (int64_t step = 0; step < inputs.size(); ++step)
    CopyStrip(StepAt(lines, step), {values[step].data(), DType::kFloat32}, kPanelWidth, false);
}

}  // namespace seqfuse
