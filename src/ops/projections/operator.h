// The three projections of self attention in inference. A part of MultiHeadAttention, not public.
#pragma once

#include <array>

#include "ops/token_movement/operators.h"

namespace seqfuse {

// Three Linears of one input. Against packed weights it is narrowed once for all of them.
struct ProjectionsTensors {
  Tensor x;  // [..., in]
  Tensor query_weight, key_weight, value_weight;
  Tensor query_bias, key_bias, value_bias;  // Optional.
  Tensor queries, keys, values;

  struct Projection {
    const Tensor &weight, &bias, &y;
  };
  std::array<Projection, 3> Each() const {
    return {{{query_weight, query_bias, queries},
             {key_weight, key_bias, keys},
             {value_weight, value_bias, values}}};
  }
};

using Projections = Operator<ProjectionsTensors, NoOptions>;

}  // namespace seqfuse
