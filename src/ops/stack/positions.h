// Tables by position, as the rows of them that a step's tokens need.
#pragma once

#include <array>

#include "ops/stack/step.h"

namespace seqfuse::detail {

// A token's position counts from its sample's start, the tokens in the cache included. Layers often
// share a table, and then they share its rows too.
class Positions {
 public:
  Positions(Context& context, const StepTensors& t) : context_(context), t_(t) {}

  // `identity` is the same for one table in any block, and while planning too.

  // [positions, head_dim] as [batch, tokens, head_dim].
  Tensor RotaryRows(std::string_view name, const Tensor& table, const void* identity);
  // [heads, positions, positions] as [batch, heads, tokens, capacity].
  Tensor BiasRows(const Tensor& table, const void* identity);

 private:
  struct Lookup {
    const void* identity = nullptr;
    Tensor table, rows;
  };

  // The lookup of this table. If it is new, its rows are left out.
  Lookup& Recall(const Tensor& table, const void* identity);
  // [batch, tokens], int64; 0 for padding. Throws unless all are below `span`.
  const Tensor& Within(std::string_view name, int64_t span);

  Context& context_;
  const StepTensors& t_;
  Tensor positions_;
  int64_t end_ = 0;
  std::array<Lookup, 6>
      recent_;  // Enough for a cosine and a sine for each of three kinds of layer.
  size_t lookups_ = 0;
};

}  // namespace seqfuse::detail
