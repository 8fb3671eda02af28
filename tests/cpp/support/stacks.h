// Random models as lists of operator calls, which run as a stack or one by one.
#pragma once

#include <list>
#include <variant>

#include "support/random_tensors.h"

namespace seqfuse::test {

enum class Family : uint8_t {
  kPostNorm,  // As BERT.
  kRotary,    // As Gemma: causal, with grouped heads, and a window and a table for each kind of
              // layer.
  kRelative,  // As T5's decoder: causal, with a position bias and cross attention.
};

class RandomModel {
 public:
  static constexpr int64_t kWidth = 64, kMemoryWidth = 24, kHeads = 4, kHeadDim = 16;
  static constexpr int64_t kPositions = 40;

  // Its last block is a Linear to `outputs`.
  RandomModel(Random& random, Family family, Precision precision = Precision::kExact,
              int64_t outputs = 10);

  std::vector<StackBlock> Blocks() const;
  // The same step, by a Call() for each block. It has no cache, rows or beams, and x has a batch
  // axis.
  Tensor OneByOne(const Config& config, const StackStep& step) const;

 private:
  template <class Op>
  struct Call {
    Op::Tensors tensors;
    Op::Options options = {};
    bool crosses = false;
  };

  std::list<PackedWeight> packed_;
  std::vector<
      std::variant<Call<MultiHeadAttention>, Call<FeedForward>, Call<LayerNorm>, Call<Linear>>>
      calls_;
};

}  // namespace seqfuse::test
