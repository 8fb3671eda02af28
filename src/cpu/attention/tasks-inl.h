// How attention's forward pass is divided among threads.
#if defined(SEQFUSE_CPU_ATTENTION_TASKS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_ATTENTION_TASKS_INL_H_
#undef SEQFUSE_CPU_ATTENTION_TASKS_INL_H_
#else
#define SEQFUSE_CPU_ATTENTION_TASKS_INL_H_
#endif

#include <numeric>

#include "cpu/attention/scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// The rows of a task share one packing of the keys and values, which costs as much as 6 rows.
constexpr int64_t kMostTaskRows = 44 * kStripRows;
constexpr int64_t kFewestTaskRows = 4 * kStripRows;
// Up to so many rows read the keys and values where they lie.
constexpr int64_t kInPlaceRows = 2 * kStripRows;

// Some rows of a stack of heads, and one of `parts` runs of the blocks of keys that they see.
struct Task {
  Head head;
  Range rows;
  int64_t part = 0, parts = 1;
};

// Whether a sample's keys may count from the first that hide_keys leaves. A prompt that is padded
// on the left then has the blocks, and so the bits, that it has alone. Only a diagonal that ends on
// the last key stays in its place, and dropout and relative positions go by the column.
inline bool SkipsLeftPadding(const AttentionTensors& t, const AttentionOptions& options) {
  const bool drops = options.training && options.dropout > 0;
  return t.hide_keys && options.alignment == Alignment::kEnd && !drops && !t.relative_buckets;
}

// Tasks get shorter until each thread has several: by their queries, or if those are few by their
// keys. The last queries go first, since under a causal mask they take longest.
class Division {
 public:
  Division(const AttentionTensors& t, const AttentionOptions& options, int64_t stacked, int threads,
           int64_t most_parts)
      : t_(t),
        skips_left_padding_(SkipsLeftPadding(t, options)),
        stacked_(stacked),
        samples_(QuerySequences(t).count()) {
    int64_t most_keys = 0;
    double pairs = 0;
    for (int64_t i = 0; i < samples_; ++i) {
      const int64_t queries = QuerySequences(t)[i].positions.size(),
                    keys = KeySequences(t)[i].positions.size();
      longest_ = std::max(longest_, queries);
      most_keys = std::max(most_keys, keys);
      pairs += double(queries) * double(keys);
    }
    // Decoding's tasks are short. If they are alike too, it is enough that the threads have as
    // many.
    const bool even = longest_ * stacked <= kInPlaceRows &&
                      pairs >= 0.85 * double(samples_ * longest_) * double(most_keys);
    const int64_t whole = std::max<int64_t>(stacks(), 1);
    const int64_t wanted =
        even ? threads / std::gcd(threads, whole) : DivideUp(threads > 1 ? 6 * threads : 1, whole);
    parts_ = std::max<int64_t>(std::min({wanted, most_parts, DivideUp(most_keys, kKeyBlock)}), 1);
    grain_ = even ? 1 : kStripRows / std::gcd(kStripRows, stacked);
    const int64_t most_queries = std::max(RoundDown(kMostTaskRows / stacked, grain_), grain_);
    const int64_t most_spans = even ? longest_ : longest_ * stacked / kFewestTaskRows;
    spans_ = std::max({int64_t{1}, DivideUp(longest_, most_queries),
                       parts_ > 1 ? 1 : std::min(wanted, most_spans)});
    in_order_ =
        even || (samples_ == 1 && spans_ == 1 && std::max(longest_, most_keys) <= kShortRows);
  }

  // Whether each thread takes one run of the tasks. It then knows what it will read next, and a
  // short text's heads go to the threads as the columns of its projections did.
  bool in_order() const { return in_order_; }
  bool splits_keys() const { return parts_ > 1; }

  int64_t count() const { return spans_ * stacks() * parts_; }
  Task operator[](int64_t index) const { return At(index, stacked_, parts_); }
  // Whether it is the one task of its stack that has the last queries and the first keys.
  bool Leads(int64_t index) const { return index < stacks() * parts_ && index % parts_ == 0; }

  // Where keys are split, the same with all of them.
  int64_t stacks() const { return samples_ * t_.query.shape[1] / stacked_; }
  Task WithAllKeys(int64_t stack) const { return At(stack, stacked_, 1); }
  // The same with all the keys and one head.
  int64_t singles() const { return spans_ * samples_ * t_.query.shape[1]; }
  Task Single(int64_t index) const { return At(index, 1, 1); }

 private:
  Task At(int64_t index, int64_t stacked, int64_t parts) const {
    const int64_t across = t_.query.shape[1] / stacked, stack = index / parts;
    Head head(t_, stack / across % samples_, stack % across * stacked, stacked);
    Range& keys = head.keys.positions;
    while (skips_left_padding_ && !keys.empty() &&
           t_.hide_keys.at<uint8_t>(head.keys.batch, keys.begin) != 0)
      ++keys.begin;
    const Range span =
        Range{0, longest_}.Part(spans_ - 1 - stack / across / samples_, spans_, grain_);
    const Range rows = Intersect({span.begin * stacked, span.end * stacked}, {0, head.rows()});
    return {head, rows, index % parts, parts};
  }

  const AttentionTensors& t_;
  bool skips_left_padding_;
  int64_t stacked_, samples_;
  int64_t longest_ = 0;
  int64_t spans_, grain_;  // Of the queries.
  int64_t parts_;          // Of the keys.
  bool in_order_;
};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
