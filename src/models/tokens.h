// A caller's batch, checked and with its padding taken out.
#pragma once

#include <vector>

#include "models/text_encoder.h"

namespace seqfuse::models {

struct Tokens {
  Tokens(const TextEncoder& model, const TokenBatch& batch);

  int64_t size() const { return std::ssize(places); }
  int64_t samples() const { return std::ssize(offsets) - 1; }

  // An entry for each real token. A place is an index into the flattened input_ids.
  std::vector<int64_t> places, ids, types, positions;
  std::vector<int64_t> offsets = {0};  // Where each sample starts among them, and the last ends.
  int64_t longest = 0;
  bool has_holes = false;  // Some sample has padding between two of its tokens.
};

// Of a batch whose shapes may be wrong.
int64_t SampleCount(const TokenBatch& batch);

}  // namespace seqfuse::models
