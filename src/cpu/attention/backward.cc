// Attention's gradients, by recomputing the weights a tile at a time. With A the softmax, W the
// weights (A after dropout) and S the scores:
//
//   grad W = grad y · V'       grad S = A * (grad W * dropout - expectation)
//   grad V = W' · grad y       grad K = grad S' · Q          grad Q = grad S · K
//
// A row's expectation is the sum of W * grad W. It is summed so if one block holds all the keys,
// and a row's grad S then cancels as it should, exactly where one key has all the weight. Longer
// rows take it as grad y · y, which saves a pass over the blocks but has roundings of its own.
//
// One thread takes a key head and all its query heads, so every sum has one order. If there are too
// few of those, it takes one block of their keys, and the blocks add to grad Q one after another.
#include "cpu/attention/ordered_accumulation.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/backward.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// The depth of the products that give grad K and grad V. Deeper ones would waste more on the
// diagonal of a causal mask, and push W and grad S (100 KB each) out of the second-level cache.
constexpr int64_t kQueryBlock = 8 * kStripRows;

// Samples that share a bias or relative tables add to their gradients in this many lanes, each in
// one thread.
int64_t BiasLanes(const Backward<AttentionTensors>& t) {
  constexpr int64_t kEnoughTasks = 32;
  const int64_t samples = QuerySequences(t.forward).count();
  if (t.grad.bias ? t.grad.bias.shape[0] != 1 : !t.forward.relative_buckets) return samples;
  return std::min(samples, DivideUp(kEnoughTasks, std::max<int64_t>(t.forward.key.shape[1], 1)));
}

class BackwardPass {
 public:
  BackwardPass(Context& context, const Backward<AttentionTensors>& t,
               const AttentionOptions& options)
      : t_(t.forward),
        grad_(t.grad),
        heads_(t_.query.shape[1]),
        key_heads_(t_.key.shape[1]),
        group_(key_heads_ > 0 ? heads_ / key_heads_ : 0),
        lanes_(BiasLanes(t)),
        sums_expectations_(grad_.weights || grad_.mean_weights ||
                           (grad_.bias && context.data() != DType::kFloat32)),
        key_blocks_(DivideUp(t_.key.shape[2], kKeyBlock)),
        progress_(context.Shared<OrderedAccumulation::Progress>(
            MaySplit(kMaxThreads) ? key_blocks_ : 0, lanes_, key_heads_)),
        problem_(context, t_, options, kQueryBlock),
        keys_(context, problem_.multiply, kKeyBlock, t_.key.shape[3]),
        values_(context, problem_.multiply, t_.value.shape[3], kKeyBlock),
        query_panels_(context, problem_.multiply, kQueryBlock, t_.key.shape[3]),
        grad_y_panels_(context, problem_.multiply, kQueryBlock, t_.value.shape[3]),
        grad_y_(context, kQueryBlock, t_.value.shape[3]),
        weights_(context, kQueryBlock, kKeyBlock),
        grad_scores_(context, kQueryBlock, kKeyBlock),
        grad_keys_(context, kKeyBlock, t_.key.shape[3]),
        grad_values_(context, kKeyBlock, t_.value.shape[3]),
        expectations_(context, group_, t_.query.shape[2]),
        bias_sums_(grad_.bias
                       ? context.Scratch(DType::kFloat32,
                                         {lanes_, heads_, grad_.bias.shape[2], t_.key.shape[2]})
                       : Tensor()),
        relative_(context, t, problem_.multiply, problem_.scale, lanes_, kQueryBlock) {
    if (bias_sums_ && bias_sums_.shape[2] == 1) bias_sums_.strides[2] = 0;
  }

  void Run(int available, int rank) {
    dropout_ = WeightDropout(t_, problem_.options, rank);
    const int threads = ThreadsFor(available, 2.5 * problem_.Cycles());
    ZeroView(bias_sums_, threads);
    relative_.Start(threads);
    if (group_ == 0) ZeroView(grad_.key), ZeroView(grad_.value);
    const int64_t groups = group_ > 0 ? lanes_ * key_heads_ : 0;
    const bool split = threads > 1 && MaySplit(threads);
    if (split) std::fill_n(progress_, key_blocks_ * groups, OrderedAccumulation::Progress());
    TaskQueue tasks(split ? key_blocks_ * groups : groups);
    Parallel(threads, [&](const Team& team) {
      problem_.masks.Scan(team);
      for (Range batch; tasks.Take(team, batch);) {
        for (int64_t task = batch.begin; task < batch.end; ++task) {
          Prefetcher upcoming =
              !split && task + 1 < batch.end ? PrefetcherFor(task + 1) : Prefetcher();
          const Range keys =
              split ? Range{0, kKeyBlock} + task / groups * kKeyBlock : Range{0, kMaxElements};
          for (int64_t sample = task % groups / key_heads_; sample < QuerySequences(t_).count();
               sample += lanes_) {
            RunGroup(team.thread(), {t_, sample, task % key_heads_ * group_}, keys,
                     split ? progress_ + task : nullptr, upcoming);
          }
        }
      }
      if (!grad_.bias && !t_.relative_buckets) return;
      team.Barrier();
      if (grad_.bias) ReduceBias(team);
      relative_.Finish(team);
    });
  }

