// What an embedder or a classifier makes of a transformer's hidden states.
#pragma once

#include "models/head.h"
#include "models/tokens.h"

namespace seqfuse::models {

struct Readout {
  // Their results are joined in this order. With none, the head takes each token.
  std::vector<Pooling> modes;
  bool pools_prompt = true;
  std::optional<int64_t> padding_id;  // The last token is the last of any other id.
  Head head;

  int64_t PromptTokens(const TokenBatch& batch) const;  // How many of them it leaves out.
  // Calls `deliver` with the head's output for each sample that has a token, or else for each
  // token and its place. It takes a few samples at a time, so its memory is bounded.
  void operator()(const Transformer& model, const Handle& handle, const Tokens& tokens,
                  int64_t prompt_tokens,
                  FunctionRef<void(int64_t index, std::span<float> row)> deliver) const;
};

// Checks a caller's output.
float* DenseOutput(const Tensor& y, const Shape& shape);

}  // namespace seqfuse::models
