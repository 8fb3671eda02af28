// An attention problem's masks and biases: what they hide, and what they do to a row of scores.
#if defined(SEQFUSE_CPU_ATTENTION_MASKS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_ATTENTION_MASKS_INL_H_
#undef SEQFUSE_CPU_ATTENTION_MASKS_INL_H_
#else
#define SEQFUSE_CPU_ATTENTION_MASKS_INL_H_
#endif

#include "cpu/simd/simd-inl.h"
#include "ops/attention/geometry.h"
#include "plan/implementation.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// One head of one sample. Its rows (queries) and columns (keys) count from the sample's start.
//
// Heads that share their keys and masks may be stacked, and act as one: each query then has a row
// for each of them in turn.
struct Head {
  Head(const AttentionTensors& t, int64_t sample, int64_t index, int64_t stacked = 1)
      : sample(sample),
        index(index),
        stacked(stacked),
        key_index(index / (t.query.shape[1] / t.key.shape[1])),
        queries(QuerySequences(t)[sample]),
        keys(KeySequences(t)[sample]) {}

  int64_t rows() const { return queries.positions.size() * stacked; }
  int64_t columns() const { return keys.positions.size(); }
  int64_t QueryOf(int64_t row) const { return stacked == 1 ? row : row / stacked; }
  int64_t IndexOf(int64_t row) const { return index + row - QueryOf(row) * stacked; }

  int64_t sample, index, stacked, key_index;
  Segment queries, keys;
};

// Each mask is scanned once for the span of keys that each of its rows leaves visible, so that
// hidden tiles are skipped, and for the keys that none of its rows sees, which are padding.
class Masks {
 public:
  Masks(Context& context, const AttentionTensors& t, const AttentionOptions& options)
      : options_(options) {
    const auto per_key = [](const Tensor& mask) { return mask.Unsqueezed(1).Unsqueezed(1); };
    if (t.hide_keys) Add(context, per_key(t.hide_keys), kHides, true);
    if (t.key_bias) Add(context, per_key(t.key_bias), kAdds, true);
    if (t.hide_pairs) Add(context, t.hide_pairs, kHides, false);
    if (t.keep_pairs) Add(context, t.keep_pairs, kKeeps, false);
    if (t.bias) Add(context, t.bias, kAdds, false);
  }

  // Comes before any of the calls below.
  void Scan(const Team& team) const {
    for (const Source& source : sources()) {
      const Range mine = team.Share(source.distinct[0] * source.distinct[1]);
      for (int64_t plane = mine.begin; plane < mine.end; ++plane) {
        if (source.effect == kAdds) {
          ScanPlane<float>(
              source, plane, [](float bias) { return bias != -kInfinity; },
              [](float bias) { return bias == 0; });
        } else {
          const uint8_t hiding = source.effect == kHides ? 1 : 0;
          const auto shows = [=](uint8_t flag) { return (flag != 0) != hiding; };
          ScanPlane<uint8_t>(source, plane, shows, shows);
        }
      }
    }
    if (count_ > 0) team.Barrier();
  }

  bool AllHeadsShareThem() const {
    return std::ranges::all_of(sources(),
                               [](const Source& source) { return source.distinct[1] <= 1; });
  }
  bool AllRowsShareAWindow() const {
    return !options_.causal && !options_.window_left && !options_.window_right &&
           std::ranges::all_of(sources(),
                               [](const Source& source) { return source.distinct[2] == 1; });
  }
  bool ActWithinWindows(const Head& head) const {
    return std::ranges::any_of(sources(), [&](const Source& source) {
      return source.acts_within_spans[source.Plane(head)];
    });
  }

  // The row sees no column outside this range.
  Range Window(const Head& head, int64_t row) const {
    const int64_t own = head.QueryOf(row);
    Range window = KeysInWindow(options_, head.queries.positions.size(), head.columns(), own);
    for (const Source& source : sources()) {
      const int64_t query = source.distinct[2] > 1 ? head.queries.positions.begin + own : 0;
      const Range span = source.spans[source.Plane(head) * source.distinct[2] + query];
      window = Intersect(window, span - head.keys.positions.begin);
    }
    return window;
  }