 private:
  // Where a tile is, and what has been loaded for it.
  struct Tile {
    int thread;
    const Head& head;
    Range rows;
    Range block;     // The loaded keys.
    Range columns;   // Those of them that the rows may see.
    Matrix queries;  // From LoadQueries().
    Matrix grad_y;
    Matrix values;  // Transposed, in panels.
  };

  // Whether so many threads would take a block of keys each.
  bool MaySplit(int threads) const {
    return key_blocks_ > 1 && !sums_expectations_ && !t_.relative_buckets &&
           lanes_ == QuerySequences(t_).count() && lanes_ * key_heads_ < int64_t{3} * threads;
  }

  // Only for short sequences. Long ones hide the wait in their own work, and need the cache for it.
  Prefetcher PrefetcherFor(int64_t task) const {
    const Head head(t_, task / key_heads_, task % key_heads_ * group_);
    Prefetcher prefetcher;
    if (head.rows() > kKeyBlock) return prefetcher;
    for (const Tensor* tensor : {&grad_.y, &t_.query, &grad_.query}) {
      if (*tensor) prefetcher.Add(QueryRows(*tensor, head));
    }
    for (const Tensor* tensor : {&t_.key, &t_.value, &grad_.key, &grad_.value}) {
      if (*tensor) prefetcher.Add(FirstKeyBlock(*tensor, head));
    }
    return prefetcher;
  }

  // Takes the keys in `mine`, for the query heads from `first` on that share them.
  void RunGroup(int thread, const Head& first, Range mine, OrderedAccumulation::Progress* progress,
                Prefetcher& upcoming) const {
    Range seen;
    for (int64_t i = 0; i < group_; ++i)
      seen = Cover(seen, SeenBy({t_, first.sample, first.index + i}));
    seen.begin = RoundDown(seen.begin, kPanelWidth);
    const bool whole_rows = seen.end <= RoundDown(seen.begin, kKeyBlock) + kKeyBlock;
    const bool leads = mine.contains(seen.begin);
    if (leads) ZeroGradients(first, seen);
    seen = Intersect(seen, mine);
    if (seen.empty()) return;
    OrderedAccumulation order =
        progress ? OrderedAccumulation(leads ? nullptr : progress - lanes_ * key_heads_, progress)
                 : OrderedAccumulation();

    ScoreTiles tiles(problem_, thread);
    for (int64_t i = 0; !whole_rows && i < group_; ++i)
      StartExpectations(thread, {t_, first.sample, first.index + i});
    if (!whole_rows && sums_expectations_) {
      ForEachKeyBlock(seen, [&](Range block) {
        ForEachTile(thread, tiles, first, block, order,
                    [&](const Tile& tile) { AddToExpectations(tiles, tile); });
      });
    }
    ForEachKeyBlock(seen, [&](Range block) {
      const Matrix grad_keys = grad_keys_[thread].Rows({0, block.size()});
      const Matrix grad_values = grad_values_[thread].Rows({0, block.size()});
      ZeroRows(grad_keys);
      ZeroRows(grad_values);
      Matrix keys;
      int64_t keys_for = -1;
      ForEachTile(thread, tiles, first, block, order, [&](const Tile& tile) {
        // Each head may have its own padding.
        if (grad_.query && std::exchange(keys_for, tile.head.index) != tile.head.index) {
          keys = ScaledKeys(tile);
        }
        RunTile(tiles, tile, whole_rows, keys, grad_keys, grad_values, upcoming);
      });
      if (problem_.pairs_scores) LoadRows(grad_keys, grad_keys, problem_.scale);
      if (grad_.key) StoreRows(grad_keys, KeyRows(grad_.key, first).Rows(block));
      if (grad_.value) StoreRows(grad_values, KeyRows(grad_.value, first).Rows(block));
    });
  }

