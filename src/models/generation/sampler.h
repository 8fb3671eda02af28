// From a row of logits to a token.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/dense/logits.h"

namespace seqfuse::models {

struct Sampling {
  double repetition_penalty = 1;
  double temperature = 0;  // 0 takes the likeliest token, and of several, the first.
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
  uint64_t seed = 0;
};

// One sample's. Its random numbers are a function of the seed, the prompt and the count of tokens
// so far, so a choice depends on nothing but those and the logits. Nothing is ever sorted: each
// filter comes to a floor, and keeps all the logits that reach it.
class Sampler {
 public:
  // The text is the prompt, and then any tokens that an earlier sampler chose.
  Sampler(const Sampling& sampling, std::span<const int64_t> text, int64_t prompt_length,
          int64_t vocabulary_size);

  // The next token. It overwrites some logits.
  int64_t Choose(std::span<float> logits);

 private:
  void Note(int64_t token);
  void Penalize(std::span<float> logits) const;
  int64_t Likeliest(std::span<const float> logits) const;
  int64_t Sample(std::span<const float> logits);
  float KthLargest(std::span<const float> logits, int64_t k);
  // Fills sums_, and returns their total.
  double Weigh(std::span<const float> logits, cpu::Weighing weighing);
  // In proportion to the weights, which must be the last that were summed.
  int64_t Draw(std::span<const float> logits, cpu::Weighing weighing, uint32_t attempt) const;

  const cpu::LogitKernels* kernels_ = &cpu::TunedLogitKernels();
  Sampling sampling_;
  uint64_t prompt_hash_ = 0;  // Or all the prompts of a seeded batch would be lucky together.
  uint32_t chosen_;
  std::vector<bool> is_seen_;  // These two only if there is a penalty.
  std::vector<int64_t> seen_;
  std::vector<float> maxima_, sums_;  // Of each run of logits.
  std::vector<float> candidates_;
};

}  // namespace seqfuse::models