  // Calls body(column), perhaps more than once, for each column that a mask hides from every row.
  template <class Body>
  void ForEachPadding(const Head& head, Range columns, const Body& body) const {
    for (const Source& source : sources()) {
      const uint8_t* seen =
          source.seen + source.Plane(head) * source.mask.shape[3] + head.keys.positions.begin;
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        if (seen[column] == 0) body(column);
      }
    }
  }

  // `scores` starts at columns.begin, within the row's window. A hidden one becomes -inf, even NaN.
  HWY_INLINE void Apply(const Head& head, int64_t row, Range columns, float* scores) const {
    const Vec hidden = Splat(-kInfinity);
    for (const Source& source : sources()) {
      if (!source.acts_within_spans[source.Plane(head)]) continue;
      const void* start = source.mask.pointer(source.Batch(head), head.index,
                                              head.queries.positions.begin + head.QueryOf(row),
                                              head.keys.positions.begin + columns.begin);
      if (source.effect == kAdds) {
        ForEachVector(columns.size(), [=](auto at) {
          const Vec bias = at.Load(static_cast<const float*>(start));
          at.Store(scores, hn::IfThenElse(bias == hidden, hidden, at.Load(scores) + bias));
        });
      } else {
        const bool hides = source.effect == kHides;
        ForEachVector(columns.size(), [=](auto at) {
          const auto clear = at.Load(static_cast<const bool*>(start)) == Zero();
          at.Store(scores, hn::IfThenElse(hides ? clear : hn::Not(clear), at.Load(scores), hidden));
        });
      }
    }
  }

 private:
  enum Effect : uint8_t { kHides, kKeeps, kAdds };

  struct Source {
    Tensor mask;  // [batch, heads, queries, keys]
    Effect effect = kHides;
    bool per_key = false;               // Its batch axis is the keys'.
    std::array<int64_t, 3> distinct{};  // Its first three extents, or 1 where it is broadcast.
    Range* spans = nullptr;             // [batch, heads, queries], distinct ones only
    uint8_t* seen = nullptr;            // [batch, heads, keys], likewise
    bool* acts_within_spans = nullptr;  // [batch, heads]. Plain padding and causal masks do not.

    int64_t Batch(const Head& head) const { return per_key ? head.keys.batch : head.queries.batch; }
    int64_t Plane(const Head& head) const {
      return (distinct[0] > 1 ? Batch(head) : 0) * distinct[1] + (distinct[1] > 1 ? head.index : 0);
    }
  };

  std::span<const Source> sources() const { return {sources_.data(), count_}; }

  void Add(Context& context, const Tensor& mask, Effect effect, bool per_key) {
    Source& source = sources_[count_++] = {.mask = mask, .effect = effect, .per_key = per_key};
    for (int axis = 0; axis < 3; ++axis) {
      source.distinct[axis] =
          std::min(mask.shape[axis], mask.strides[axis] == 0 ? 1 : kMaxElements);
    }
    const auto [batches, heads, queries] = source.distinct;
    source.spans = context.Shared<Range>(batches, heads, queries);
    source.acts_within_spans = context.Shared<bool>(batches, heads);
    source.seen = context.Shared<uint8_t>(batches, heads, mask.shape[3]);
  }

  template <class T, class Shows, class LeavesAlone>
  static void ScanPlane(const Source& source, int64_t plane, const Shows& shows,
                        const LeavesAlone& leaves_alone) {
    const int64_t keys = source.mask.shape[3];
    uint8_t* HWY_RESTRICT seen = source.seen + plane * keys;
    std::fill_n(seen, keys, 0);
    uint8_t acts = 0;
    for (int64_t query = 0; query < source.distinct[2]; ++query) {
      const T* HWY_RESTRICT row =
          source.mask.pointer<T>(plane / source.distinct[1], plane % source.distinct[1], query);
      Range span = {0, keys};
      while (!span.empty() && !shows(row[span.end - 1])) --span.end;
      while (!span.empty() && !shows(row[span.begin])) ++span.begin;
      for (int64_t key = span.begin; key < span.end; ++key) {
        seen[key] |= shows(row[key]) ? 1 : 0;
        acts |= leaves_alone(row[key]) ? 0 : 1;
      }
      source.spans[plane * source.distinct[2] + query] = span;
    }
    source.acts_within_spans[plane] = acts != 0;
  }

  const AttentionOptions& options_;
  std::array<Source, 5> sources_;
  size_t count_ = 0;
};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