  // Those that are added to, and those of the keys that no row sees.
  void ZeroGradients(const Head& first, Range seen) const {
    for (int64_t i = 0; grad_.query && i < group_; ++i) {
      ZeroRows(QueryRows(grad_.query, {t_, first.sample, first.index + i})
                   .Rows({0, t_.query_lengths ? t_.query.shape[2] : first.rows()}));
    }
    const int64_t padded_keys = t_.key_lengths ? t_.key.shape[2] : first.columns();
    for (const Tensor* gradient : {&grad_.key, &grad_.value}) {
      if (!*gradient) continue;
      ZeroRows(KeyRows(*gradient, first).Rows({0, seen.begin}));
      ZeroRows(KeyRows(*gradient, first).Rows({seen.end, padded_keys}));
    }
  }

  // The columns that some row of a head may see.
  Range SeenBy(const Head& head) const {
    const int64_t most = problem_.masks.AllRowsShareAWindow() ? 1 : kMaxElements;
    Range seen;
    for (int64_t row = 0; row < std::min(head.rows(), most); ++row)
      seen = Cover(seen, problem_.masks.Window(head, row));
    return seen;
  }

  // As grad y · y, or as zero if a pass is to sum them.
  void StartExpectations(int thread, const Head& head) const {
    const Matrix y = QueryRows(t_.y, head), grad_y = QueryRows(grad_.y, head);
    float* expectations = Expectations(thread, head);
    const int64_t width = sums_expectations_ ? 0 : y.columns;
    WithFloatType(y.dtype, [&]<class T>(T) {
      for (int64_t row = 0; row < head.rows(); ++row) {
        expectations[row] =
            SumOver<1>(width, [a = y.At<T>(row), b = grad_y.At<T>(row)](auto at, Vec* sum) {
              *sum = hn::MulAdd(at.Load(a), at.Load(b), *sum);
            })[0];
      }
    });
  }

  void ForEachTile(int thread, ScoreTiles& tiles, const Head& first, Range block,
                   OrderedAccumulation& order, FunctionRef<void(const Tile&)> body) const {
    tiles.LoadKeys(first, block);
    const Matrix values = values_.Packed(thread, KeyRows(t_.value, first).Rows(block).Transposed());
    for (int64_t i = 0; i < group_; ++i) {
      const Head head(t_, first.sample, first.index + i);
      const int64_t blocks = DivideUp(head.rows(), kQueryBlock);
      const Range band = WindowBand(problem_.options, head.rows(), head.columns());
      for (int64_t part = 0; part < blocks; ++part) {
        const Range rows = Range{0, head.rows()}.Part(part, blocks, kStripRows);
        order.Enter();
        // Asking each row would make a narrow window cost the square of the length.
        if (Intersect(block, {band.begin + rows.begin, band.end + rows.end - 1}).empty()) continue;
        tiles.SelectRows(head, rows);
        const Range columns = tiles.Seen(rows, block);
        if (columns.empty()) continue;
        const Matrix grad_y = grad_y_[thread].Rows({0, rows.size()});
        LoadRows(QueryRows(grad_.y, head).Rows(rows), grad_y);
        body({thread, head, rows, block, columns, tiles.LoadQueries(head), grad_y, values});
      }
    }
    order.Leave();
  }

  Matrix ScaledKeys(const Tile& tile) const {
    const Matrix keys = keys_.InFloat32(tile.thread, KeyRows(t_.key, tile.head).Rows(tile.block));
    const Matrix flat = {keys.data, 1, PanelFloats(keys.rows, keys.columns)};
    LoadRows(flat, flat, problem_.scale);
    ClearPadding(problem_.masks, tile.head, tile.block, keys);
    return keys;
  }

