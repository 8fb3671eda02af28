#include "cpu/dense/logits.h"

#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/logits.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

bool FindMaxima(std::span<const float> logits, float* maxima) {
  const Range all = {0, std::ssize(logits)};
  Vec zeros = Zero();  // x - x is NaN unless x is finite.
  for (int64_t first = 0; first < all.end; first += kLogitRun) {
    Vec largest = Splat(-kInfinity), own_zeros = Zero();
    ForEachVector(all.From(first, kLogitRun).size(), [&](auto at) {
      const Vec x = at.Load(logits.data() + first);
      largest = hn::Max(largest, at.Within(x, -kInfinity));
      own_zeros = hn::Or(own_zeros, hn::Sub(x, x));
    });
    maxima[first / kLogitRun] = MaxOfLanes(largest);
    zeros = hn::Or(zeros, own_zeros);
  }
  return SumOfLanes(zeros) == 0;
}

void SumWeights(std::span<const float> logits, const float* maxima, Weighing weighing,
                float* sums) {
  const Range all = {0, std::ssize(logits)};
  const Vec top = Splat(weighing.top), scale = Splat(weighing.scale), floor = Splat(weighing.floor);
  for (int64_t first = 0, run = 0; first < all.end; first += kLogitRun, ++run) {
    sums[run] = 0;
    if (maxima[run] < weighing.floor) continue;
    Vec sum = Zero();
    MapVectors(
        all.From(first, kLogitRun).size(),
        [&](auto at) {
          const Vec x = at.Load(logits.data() + first);
          return at.Within(hn::IfThenZeroElse(x < floor, ExpOfNonPositive((x - top) * scale)));
        },
        [&](auto, Vec weights) { sum += weights; });
    sums[run] = SumOfLanes(sum);
  }
}

constexpr LogitKernels kLogitKernels = {FindMaxima, SumWeights};

}  // namespace
}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace seqfuse::cpu {

const LogitKernels& TunedLogitKernels() {
  const std::array all = {SEQFUSE_ON_EACH_TARGET(kLogitKernels)};
  for (size_t index = 0; index < all.size(); ++index) {
    if (Backends()[index].unavailable.empty()) return *all[index];
  }
  Fail<ErrorCode::kUnimplemented>("this CPU has none of the instruction sets of the kernels");
}

}  // namespace seqfuse::cpu
#endif
