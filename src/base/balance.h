// Balancing a weight's inputs before int8 rounds them, from the weight alone.
//
// All of a token's inputs share one step, so the small ones are lost beside the large. But training
// leaves marks on the column of a large input:
//
// - It is small, or nearly the same for all outputs, if the input is large by its units.
// - It has an outsize entry, if the input is one of a language model's few massive activations.
//
// So the product is taken as
//
//   w · x = ((w - means) / factors) · (x * factors) + means · x + the terms of a few exact inputs
//
// of which only the first part is rounded.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "seqfuse/tensor.h"

namespace seqfuse {

inline constexpr int kMostExactInputs = 4;

// Each exact input costs a pass over the outputs, so there must be few of those. It holds for a
// feed-forward block's second weight, which is where massive activations arise.
constexpr int64_t MostOutputsForExactInputs(int64_t inputs) { return inputs / 2; }

struct Balance {
  std::vector<float> factors;  // For each input, from 2^-100 to 1. An exact one has 0.
  std::vector<float> means;    // For each input, or for none.
};

// Of an [out, in] weight. Nothing if it has no such marks, and then it can share its rounded
// activations with other weights.
std::optional<Balance> BalanceOf(const Tensor& weight);

// For 4 bits, where nearly all the error is the weight's, given each input's root mean square. Its
// error is least if each column and its input are made equally large.
std::optional<Balance> BalanceOf(const Tensor& weight, std::span<const float> input_sizes);

}  // namespace seqfuse