  void RunTile(const ScoreTiles& tiles, const Tile& tile, bool whole_rows, const Matrix& keys,
               const Matrix& grad_keys, const Matrix& grad_values, Prefetcher& upcoming) const {
    const Range local_rows = {0, tile.rows.size()};
    const Matrix weights = weights_[tile.thread].Block(local_rows, {0, tile.columns.size()});
    const Matrix grad_scores =
        grad_scores_[tile.thread].Block(local_rows, {0, tile.columns.size()});
    for (int64_t first = tile.rows.begin; first < tile.rows.end; first += kStripRows) {
      const Range strip = tile.rows.From(first, kStripRows), rows = strip - tile.rows.begin;
      const Range columns = tiles.Seen(strip, tile.block);
      const Range local = columns.empty() ? Range() : columns - tile.columns.begin;
      const Range padded = {local.begin, RoundUp(local.end, kPanelWidth)};
      for (const Range unseen : {Range{0, padded.begin}, Range{padded.end, weights.columns}}) {
        if (unseen.empty()) continue;
        ZeroRows(weights.Block(rows, unseen));
        ZeroRows(grad_scores.Block(rows, unseen));
      }
      if (columns.empty()) continue;
      tiles.Compute(tile.head, strip, columns, weights.Block(rows, padded));
      problem_.multiply.InCache(
          tile.thread, {tile.grad_y.Rows(rows),
                        tile.values.Columns(padded + (tile.columns.begin - tile.block.begin)),
                        grad_scores.Block(rows, padded)});
      for (int64_t row = strip.begin; row < strip.end; ++row) {
        upcoming.Step();
        ThroughSoftmax(tile, whole_rows, row, columns,
                       weights.At(row - tile.rows.begin, local.begin),
                       grad_scores.At(row - tile.rows.begin, local.begin));
      }
      if (!grad_.query) continue;
      problem_.multiply.InCache(
          tile.thread, {grad_scores.Block(rows, local), keys.Rows(columns - tile.block.begin),
                        QueryRows(grad_.query, tile.head).Rows(strip), true});
    }
    const Range among_keys = tile.columns - tile.block.begin;
    if (t_.relative_buckets) {
      relative_.Add(tile.thread, problem_.masks, tile.head, tile.rows, tile.columns, grad_scores,
                    grad_keys.Rows(among_keys));
    }
    if (grad_.value) {
      problem_.multiply.InCache(
          tile.thread, {weights.Transposed(), grad_y_panels_.Packed(tile.thread, tile.grad_y),
                        grad_values.Rows(among_keys), true});
    }
    if (grad_.key) {
      problem_.multiply.InCache(
          tile.thread, {grad_scores.Transposed(), query_panels_.Packed(tile.thread, tile.queries),
                        grad_keys.Rows(among_keys), true});
    }
  }

  // Turns a row's S into W, and its grad W into grad S, to the end of the last panel.
  void ThroughSoftmax(const Tile& tile, bool whole_row, int64_t row, Range columns, float* scores,
                      float* gradient) const {
    const Head& head = tile.head;
    const int64_t padded = RoundUp(columns.size(), kPanelWidth);
    const int64_t query = head.queries.positions.begin + row;
    const float* saved = t_.saved_softmax.pointer<float>(head.queries.batch, head.index, query);
    const Vec maximum = Splat(saved[0]), inverse_sum = Splat(saved[1]);
    AddDirectGradient(head, row, columns, gradient);
    const auto softmax = [=](auto at) { return Softmax(at.Load(scores), maximum, inverse_sum); };
    const auto if_seen = [=](auto at, Vec v) {
      return hn::IfThenZeroElse(at.Load(scores) == Splat(-kInfinity), v);
    };
    const auto through = [&](const auto& dropped) {
      const auto finish_with = [=](float expectation) {
        return [=](auto at, Vec probability) {
          const Vec centred = dropped(at, at.Load(gradient)) - Splat(expectation);
          at.Store(gradient, if_seen(at, probability * centred));
          at.Store(scores, dropped(at, probability));
        };
      };
      if (!whole_row)
        return MapVectors(padded, softmax, finish_with(Expectations(tile.thread, head)[row]));
      float probabilities[kKeyBlock];
      Vec sum = Zero(), total = Zero();  // The probabilities' total is 1 only to a few roundings.
      if (problem_.options.quiet_softmax)
        total = Softmax(Zero(), maximum, inverse_sum) * Splat(1.0f / kLanes);
      MapVectors(padded, softmax, [&](auto at, Vec probability) {
        at.Store(probabilities, probability);
        total += probability;
        sum += if_seen(at, probability * dropped(at, at.Load(gradient)));
      });
      const auto finish = finish_with(SumOfLanes(sum) / SumOfLanes(total));
      ForEachVector(padded, [&](auto at) { finish(at, at.Load(probabilities)); });
    };
    if (dropout_.active()) {
      float factors[kKeyBlock];
      DropRow(dropout_, {row, head.sample, head.index}, Range{0, padded} + columns.begin, nullptr,
              factors);
      through([&factors](auto at, Vec v) { return v * at.Load(factors); });
    } else {
      through([](auto, Vec v) { return v; });
    }
    if (!bias_sums_) return;
    AddRow(gradient,
           bias_sums_.pointer<float>(head.sample % lanes_, head.index, query,
                                     head.keys.positions.begin + columns.begin),
           columns.size());
  }

