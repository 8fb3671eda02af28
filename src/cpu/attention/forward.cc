// Attention in tiles, with an online softmax: no row of scores is ever held whole.
//
// Each block of keys gives a row a softmax of its own, and those are merged in order. So any thread
// may take any block, and a row has the same bits whether it is one of many or decoded alone.
#include <numeric>

#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/forward.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// The rows of a task share one packing of the keys and values, which costs as much as 6 rows.
constexpr int64_t kMostTaskRows = 44 * kStripRows;
constexpr int64_t kFewestTaskRows = 4 * kStripRows;
// Against half a block of keys, twice the rows fit in the cache and share a strip's fixed costs.
constexpr int64_t kTallStripRows = 2 * kStripRows;

// Up to so many rows read the keys and values where they lie.
constexpr int64_t kInPlaceRows = 2 * kStripRows;

// Rows that have seen some of their keys. Each holds its sums of weights x values, then its largest
// score, and then the sum of its weights, which are e^(score - the largest).
struct Partial {
  static constexpr int64_t kStatistics = 2;

  Matrix sums;

  int64_t rows() const { return sums.rows; }
  float& maximum(int64_t row) const { return Row(row)[sums.columns]; }
  float& total(int64_t row) const { return Row(row)[sums.columns + 1]; }
  float* Row(int64_t row) const { return static_cast<float*>(sums.data) + row * sums.row_stride; }
  Partial Rows(Range some) const {
    return {{Row(some.begin), some.size(), sums.columns, sums.row_stride}};
  }

  // As if they had seen no key, or with {0, 1} one whose score and value are 0.
  void Clear(float largest = -kInfinity, float weight = 0) const {
    ZeroRows(sums);
    for (int64_t row = 0; row < rows(); ++row) maximum(row) = largest, total(row) = weight;
  }
};

Partial PartialIn(float* data, int64_t rows, int64_t width) {
  return {{data, rows, width, Pitch(width + Partial::kStatistics)}};
}

