// Checks that several operators share.
#pragma once

#include <optional>
#include <string_view>

#include "ops/attention/geometry.h"
#include "seqfuse/options.h"

namespace seqfuse::detail {

void CheckSeed(const Tensor& seed, bool drops);
void CheckNormParameters(Norm norm, bool given);
void CheckOutputScale(const Tensor& scale, int64_t width);
void CheckOutputNorm(const Tensor& scale, int64_t width, const Tensor& output_scale,
                     bool post_norm);

// The names of a weight's slots differ only in "weight", "lora_a" and "lora_b".
void CheckAdapter(std::string_view weight_name, const Tensor& weight, const Tensor& a,
                  const Tensor& b, const Tensor& seed, int64_t nranks, bool drops);
void CheckAdapter(const char* weight_name, const Tensor& weight, const Tensor& a, const Tensor& b,
                  const Tensor& seed, const auto& options) {
  if (!a && !b) return;
  CheckAdapter(weight_name, weight, a, b, seed, options.nranks,
               options.training && options.lora_dropout > 0);
}

// `side` is "query" or "key". CheckSequences() reads no data; CheckSequenceData() does.
void CheckSequences(std::string_view side, const Sequences& sequences);
void CheckSequenceData(std::string_view side, const Sequences& sequences);

// The same two for a position_bias, which may be left out.
void CheckPositionBias(const Tensor& bias, const Sequences& sequences);
void CheckPositionBiasData(const Tensor& bias, const Sequences& sequences);

// And for relative positions. Each table has its buckets on its last axis but one.
void CheckRelativePositions(const Tensor& keys, const Tensor& queries, const Tensor& buckets);
void CheckRelativePositionsData(const Tensor& keys, const Tensor& queries, const Tensor& buckets);

// Every entry lies in `allowed`, or is `ignored`. `tensor` has any shape and strides, and may be
// left out.
void CheckEntries(std::string_view name, const Tensor& tensor, Range allowed,
                  std::optional<int64_t> ignored = {});

}  // namespace seqfuse::detail
