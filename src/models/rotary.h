// Rotary angles, with each of transformers' ways of scaling them to longer samples.
#pragma once

#include <span>
#include <vector>

#include "models/family.h"

namespace seqfuse::models {

class Rotary {
 public:
  // For the layers that have a window, or for the others.
  Rotary(const Family& family, bool is_local, int64_t head_dim);

  int64_t width() const { return 2 * std::ssize(frequencies_); }  // The features that it rotates.
  int64_t max_positions() const { return max_positions_; }
  // A sample that is longer than this has other angles, even for its first tokens.
  int64_t steady_length() const { return steady_length_; }

  // Writes a row of width() to each for every position, in a sample of the matching length.
  void Angles(std::span<const int64_t> positions, std::span<const int64_t> lengths, float* cos,
              float* sin) const;

 private:
  void ScaleByYarn(const Json& parameters, double factor, double original);
  void ScaleByLongRope(const Json& parameters, double factor, int64_t original);
  void ScaleByLlama3(const Json& parameters, double original);
  std::vector<float> FrequenciesPast(int64_t length) const;

  double base_;
  int64_t rotated_;  // The exponents' denominator. If it is odd, width() is one more.
  int64_t max_positions_;
  int64_t steady_length_ = INT64_MAX;
  std::vector<float> frequencies_;       // Radians a position, for each pair of features.
  std::vector<float> long_frequencies_;  // Past steady_length_, unless they grow with the length,
  double growth_ = 0;                    // by this factor.
  float magnitude_ = 1;
};

}  // namespace seqfuse::models
