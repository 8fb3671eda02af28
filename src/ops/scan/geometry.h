// The linear recurrences as one problem. Every back end starts from here.
#pragma once

#include <cmath>
#include <limits>

#include "ops/attention/geometry.h"
#include "seqfuse/scan.h"

namespace seqfuse {

// The tensors, or their gradients. Those that a rule does not have are left out.
struct ScanTensors {
  Tensor x, gate, y;         // [batch, steps, segments, width]
  Tensor key, query;         // [batch, steps, groups, state_size]
  Tensor dt, beta;           // [batch, steps, heads]
  Tensor rate;               // [heads, state_size or 1]; if left out, 1
  Tensor skip, dt_bias;      // [heads]
  Tensor state, next_state;  // [samples, segments, state_size, width]
};

// A *segment* is the channels that lie side by side and share a key. It is a head, unless each
// channel is a head of its own. Then it is a group.
struct Scan : ScanTensors {
  enum class Rule : uint8_t { kScalarDecay, kDecayByState, kDelta };

  Scan(const SelectiveScanTensors& t, const SelectiveScanOptions& options)
      : Scan(t, t.b, t.dt, t.x.shape[2]) {
    rule = t.a.shape[1] == 1 ? Rule::kScalarDecay : Rule::kDecayByState;
    heads_are_channels = t.x.shape[2] == heads;
    segments = heads_are_channels ? groups : heads;
    width = t.x.shape[2] / segments;
    softplus = options.softplus;
    dt_min = options.dt_min.value_or(dt_min), dt_max = options.dt_max.value_or(dt_max);
    ScanTensors::operator=(View(t));
  }
  Scan(const GatedDeltaRuleTensors& t, const GatedDeltaRuleOptions& options)
      : Scan(t, t.key, t.g, t.value.shape[3]) {
    scale = options.scale.value_or(1 / std::sqrt(std::max<double>(double(state_size), 1)));
    if (options.normalize) epsilon = options.epsilon;
    ScanTensors::operator=(View(t));
  }

  ScanTensors View(const SelectiveScanTensors& t) const {
    const auto cut = [&](const Tensor& rows) { return rows.Unflattened(2, segments, width); };
    return {.x = cut(t.x),
            .gate = cut(t.z),
            .y = cut(t.y),
            .key = t.b,
            .query = t.c,
            .dt = t.dt,
            .rate = t.a,
            .skip = t.d,
            .dt_bias = t.dt_bias,
            .state = cut(t.state).Transposed(1, 2),
            .next_state = cut(t.next_state).Transposed(1, 2)};
  }
  static ScanTensors View(const GatedDeltaRuleTensors& t) {
    return {.x = t.value,
            .y = t.y,
            .key = t.key,
            .query = t.query,
            .dt = t.g,
            .beta = t.beta,
            .state = t.state,
            .next_state = t.next_state};
  }

  int64_t samples() const { return packed_lengths ? packed_lengths.size() : batch; }
  int64_t HeadOf(int64_t segment, int64_t channel) const {
    return heads_are_channels ? segment * width + channel : segment;
  }
  int64_t GroupOf(int64_t segment) const { return segment / (segments / groups); }
  bool IsReal(int64_t row, int64_t step) const { return !lengths || step < IndexAt(lengths, row); }

  // Writes each sample's tokens to `all`.
  void FindSamples(Segment* all) const {
    for (int64_t sample = 0, first = 0; sample < samples(); ++sample) {
      if (packed_lengths) {
        all[sample] = {0, Range{0, IndexAt(packed_lengths, sample)} + first};
        first = all[sample].positions.end;
      } else {
        all[sample] = {sample, {0, lengths ? IndexAt(lengths, sample) : steps}};
      }
    }
  }
  bool Resets(int64_t row, int64_t step) const { return resets && resets.at<bool>(row, step); }

  const Tensor &lengths, &packed_lengths, &resets;
  int64_t batch, steps, groups, state_size, heads, segments, width;
  Rule rule = Rule::kDelta;
  bool heads_are_channels = false, softplus = false;
  double dt_min = -std::numeric_limits<double>::infinity(), dt_max = -dt_min;
  double scale = 1;               // Of the queries.
  std::optional<double> epsilon;  // If they and the keys are normalised.

 private:
  Scan(const auto& t, const Tensor& keys, const Tensor& by_head, int64_t width)
      : lengths(t.lengths),
        packed_lengths(t.packed_lengths),
        resets(t.resets),
        batch(keys.shape[0]),
        steps(keys.shape[1]),
        groups(keys.shape[2]),
        state_size(keys.shape[3]),
        heads(by_head.shape[2]),
        segments(heads),
        width(width) {}
};

}  // namespace seqfuse
