// Attention in tiles, with an online softmax: no row of scores is ever held whole.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/forward.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/softmax-inl.h"
#include "cpu/attention/tasks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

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
    const int threads = ThreadsFor(available, problem_.Cycles());
    const Division division(t_, problem_.options, stacked_, threads, blocks_);
    TaskQueue tasks(division.count());
    // The mean over the heads is one task's, so that they are added in order.
    const int64_t heads_together = t_.mean_weights ? std::max<int64_t>(t_.query.shape[1], 1) : 1;
    TaskQueue weight_tasks(division.singles() / heads_together);
    ZeroView(t_.weights, threads);
    ZeroView(t_.mean_weights, threads);

    Parallel(threads, [&](const Team& team) {
      problem_.masks.Scan(team);
      if (division.in_order()) {
        const Range mine = team.Share(division.count());
        const bool fetches = team.size() > 1 && QuerySequences(t_).count() == 1;
        for (int64_t i = mine.begin; fetches && i < mine.end; ++i) Fetch(division[i].head);
        RunTasks(team.thread(), division, mine);
      } else {
        for (Range run; tasks.Take(team, run);) RunTasks(team.thread(), division, run);
      }
      if (division.splits_keys()) {
        team.Barrier();
        const Range mine = team.Share(division.stacks());
        for (int64_t i = mine.begin; i < mine.end; ++i)
          MergeBlocks(team.thread(), division.WithAllKeys(i));
      }
      if (!t_.weights && !t_.mean_weights) return;
      team.Barrier();
      for (int64_t task = 0; weight_tasks.Take(task);) {
        for (int64_t i = task * heads_together; i < (task + 1) * heads_together; ++i) {
          const Task single = division.Single(i);
          WriteWeights(team.thread(), single.head, single.rows);
        }
      }
    });
  }

 private:
  void RunTasks(int thread, const Division& division, Range run) const {
    if (run.empty()) return;
    Task task = division[run.begin];
    for (int64_t index = run.begin; index < run.end; ++index) {
      const bool is_last = index + 1 == run.end;
      const Task next = is_last ? task : division[index + 1];
      if (t_.query_lengths && division.Leads(index)) ZeroPaddedRows(task.head);
      Attend(thread, task, index == run.begin, is_last ? nullptr : &next);
      task = next;
    }
  }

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
    for (int64_t member = 0; member < head.stacked; ++member) {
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
