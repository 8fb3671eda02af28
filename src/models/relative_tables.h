// DeBERTa's relative positions. Its layers project one table of embeddings, which no token changes.
// So that is done once, as the model is read, and in float32 whatever its precision.
#pragma once

#include <vector>

#include "models/reader.h"

namespace seqfuse::models {

// The relative_buckets of attention, for distances up to `reach`. There are 2 * span buckets. With
// `farthest`, only the nearer half have a distance each, and the others grow geometrically to it.
Array LogBuckets(int64_t span, std::optional<int64_t> farthest, int64_t reach);

class RelativeTables {
 public:
  // It does nothing for a family that has none. What the blocks read goes into `memory`.
  RelativeTables(const Family& family, Weights& weights, std::vector<Array>& memory);

  void GiveTo(Block& attention, int64_t layer);

 private:
  const Family& family_;
  Weights& weights_;
  std::vector<Array>& memory_;
  Tensor embeddings_, buckets_;
};

}  // namespace seqfuse::models
