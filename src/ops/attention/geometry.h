// Which positions an attention problem has, and which keys each query may see. Every back end
// takes its index arithmetic from here.
#pragma once

#include <cmath>

#include "base/arithmetic.h"
#include "base/dropout.h"
#include "base/scalar.h"
#include "seqfuse/attention.h"

namespace seqfuse {

// The queries or the keys of one sample: an index on the batch axis, and a run of positions.
struct Segment {
  int64_t batch;
  Range positions;
};

// One side of a problem, dense, padded or packed.
struct Sequences {
  int64_t batch;
  int64_t positions;
  const Tensor& lengths;
  const Tensor& offsets;

  int64_t count() const { return offsets ? offsets.size() - 1 : batch; }
  Segment operator[](int64_t sample) const {
    if (offsets) return {0, {IndexAt(offsets, sample), IndexAt(offsets, sample + 1)}};
    return {sample, {0, lengths ? IndexAt(lengths, sample) : positions}};
  }
};

inline Sequences QuerySequences(const AttentionTensors& t) {
  return {t.query.shape[0], t.query.shape[2], t.query_lengths, t.query_offsets};
}
inline Sequences KeySequences(const AttentionTensors& t) {
  return {t.key.shape[0], t.key.shape[2], t.key_lengths, t.key_offsets};
}

// The values of key - query that the causal mask and the window allow. Both count from their
// sample's start.
constexpr Range WindowBand(const AttentionOptions& options, int64_t queries, int64_t keys) {
  const int64_t diagonal = options.alignment == Alignment::kEnd ? keys - queries : 0;
  Range band = {-queries, keys};
  if (options.window_left) band.begin = diagonal - *options.window_left;
  if (options.window_right) band.end = diagonal + *options.window_right + 1;
  if (options.causal) band.end = diagonal + 1;
  return band;
}

// The keys that this leaves to one query.
constexpr Range KeysInWindow(const AttentionOptions& options, int64_t queries, int64_t keys,
                             int64_t query) {
  return Intersect(WindowBand(options, queries, keys) + query, {0, keys});
}

// The row of the relative tables for a key that lies `distance` after its query.
inline int64_t RelativeBucket(const AttentionTensors& t, int64_t distance) {
  const int64_t reach = t.relative_buckets.shape[0] / 2;
  return IndexAt(t.relative_buckets, reach + std::clamp(distance, -reach, reach));
}

inline double ScoreScale(const AttentionTensors& t, const AttentionOptions& options) {
  return options.scale.value_or(1 / std::sqrt(std::max<double>(double(t.query.shape[3]), 1)));
}

// Rows and columns of its mask count from their sample's start, so packing does not change it.
inline Dropout WeightDropout(const AttentionTensors& t, const AttentionOptions& options, int rank) {
  Dropout dropout(t.seed, DropoutSite::kAttention, options.dropout_layer, options.dropout,
                  options.training);
  dropout.site += rank * t.query.shape[1];  // The heads of the ranks before this one.
  return dropout;
}

}  // namespace seqfuse
