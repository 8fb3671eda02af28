// The passes that a sampler makes over a whole vocabulary. Each gives one number for each run of
// kLogitRun logits, so that what follows need look at only a few runs.
#pragma once

#include <cstdint>
#include <span>

namespace seqfuse::cpu {

inline constexpr int64_t kLogitRun = 128;

// A logit's weight is e^(scale * (logit - top)), or 0 if it is below the floor.
struct Weighing {
  float top;
  float scale;
  float floor;
};

struct LogitKernels {
  // Returns whether all the logits are finite.
  bool (*find_maxima)(std::span<const float> logits, float* maxima);
  // It reads no run whose maximum is below the floor.
  void (*sum_weights)(std::span<const float> logits, const float* maxima, Weighing weighing,
                      float* sums);
};

// For the widest instruction set that this CPU has.
const LogitKernels& TunedLogitKernels();

}  // namespace seqfuse::cpu
