// Attention in tiles, with an online softmax: no row of scores is ever held whole.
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

// A row's softmax so far.
struct Running {
  float maximum;
  float sum;  // Of e^(score - maximum).
};

// What is subtracted from a row's scores: its maximum, unless it has seen nothing yet.
HWY_INLINE float Shift(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

class ForwardPass {
 public:
  ForwardPass(Context& context, const AttentionTensors& t, const AttentionOptions& options)
      : t_(t),
        task_rows_(std::min(t.query.shape[2], kMostTaskRows)),
        problem_(context, t, options, task_rows_),
        values_(context, problem_.multiply, kKeyBlock, t.value.shape[3]),
        scores_(context, kTallStripRows, kKeyBlock),
        sums_(context, task_rows_, t.value.shape[3]),
        running_(context.Private<Running>(task_rows_)),
        statistics_(t.weights || t.mean_weights
                        ? context.OrScratch(t.saved_softmax, DType::kFloat32,
                                            {t.y.shape[0], t.y.shape[1], t.y.shape[2], 2})
                        : t.saved_softmax) {}

  void Run(int available, int rank) {
    dropout_ = WeightDropout(t_, problem_.options, rank);
    const Sequences queries = QuerySequences(t_);
    const int64_t samples = queries.count(), heads = t_.query.shape[1];
    int64_t longest = 0;
    for (int64_t i = 0; i < samples; ++i) longest = std::max(longest, queries[i].positions.size());

    // Tasks get shorter until each thread has several. The last rows go first, since under a causal
    // mask they take longest.
    const int threads = ThreadsFor(available, problem_.Cycles());
    const int64_t wanted =
        DivideUp(threads > 1 ? 6 * threads : 1, std::max<int64_t>(samples * heads, 1));
    const int64_t spans = std::max({int64_t{1}, DivideUp(longest, kMostTaskRows),
                                    std::min(wanted, longest / kFewestTaskRows)});
    const auto rows_of = [&](int64_t span, const Head& head) {
      return Intersect(Range{0, longest}.Part(spans - 1 - span, spans, kStripRows),
                       {0, head.rows()});
    };
    TaskQueue tasks(spans * samples * heads);
    // The mean over the heads is one task's, so that they are added in order.
    const int64_t heads_together = t_.mean_weights ? heads : 1;
    TaskQueue weight_tasks((t_.weights || t_.mean_weights) && heads > 0
                               ? spans * samples * heads / heads_together
                               : 0);
    ZeroView(t_.weights, threads);
    ZeroView(t_.mean_weights, threads);

    Parallel(threads, [&](const Team& team) {
      problem_.masks.Scan(team);
      const auto head_of = [&](int64_t task) {
        return Head(t_, task / heads % samples, task % heads);
      };
      const auto run = [&](Range batch) {
        for (int64_t task = batch.begin; task < batch.end; ++task) {
          Prefetcher upcoming;
          if (task + 1 < batch.end) {
            const Head next = head_of(task + 1);
            const Range rows = rows_of((task + 1) / heads / samples, next);
            for (const Tensor* tensor : {&t_.query, &t_.y})
              upcoming.Add(QueryRows(*tensor, next).Rows(rows));
            for (const Tensor* tensor : {&t_.key, &t_.value})
              upcoming.Add(FirstKeyBlock(*tensor, next));
          }
          const Head head = head_of(task);
          const int64_t span = task / heads / samples;
          if (span == 0) ZeroPaddedRows(head);
          Attend(team.thread(), head, rows_of(span, head), upcoming);
        }
      };
      // A short text's heads go to the threads in order, as the columns of its projections did.
      if (samples == 1 && spans == 1 && std::max(longest, t_.key.shape[2]) <= kShortRows) {
        const Range mine = team.Share(heads);
        for (int64_t i = mine.begin; team.size() > 1 && i < mine.end; ++i) Fetch(head_of(i));
        run(mine);
      } else {
        for (Range batch; tasks.Take(team, batch);) run(batch);
      }
      if (t_.weights || t_.mean_weights) team.Barrier();
      for (int64_t task = 0; weight_tasks.Take(task);) {
        for (int64_t i = task * heads_together; i < (task + 1) * heads_together; ++i) {
          const Head head = head_of(i);
          WriteWeights(team.thread(), head, rows_of(i / heads / samples, head));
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
    each_row(QueryRows(t_.query, head), to_read);
    each_row(KeyRows(t_.key, head), to_read);
    each_row(KeyRows(t_.value, head), to_read);
    each_row(QueryRows(t_.y, head), [](const float* row, int64_t size) { ClaimRow(row, size); });
  }

  void ZeroPaddedRows(const Head& head) const {
    if (!t_.query_lengths) return;
    for (const Tensor* tensor : {&t_.y, &statistics_}) {
      if (*tensor) ZeroRows(QueryRows(*tensor, head).Rows({head.rows(), t_.y.shape[2]}));
    }
  }

  void Attend(int thread, const Head& head, Range rows, Prefetcher& upcoming) const {
    if (rows.empty()) return;
    ScoreTiles tiles(problem_, thread);
    const Range seen = tiles.SelectRows(head, rows);
    tiles.LoadQueries(head);
    const Matrix scores = scores_[thread];
    const Matrix sums = sums_[thread].Rows({0, rows.size()});
    Running* running = running_[thread];

    // A quiet softmax has seen one key already, with score 0 and value 0.
    std::fill_n(running, rows.size(),
                problem_.options.quiet_softmax ? Running{0, 1} : Running{-kInfinity, 0});

    ForEachKeyBlock(seen, [&](Range block) {
      bool pack = rows.size() > kFewRows;
      if (!pack) problem_.masks.ForEachPadding(head, block, [&](int64_t) { pack = true; });
      tiles.LoadKeys(head, block, pack);
      Matrix values = KeyRows(t_.value, head).Rows(block);
      if (pack) {
        values = values_.Packed(thread, values);
        ClearPadding(problem_.masks, head, block, values);
      }
      const int64_t height = block.size() <= kKeyBlock / 2 && problem_.masks.AllRowsShareAWindow()
                                 ? kTallStripRows
                                 : kStripRows;
      for (int64_t first = rows.begin; first < rows.end; first += height) {
        const Range strip = rows.From(first, height);
        const Range columns = tiles.Seen(strip, block);
        const Matrix strip_sums = sums.Rows(strip - rows.begin);
        const bool later = block.begin > seen.begin;
        if (columns.empty() && !later) ZeroRows(strip_sums);
        if (columns.empty()) continue;
        const Matrix weights = scores.Block({0, strip.size()}, {0, columns.size()});
        tiles.Compute(head, strip, columns, scores);
        AdvanceSoftmax(weights, running + (first - rows.begin), strip_sums, later, upcoming);
        for (int64_t i = 0; dropout_.active() && i < strip.size(); ++i) {
          DropRow(dropout_, {first + i, head.sample, head.index}, columns, weights.At(i),
                  weights.At(i));
        }
        tiles.Multiply({weights, values.Rows(columns - block.begin), strip_sums, later});
      }
    });
    if (seen.empty()) ZeroRows(sums);
    Finish(head, rows, sums, running);
  }

  // Replaces scores by e^(score - the row's new maximum), and rescales the sums to that maximum.
  // The rows go through each stage together, so that one's horizontal sums overlap the next's work.
  static void AdvanceSoftmax(const Matrix scores, Running* running, const Matrix sums, bool rescale,
                             Prefetcher& upcoming) {
    const int64_t padded = RoundUp(scores.columns, kPanelWidth);
    constexpr int64_t kPaddedRows = RoundUp(kTallStripRows, kLanes);
    float shifts[kPaddedRows], decays[kPaddedRows] = {};
    for (int64_t row = 0; row < scores.rows; ++row) {
      const float* values = scores.At(row);
      Vec highest = Splat(running[row].maximum);
      for (int64_t i = 0; i < padded; i += kPanelWidth) {
        Vec in_panel = Load(values + i);
        for (int64_t lane = kLanes; lane < kPanelWidth; lane += kLanes) {
          in_panel = hn::Max(in_panel, Load(values + i + lane));
        }
        highest = hn::Max(highest, in_panel);
      }
      const float maximum = MaxOfLanes(highest);
      shifts[row] = Shift(maximum);
      decays[row] = std::exchange(running[row].maximum, maximum) - shifts[row];
    }
    for (int64_t i = 0; i < scores.rows; i += kLanes)
      Store(decays + i, ExpOfNonPositive(Load(decays + i)));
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
      running[row].sum = running[row].sum * decays[row] + SumOfLanes(sum);
      if (!rescale) continue;
      ForEachVector(sums.columns, [to = sums.At(row), decay = Splat(decays[row])](auto at) {
        at.Store(to, at.Load(to) * decay);
      });
    }
  }

  void Finish(const Head& head, Range rows, const Matrix sums, const Running* running) const {
    const Matrix y = QueryRows(t_.y, head).Rows(rows);
    const Matrix statistics = statistics_ ? QueryRows(statistics_, head).Rows(rows) : Matrix();
    WithFloatType(y.dtype, [&]<class T>(T) {
      for (int64_t row = 0; row < y.rows; ++row) {
        const bool blind = running[row].sum == 0;
        const float inverse = blind ? 0 : 1 / running[row].sum;
        ForEachVector(y.columns, [=, from = sums.At(row), to = y.At<T>(row)](auto at) {
          at.Store(to, blind ? Zero() : at.Load(from) * Splat(inverse));
        });
        if (!statistics_) continue;
        statistics.At(row)[0] = Shift(running[row].maximum);
        statistics.At(row)[1] = inverse;
      }
    });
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
  int64_t task_rows_;
  ScoreProblem problem_;
  PrivatePanels values_;
  PrivateMatrix scores_;
  PrivateMatrix sums_;  // Of weights x values, not yet divided by the weights' sum.
  PerThread<Running> running_;
  Tensor statistics_;
  Dropout dropout_;
};

}  // namespace

void AttentionKernel(Context& context, const AttentionTensors& t, const AttentionOptions& options) {
  ForwardPass pass(context, t, options);
  if (!context.planning()) pass.Run(context.threads(), context.ring().rank());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Attention, AttentionKernel, .any_dtype = "query key value y")
#endif
