// Operators that only move tokens about. They are parts of MultiHeadAttention, not public.
#pragma once

#include "plan/ring.h"
#include "seqfuse/operator.h"

namespace seqfuse {

struct NoOptions {};

// y = x with some rows zeroed. In a weight's gradient, a NaN in a padded row would otherwise
// survive being multiplied by that row's zero gradient.
struct ClearRowsTensors {
  Tensor x;         // [batch, rows, width]
  Tensor lengths;   // [batch], optional: clears the rows past them
  Tensor gradient;  // [batch, rows, any], optional: clears the rows in which it is all zero
  Tensor y;         // [batch, rows, width]
};

// Puts each sample's new tokens after its cached ones.
struct AppendToCacheTensors {
  Tensor tokens;         // [batch, heads, tokens, width]
  Tensor lengths;        // [samples], optional
  Tensor offsets;        // [samples + 1], optional
  Tensor cache;          // [samples, heads, capacity, width]
  Tensor cache_lengths;  // [samples]
  Tensor next_cache;     // May be cache.
  Tensor next_lengths;   // May be cache_lengths. Optional in forward.
};

// Copies each sample from a packed batch to a padded one, or back. It leaves the padding as it is.
struct RepackTensors {
  Tensor x;        // [1, heads, tokens, width], or [samples, heads, longest, width]
  Tensor offsets;  // [samples + 1]
  Tensor y;        // The other of the two shapes.
  Tensor lengths;  // [samples], optional
};
struct RepackOptions {
  bool packs = false;  // It is y that is packed.
};

// y = the sum of every rank's x. It may be x.
struct AllReduceTensors {
  Tensor x;  // [size]
  Tensor y;
};

using AllReduce = Operator<AllReduceTensors, Sharding>;
using ClearRows = Operator<ClearRowsTensors, NoOptions>;
using Repack = Operator<RepackTensors, RepackOptions>;
using AppendToCache = Operator<AppendToCacheTensors, NoOptions>;
using AppendToCacheBackward = Operator<Backward<AppendToCacheTensors>, NoOptions>;

}  // namespace seqfuse