// What is subtracted from a row's scores: its maximum, unless it has seen nothing yet.
HWY_INLINE float Shift(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

// Replaces a strip's scores by their weights. The rows go through each stage together, so that
// one's horizontal sums overlap the next's work.
void Weigh(const Matrix scores, const Partial partial, Prefetcher& upcoming) {
  const int64_t padded = RoundUp(scores.columns, kPanelWidth);
  float shifts[kTallStripRows];
  for (int64_t row = 0; row < scores.rows; ++row) {
    const float* values = scores.At(row);
    Vec highest = Splat(-kInfinity);
    for (int64_t i = 0; i < padded; i += kPanelWidth) {
      Vec in_panel = Load(values + i);
      for (int64_t lane = kLanes; lane < kPanelWidth; lane += kLanes) {
        in_panel = hn::Max(in_panel, Load(values + i + lane));
      }
      highest = hn::Max(highest, in_panel);
    }
    shifts[row] = Shift(partial.maximum(row) = MaxOfLanes(highest));
  }
  for (int64_t row = 0; row < scores.rows; ++row) {
    float* values = scores.At(row);
    const Vec shift = Splat(shifts[row]);
    Vec sum = Zero();
    upcoming.Step();
    MapVectors(
        padded, [=](auto at) { return ExpOfNonPositive(at.Load(values) - shift); },
        [&](auto at, Vec weight) {
          at.Store(values, weight);
          sum += weight;
        });
    partial.total(row) = SumOfLanes(sum);
  }
}

// Lets a strip see the keys that `later` has seen. If either has seen none, the other's bits stay.
void Merge(const Partial strip, const Partial later) {
  float factors[2 * kTallStripRows] = {};
  for (int64_t row = 0; row < strip.rows(); ++row) {
    const float maximum = std::max(strip.maximum(row), later.maximum(row));
    factors[2 * row] = std::exchange(strip.maximum(row), maximum) - Shift(maximum);
    factors[2 * row + 1] = later.maximum(row) - Shift(maximum);
  }
  for (int64_t i = 0; i < 2 * strip.rows(); i += kLanes)
    Store(factors + i, ExpOfNonPositive(Load(factors + i)));
  for (int64_t row = 0; row < strip.rows(); ++row) {
    const float own = factors[2 * row], other = factors[2 * row + 1];
    strip.total(row) = strip.total(row) * own + later.total(row) * other;
    ForEachVector(strip.sums.columns, [=, to = strip.Row(row), from = later.Row(row)](auto at) {
      at.Store(to, hn::MulAdd(at.Load(from), Splat(other), at.Load(to) * Splat(own)));
    });
  }
}

// Some rows of a stack of heads, and one of `parts` runs of the blocks of keys that they see.
struct Task {
  Head head;
  Range rows;
  int64_t part = 0, parts = 1;
};

class ForwardPass {
 public:
  ForwardPass(Context& context, const AttentionTensors& t, const AttentionOptions& options)
      : t_(t),
        group_(std::max<int64_t>(t.query.shape[1] / std::max<int64_t>(t.key.shape[1], 1), 1)),
        task_rows_(
            std::min(t.query.shape[2] * group_, std::max(kMostTaskRows, kStripRows * group_))),
        width_(t.value.shape[3]),
        pitch_(Pitch(width_ + Partial::kStatistics)),
        problem_(context, t, options, task_rows_),
        stacked_(problem_.masks.AllHeadsShareThem() && !t.relative_buckets ? group_ : 1),
        values_(context, problem_.multiply, kKeyBlock, width_),
        scores_(context, kTallStripRows, kKeyBlock),
        partials_(context.Private<float>(task_rows_ + kTallStripRows, pitch_)),
        blocks_(t.query.shape[2] * stacked_ <= kFewestTaskRows && t.key.shape[2] > kKeyBlock
                    ? DivideUp(t.key.shape[2], kKeyBlock)
                    : 0),
        of_blocks_(context.Shared<float>(t.query.shape[0], t.query.shape[1], t.query.shape[2],
                                         blocks_, pitch_)),
        statistics_(t.weights || t.mean_weights
                        ? context.OrScratch(t.saved_softmax, DType::kFloat32,
                                            {t.y.shape[0], t.y.shape[1], t.y.shape[2], 2})
                        : t.saved_softmax) {}

  void Run(int available, int rank) {
    dropout_ = WeightDropout(t_, problem_.options, rank);
    const Sequences queries = QuerySequences(t_), keys = KeySequences(t_);
    const int64_t samples = queries.count(), heads = t_.query.shape[1], stacks = heads / stacked_;
    int64_t longest = 0, most_keys = 0;
    double pairs = 0;
    for (int64_t i = 0; i < samples; ++i) {
      longest = std::max(longest, queries[i].positions.size());
      most_keys = std::max(most_keys, keys[i].positions.size());
      pairs += double(queries[i].positions.size()) * double(keys[i].positions.size());
    }

    // Tasks get shorter until each thread has several: by their queries, or if those are few by
    // their keys. The last queries go first, since under a causal mask they take longest.
    const int threads = ThreadsFor(available, problem_.Cycles());
    const int64_t all_stacks = std::max<int64_t>(samples * stacks, 1);
    // Decoding's tasks are short. If they are alike too, each thread takes a run of as many, and so
    // knows what it will read next.
    const bool in_runs = longest * stacked_ <= kInPlaceRows &&
                         pairs >= 0.85 * double(samples * longest) * double(most_keys);
    const int64_t wanted = in_runs ? threads / std::gcd(threads, all_stacks)
                                   : DivideUp(threads > 1 ? 6 * threads : 1, all_stacks);
    const int64_t parts =
        std::max<int64_t>(std::min({wanted, blocks_, DivideUp(most_keys, kKeyBlock)}), 1);
    const int64_t grain = in_runs ? 1 : kStripRows / std::gcd(kStripRows, stacked_);
    const int64_t most_queries = std::max(RoundDown(kMostTaskRows / stacked_, grain), grain);
    const int64_t most_spans = parts > 1 ? 1
                               : in_runs ? longest
                                         : longest * stacked_ / kFewestTaskRows;
    const int64_t spans =
        std::max({int64_t{1}, DivideUp(longest, most_queries), std::min(wanted, most_spans)});
    const auto task_of = [&](int64_t index, int64_t stacked, int64_t parts) {
      const int64_t across = heads / stacked, stack = index / parts;
      const Head head(t_, stack / across % samples, stack % across * stacked, stacked);
      const Range span = Range{0, longest}.Part(spans - 1 - stack / across / samples, spans, grain);
      const Range rows = Intersect({span.begin * stacked, span.end * stacked}, {0, head.rows()});
      return Task{head, rows, index % parts, parts};
    };
    const int64_t count = spans * samples * stacks * parts;
    TaskQueue tasks(count);
    // The mean over the heads is one task's, so that they are added in order.
    const int64_t heads_together = t_.mean_weights ? heads : 1;
    TaskQueue weight_tasks((t_.weights || t_.mean_weights) && heads > 0
                               ? spans * samples * heads / heads_together
                               : 0);
    ZeroView(t_.weights, threads);
    ZeroView(t_.mean_weights, threads);

    Parallel(threads, [&](const Team& team) {
      problem_.masks.Scan(team);
      const auto run = [&](Range batch) {
        if (batch.empty()) return;
        Task task = task_of(batch.begin, stacked_, parts);
        for (int64_t index = batch.begin; index < batch.end; ++index) {
          const bool is_last = index + 1 == batch.end;
          const Task next = is_last ? task : task_of(index + 1, stacked_, parts);
          if (task.part == 0 && index < samples * stacks * parts) ZeroPaddedRows(task.head);
          Attend(team.thread(), task, index == batch.begin, is_last ? nullptr : &next);
          task = next;
        }
      };
      // A short text's heads go to the threads in order, as the columns of its projections did.
      const bool is_short =
          samples == 1 && spans == 1 && std::max(longest, most_keys) <= kShortRows;
      if (is_short || in_runs) {
        const Range mine = team.Share(count);
        for (int64_t i = mine.begin; samples == 1 && team.size() > 1 && i < mine.end; ++i)
          Fetch(task_of(i, stacked_, parts).head);
        run(mine);
      } else {
        for (Range batch; tasks.Take(team, batch);) run(batch);
      }
      if (parts > 1) {
        team.Barrier();
        const Range mine = team.Share(samples * stacks);
        for (int64_t i = mine.begin; i < mine.end; ++i)
          MergeBlocks(team.thread(), task_of(i, stacked_, 1));
      }
      if (t_.weights || t_.mean_weights) team.Barrier();
      for (int64_t task = 0; (t_.weights || t_.mean_weights) && weight_tasks.Take(task);) {
        for (int64_t i = task * heads_together; i < (task + 1) * heads_together; ++i) {
          const Task one = task_of(i, 1, 1);
          WriteWeights(team.thread(), one.head, one.rows);
        }
      }
    });
  }

 private:
  // Other cores wrote some of a short text's rows just now. Asking for all at once hides the waits.
  void Fetch(const Head& head) const {
    const auto each_row = [](const Matrix matrix, auto fetch) {
      const int64_t floats = DivideUp(matrix.columns * SizeOf(matrix.dtype), 4);
      for (int64_t row = 0; row < matrix.rows; ++row)
        fetch(static_cast<const float*>(matrix.At<void>(row)), floats);
    };
    const auto to_read = [](const float* row, int64_t size) { PrefetchRow(row, size); };
    for (int64_t member = 0; member < head.stacked; ++member) {
      each_row(QueryRows(t_.query, head, member), to_read);
      each_row(QueryRows(t_.y, head, member),
               [](const float* row, int64_t size) { ClaimRow(row, size); });
    }
    // Any others were cached by earlier calls.
    const Range fresh = {std::max<int64_t>(head.columns() - head.queries.positions.size(), 0),
                         head.columns()};
    each_row(KeyRows(t_.key, head).Rows(fresh), to_read);
    each_row(KeyRows(t_.value, head).Rows(fresh), to_read);
  }

  void ZeroPaddedRows(const Head& head) const {
    for (int64_t member = 0; t_.query_lengths && member < head.stacked; ++member) {
      const Range padding = {head.queries.positions.size(), t_.y.shape[2]};
      for (const Tensor* tensor : {&t_.y, &statistics_}) {
        if (*tensor) ZeroRows(QueryRows(*tensor, head, member).Rows(padding));
      }
    }
  }

  // Where a task that shares its keys with others leaves what one block gave.
  Partial OfBlock(const Task& task, Range block) const {
    const Head& head = task.head;
    const int64_t first =
        (head.queries.batch * t_.query.shape[1] + head.index) * t_.query.shape[2] +
        head.queries.positions.begin * head.stacked;
    const int64_t row = first * blocks_ + block.begin / kKeyBlock * head.rows();
    return PartialIn(of_blocks_ + row * pitch_, head.rows(), width_);
  }

  // A thread takes its tasks in runs. `next` is null for the last of one.
  void Attend(int thread, const Task& task, bool is_first, const Task* next) const {
    const auto& [head, rows, part, parts] = task;
    if (rows.empty()) return;
    ScoreTiles tiles(problem_, thread);
    Range seen = tiles.SelectRows(head, rows);
    if (parts > 1) {
      const Range blocks = {RoundDown(seen.begin, kKeyBlock), seen.end};
      seen = Intersect(seen, blocks.Part(part, parts, kKeyBlock));
      if (seen.empty()) return;
    }
    tiles.LoadQueries(head);
    const Matrix scores = scores_[thread];
    const Matrix all_keys = KeyRows(t_.key, head), all_values = KeyRows(t_.value, head);
    const Partial spare = PartialIn(partials_[thread], kTallStripRows, width_);
    const Partial own = PartialIn(spare.Row(kTallStripRows), rows.size(), width_);

    const bool few = rows.size() <= kInPlaceRows;
    Prefetcher upcoming;
    if (next != nullptr && stacked_ == 1 &&
        (!few || (rows.size() > kFewRows && head.columns() <= rows.size()))) {
      for (const Tensor* tensor : {&t_.query, &t_.y})
        upcoming.Add(QueryRows(*tensor, next->head).Rows(next->rows));
      for (const Tensor* tensor : {&t_.key, &t_.value})
        upcoming.Add(FirstKeyBlock(*tensor, next->head));
    }
    const int64_t next_key =
        !few || next == nullptr || next->rows.empty() ? seen.begin
        : next->part > 0
            ? seen.end
            : RoundDown(problem_.masks.Window(next->head, next->rows.begin).begin, kPanelWidth);
    const auto lookahead = [&](const Tensor& tensor, const Matrix& all) {
      Lookahead ahead(all.Rows(seen), KeyRows(tensor, next ? next->head : head).At<void>(next_key));
      ahead.Start(few && is_first && all.row_stride == all.columns);
      return [ahead, row_bytes = all.columns * SizeOf(all.dtype), seen](Range columns) {
        return ahead.After((columns.begin - seen.begin) * row_bytes);
      };
    };
    const auto keys_ahead = lookahead(t_.key, all_keys),
               values_ahead = lookahead(t_.value, all_values);

    ForEachKeyBlock(seen, [&](Range block) {
      tiles.LoadKeys(head, block, !few);
      Matrix values = all_values.Rows(block);
      bool pack = !few || !SumsTakeInPlace(values);
      if (!pack) problem_.masks.ForEachPadding(head, block, [&](int64_t) { pack = true; });
      if (pack) {
        values = values_.Packed(thread, values);
        ClearPadding(problem_.masks, head, block, values);
      }
      const Partial whole = parts > 1 ? OfBlock(task, block) : own;
      const bool merges = parts == 1 && block.begin > seen.begin;
      const int64_t height = block.size() <= kKeyBlock / 2 && problem_.masks.AllRowsShareAWindow()
                                 ? kTallStripRows
                                 : kStripRows;
      for (int64_t first = rows.begin; first < rows.end; first += height) {
        const Range strip = rows.From(first, height);
        const Range columns = tiles.Seen(strip, block);
        const Partial so_far = whole.Rows(strip - rows.begin);
        if (columns.empty() && !merges) so_far.Clear();
        if (columns.empty()) continue;
        const Partial partial = merges ? spare.Rows({0, strip.size()}) : so_far;
        const Matrix weights = scores.Block({0, strip.size()}, {0, columns.size()});
        tiles.Compute(head, strip, columns, scores, keys_ahead(columns));
        Weigh(weights, partial, upcoming);
        for (int64_t row = first; dropout_.active() && row < strip.end; ++row) {
          DropRow(dropout_, {head.QueryOf(row), head.sample, head.IndexOf(row)}, columns,
                  weights.At(row - first), weights.At(row - first));
        }
        const Matrix some_values = values.Rows(columns - block.begin);
        if (pack) {
          problem_.multiply.InCache(thread, {weights, some_values, partial.sums});
        } else {
          SumInPlace(weights, some_values, partial.sums, problem_.multiply.rounds(),
                     values_ahead(columns));
        }
        if (merges) Merge(so_far, partial);
      }
    });
    if (parts > 1) return;
    if (seen.empty()) own.Clear();
    Finish(task, own, spare);
  }

  // Ends what several tasks have begun.
  void MergeBlocks(int thread, const Task& task) const {
    if (task.rows.empty()) return;
    const Partial spare = PartialIn(partials_[thread], kTallStripRows, width_);
    const Partial own = PartialIn(spare.Row(kTallStripRows), task.rows.size(), width_);
    own.Clear();
    const Range seen = ScoreTiles(problem_, thread).SelectRows(task.head, task.rows);
    // Asking for all that other cores wrote hides the waits.
    ForEachKeyBlock(
        seen, [&](Range block) { PrefetchRow(OfBlock(task, block).Row(0), own.rows() * pitch_); });
    ForEachKeyBlock(seen, [&](Range block) {
      for (int64_t first = 0; first < own.rows(); first += kTallStripRows) {
        const Range strip = task.rows.From(first, kTallStripRows);
        Merge(own.Rows(strip), OfBlock(task, block).Rows(strip));
      }
    });
    Finish(task, own, spare);
  }

  void Finish(const Task& task, const Partial own, const Partial spare) const {
    if (problem_.options.quiet_softmax) {  // It sees one more key.
      spare.Clear(0, 1);
      for (int64_t first = 0; first < own.rows(); first += kTallStripRows)
        Merge(own.Rows(Range{0, own.rows()}.From(first, kTallStripRows)), spare);
    }
    const Head& head = task.head;
    const Range queries = {head.QueryOf(task.rows.begin), head.QueryOf(task.rows.end)};
    for (int64_t member = 0; member < head.stacked; ++member) {
      const Partial done = {MemberRows(own.sums, head, member)};
      const Matrix y = QueryRows(t_.y, head, member).Rows(queries);
      const Matrix statistics =
          statistics_ ? QueryRows(statistics_, head, member).Rows(queries) : Matrix();
      WithFloatType(y.dtype, [&]<class T>(T) {
        for (int64_t row = 0; row < y.rows; ++row) {
          const bool blind = done.total(row) == 0;
          const float inverse = blind ? 0 : 1 / done.total(row);
          ForEachVector(y.columns, [=, from = done.Row(row), to = y.At<T>(row)](auto at) {
            at.Store(to, blind ? Zero() : at.Load(from) * Splat(inverse));
          });
          if (!statistics_) continue;
          statistics.At(row)[0] = Shift(done.maximum(row));
          statistics.At(row)[1] = inverse;
        }
      });
    }
  }

  // The weights take a second pass over the scores, once each row's statistics are final.
  void WriteWeights(int thread, const Head& head, Range rows) const {
    if (rows.empty()) return;
    ScoreTiles tiles(problem_, thread);
    const Range seen = tiles.SelectRows(head, rows);
    tiles.LoadQueries(head);
    const Matrix scores = scores_[thread];
    const Vec share = Splat(1 / static_cast<float>(t_.query.shape[1]));
    ForEachKeyBlock(seen, [&](Range block) {
      tiles.LoadKeys(head, block);
      for (int64_t first = rows.begin; first < rows.end; first += kStripRows) {
        const Range strip = rows.From(first, kStripRows);
        const Range columns = tiles.Seen(strip, block);
        if (columns.empty()) continue;
        tiles.Compute(head, strip, columns, scores);
        for (int64_t row = strip.begin; row < strip.end; ++row) {
          const int64_t batch = head.queries.batch, query = head.queries.positions.begin + row;
          const int64_t key = head.keys.positions.begin + columns.begin;
          const float* saved = statistics_.pointer<float>(batch, head.index, query);
          float* weights = scores.At(row - first);
          ForEachVector(columns.size(), [=](auto at) {
            at.Store(weights, Softmax(at.Load(weights), Splat(saved[0]), Splat(saved[1])));
          });
          DropRow(dropout_, {row, head.sample, head.index}, columns, weights, weights);
          if (t_.weights) {
            CopyRow(weights, t_.weights.pointer<float>(batch, head.index, query, key),
                    columns.size());
          }
          if (!t_.mean_weights) continue;
          ForEachVector(columns.size(),
                        [=, mean = t_.mean_weights.pointer<float>(batch, query, key)](auto at) {
                          at.Store(mean, hn::MulAdd(at.Load(weights), share, at.Load(mean)));
                        });
        }
      }
    });
  }

  const AttentionTensors& t_;
  int64_t group_;  // The query heads for each key head.
  int64_t task_rows_;
  int64_t width_, pitch_;  // Of a Partial.
  ScoreProblem problem_;
  int64_t stacked_;
  PrivatePanels values_;
  PrivateMatrix scores_;
  PerThread<float> partials_;  // A spare strip, and then a task's rows.
  int64_t blocks_;             // Of keys; or 0, if one task takes all of them.
  float* of_blocks_;
  Tensor statistics_;
  Dropout dropout_;
};

}  // namespace

// In rounded.cc. False if it does not take the call, which depends on no extent.
bool AttendRounded(Context& context, const AttentionTensors& t, const AttentionOptions& options);

void AttentionKernel(Context& context, const AttentionTensors& t, const AttentionOptions& options) {
#if HWY_TARGET == HWY_AVX3
  if (AttendRounded(context, t, options)) return;
#endif
  ForwardPass pass(context, t, options);
  if (!context.planning()) pass.Run(context.threads(), context.ring().rank());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Attention, AttentionKernel, .any_dtype = "query key value y")
#endif