  // The part of grad W that comes from the caller's use of the weights, not through y.
  HWY_INLINE void AddDirectGradient(const Head& head, int64_t row, Range columns,
                                    float* gradient) const {
    const int64_t batch = head.queries.batch, query = head.queries.positions.begin + row;
    const int64_t key = head.keys.positions.begin + columns.begin;
    if (grad_.weights) {
      AddRow(grad_.weights.pointer<float>(batch, head.index, query, key), gradient, columns.size());
    }
    if (!grad_.mean_weights) return;
    const Vec share = Splat(1 / static_cast<float>(heads_));
    ForEachVector(columns.size(),
                  [=, mean = grad_.mean_weights.pointer<float>(batch, query, key)](auto at) {
                    at.Store(gradient, hn::MulAdd(at.Load(mean), share, at.Load(gradient)));
                  });
  }

  void AddToExpectations(const ScoreTiles& tiles, const Tile& tile) const {
    const Head& head = tile.head;
    const int64_t size = tile.columns.size();
    const Matrix scores = weights_[tile.thread];
    const Matrix gradients = grad_scores_[tile.thread].Block({0, tile.rows.size()}, {0, size});
    tiles.Compute(head, tile.rows, tile.columns, scores);
    problem_.multiply.InCache(
        tile.thread,
        {tile.grad_y, tile.values.Columns(tile.columns - tile.block.begin), gradients});
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      const float* saved = QueryRows(t_.saved_softmax, head).At(row);
      const float* values = scores.At(row - tile.rows.begin);
      float* gradient = gradients.At(row - tile.rows.begin);
      AddDirectGradient(head, row, tile.columns, gradient);
      DropRow(dropout_, {row, head.sample, head.index}, tile.columns, gradient, gradient);
      Expectations(tile.thread, head)[row] += SumOver<1>(size, [=](auto at, Vec* sum) {
        const Vec score = at.Within(at.Load(values), -kInfinity);
        const Vec term = Softmax(score, Splat(saved[0]), Splat(saved[1])) * at.Load(gradient);
        *sum += hn::IfThenZeroElse(score == Splat(-kInfinity), term);
      })[0];
    }
  }

  // Sums the lanes' gradients over the axes on which the bias is broadcast.
  void ReduceBias(const Team& team) const {
    const Shape& shape = grad_.bias.shape;
    const int64_t keys = t_.key.shape[2];
    const Range mine = team.Share(shape[0] * shape[1] * shape[2]);
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      const int64_t batch = i / shape[2] / shape[1], head = i / shape[2] % shape[1],
                    query = i % shape[2];
      const Range lanes = shape[0] == 1 ? Range{0, lanes_} : Range{batch, batch + 1};
      const Range heads = shape[1] == 1 ? Range{0, heads_} : Range{head, head + 1};
      auto* total = grad_.bias.pointer<float>(batch, head, query);
      FillRow(total, shape[3]);
      for (int64_t lane = lanes.begin; lane < lanes.end; ++lane) {
        for (int64_t source = heads.begin; source < heads.end; ++source) {
          const float* row = bias_sums_.pointer<float>(lane, source, query);
          if (shape[3] == keys) {
            AddRow(row, total, keys);
          } else {
            *total += SumOver<1>(keys, [=](auto at, Vec* sum) { *sum += at.Load(row); })[0];
          }
        }
      }
    }
  }

  float* Expectations(int thread, const Head& head) const {
    return expectations_[thread].At(head.index - head.key_index * group_);
  }

  static void StoreRows(const Matrix& from, const Matrix& to) {
    WithFloatType(to.dtype, [&]<class T>(T) {
      for (int64_t row = 0; row < to.rows; ++row) CopyRow(from.At(row), to.At<T>(row), to.columns);
    });
  }

  const AttentionTensors& t_;
  const AttentionTensors& grad_;
  int64_t heads_, key_heads_, group_, lanes_;
  // The shortcut through y misses the caller's own use of the weights. And it carries the rounding
  // of a 16-bit y, which would add up over all the rows that share a bias.
  bool sums_expectations_;
  int64_t key_blocks_;
  OrderedAccumulation::Progress* progress_;  // [key blocks, lanes, key heads]
  ScoreProblem problem_;
  PrivatePanels keys_, values_, query_panels_, grad_y_panels_;
  PrivateMatrix grad_y_, weights_, grad_scores_, grad_keys_, grad_values_, expectations_;
  Tensor bias_sums_;  // [lanes, heads, the bias's queries, keys]
  RelativeGradients relative_;
  Dropout dropout_;
};

}  // namespace

void AttentionBackwardKernel(Context& context, const Backward<AttentionTensors>& t,
                             const AttentionOptions& options) {
  BackwardPass pass(context, t, options);
  if (!context.planning()) pass.Run(context.threads(), context.ring().rank());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::AttentionBackward, AttentionBackwardKernel,
               .any_dtype = "query key value y grad.y grad.key grad.value")
#endif
