// Attention for an encoder in int8, whose queries, keys and values are off by about 1% already.
//
// Each query and key is scaled to a length of 2^15 and rounded to int16, which moves it by about a
// 20,000th. The weights and values are bfloat16, and the exponential is no finer than they are. So
// both products take two steps of depth at once.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/rounded.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/scores-inl.h"
#include "cpu/matmul/pairs-inl.h"
#include "cpu/matmul/transpose-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// A strip of so many rows goes through both products and the softmax together. With two vectors of
// sums each they hide the dot products' latency, and one vector holds a number for each of them.
constexpr int kRows = 8;
// Keys at a time. Most texts and images are then one block.
constexpr int64_t kBlock = 512;
// The rows of a task share one rounding of the keys and values, which costs as much as a strip.
constexpr int64_t kMostTaskRows = 80 * kRows;
// A left operand lies in chunks of [kRows][kLanes] words, so that all its offsets are constants.
constexpr int64_t kChunk = kRows * kLanes;
constexpr int64_t kChunkDepth = 2 * kLanes;

using ForRows = std::array<float, kLanes>;  // Lane i has the number of row i % kRows.
using Scores = float[kRows][Pitch(kBlock)];

template <int kCount, class Body>
HWY_INLINE void Each(const Body& body) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) body(i);
}

// Combines the lanes of each row's vector, in a third of the operations that each alone would take.
template <class Combine>
HWY_INLINE Vec ReduceEach(const Vec (&rows)[kRows], const Combine& combine) {
  const auto weave = [&](Vec a, Vec b) {
    return combine(hn::InterleaveLower(kFloats, a, b), hn::InterleaveUpper(kFloats, a, b));
  };
  const Vec low = weave(weave(rows[0], rows[2]), weave(rows[1], rows[3]));
  const Vec high = weave(weave(rows[4], rows[6]), weave(rows[5], rows[7]));
  const Vec halves =
      combine(hn::OddEvenBlocks(high, low), hn::SwapAdjacentBlocks(hn::OddEvenBlocks(low, high)));
  return combine(halves, hn::ConcatLowerUpper(kFloats, halves, halves));
}
HWY_INLINE Vec SumEach(const Vec (&rows)[kRows]) {
  return ReduceEach(rows, [](Vec a, Vec b) { return a + b; });
}

// The next head's rows, of which each Step() brings one into the second-level cache.
class Upcoming {
 public:
  Upcoming() = default;
  Upcoming(const AttentionTensors& t, const Head& head)
      : count_(std::min(head.rows(), head.columns())),
        matrices_{QueryRows(t.query, head), KeyRows(t.key, head), KeyRows(t.value, head),
                  QueryRows(t.y, head)} {}

  int64_t fetched() const { return row_; }
  HWY_INLINE void Step() {
    const int64_t row = row_++;
    if (row >= count_) return;
    Each<4>([&](int i) {
      const float* values = static_cast<float*>(matrices_[i].data) + row * matrices_[i].row_stride;
      for (int64_t at = 0; at < matrices_[i].columns; at += kChunkDepth)
        __builtin_prefetch(values + at, 0, 2), __builtin_prefetch(values + at + kLanes, 0, 2);
    });
  }

 private:
  int64_t row_ = 0, count_ = 0;
  Matrix matrices_[4];
};

struct Int16Dot {
  static HWY_INLINE Vec MulAdd(Vec left, Vec right, Vec sums) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(left.raw), "v"(right.raw));
    return sums;
  }
};

// Multiplies a strip by some columns in panels, two vectors at a time. Each vector of sums starts
// as open(row, column), and is handed to close(row, column, sums). Each tile fetches a little of
// `upcoming`: in one burst, the arithmetic would wait for the last-level cache.
template <class Instruction, int kVectors = 2, class Open, class Close>
HWY_INLINE void MultiplyStrip(const float* left, int64_t words, const float* panels,
                              int64_t panel_stride, Range columns, Upcoming& upcoming,
                              const Open& open, const Close& close) {
  int64_t column = columns.begin;
  for (; columns.end - column > (kVectors - 1) * kLanes; column += kVectors * kLanes) {
    upcoming.Step();
    Vec sums[kRows * kVectors];
    Each<kRows * kVectors>(
        [&](int i) { sums[i] = open(i / kVectors, column + i % kVectors * kLanes); });
    const float* right = panels + column / kLanes * panel_stride;
    const float* chunk = left;
    for (int64_t rest = words; rest > 0; rest -= kLanes, chunk += kChunk) {
      const float* const end = chunk + std::min(rest, kLanes);
#pragma GCC unroll 1
      for (const float* word = chunk; word != end; ++word, right += kLanes) {
        Each<kRows * kVectors>([&](int i) {
          sums[i] = Instruction::MulAdd(Splat(word[i / kVectors * kLanes]),
                                        Load(right + i % kVectors * panel_stride), sums[i]);
        });
      }
    }
    Each<kRows * kVectors>(
        [&](int i) { close(i / kVectors, column + i % kVectors * kLanes, sums[i]); });
  }
  if constexpr (kVectors > 1) {
    MultiplyStrip<Instruction, 1>(left, words, panels, panel_stride, {column, columns.end},
                                  upcoming, open, close);
  }
}

// Rounds `count` rows of `depth` floats into chunks, and returns their scales. The last row stands
// in for any that are missing. No sum of products overflows, since the lengths are below 2^15.
HWY_INLINE Vec RoundStrip(const float* first, int64_t stride, int64_t count, int64_t depth,
                          float* chunks, int64_t chunk_stride) {
  const float* rows[kRows];
  Vec squares[kRows];
  Each<kRows>([&](int row) {
    rows[row] = first + std::min<int64_t>(row, count - 1) * stride;
    squares[row] = Zero();
  });
  ForEachVector(depth, [&](auto at) {
    Each<kRows>([&](int row) {
      squares[row] = hn::MulAdd(at.Load(rows[row]), at.Load(rows[row]), squares[row]);
    });
  });
  // A value that is not finite makes the scale NaN or infinite, and so the scores NaN.
  const Vec square = AtLeast(SumEach(squares), Splat(0x1p-120f));
  const Vec inverse = hn::ApproximateReciprocalSqrt(square) * Splat(32760);
  ForRows inverses;
  Store(inverses.data(), inverse);
  const auto round = [&](auto low, auto high) {
    Each<kRows>([&](int row) {
      const auto integers = [&](auto at) {
        return _mm512_maskz_cvtps_epi32(0xFFFF, (at.Load(rows[row]) * Splat(inverses[row])).raw);
      };
      _mm512_storeu_si512(chunks + row * kLanes, _mm512_packs_epi32(integers(low), integers(high)));
    });
    chunks += chunk_stride;
  };
  int64_t index = 0;
  for (; index + kChunkDepth <= depth; index += kChunkDepth)
    round(Whole{index}, Whole{index + kLanes});
  if (const int64_t rest = depth - index; rest >= kLanes) {
    round(Whole{index}, Tail{index + kLanes, rest - kLanes});
  } else if (rest > 0) {
    round(Tail{index, rest}, Tail{index, 0});
  }
  return Splat(1) / inverse + square * Zero();
}

// About 2.97 e^x, to within 0.2%, and 0 for -infinity. A softmax cancels the factor.
HWY_INLINE Vec RoughExp(Vec x) {
  const Vec power = x * Splat(std::numbers::log2e_v<float>);
  const Vec fraction = {_mm512_reduce_ps(power.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  const Vec mantissa = hn::MulAdd(fraction + Splat(1.95034665f), fraction, Splat(2.97080709f));
  return {_mm512_maskz_scalef_ps(0xFFFF, mantissa.raw, power.raw)};
}

// What is subtracted from scores: their maximum, unless they are all hidden.
HWY_INLINE Vec ShiftFor(Vec maximum) {
  return hn::IfThenZeroElse(maximum == Splat(-kInfinity), maximum);
}

// Hides the scores outside `window`, to the end of the last vector of `columns`.
HWY_INLINE void HideOutside(Range window, Range columns, float* scores) {
  const auto hide = [&](int64_t first) {
    const Range seen = Intersect(window - first, {0, kLanes});
    const auto shows = hn::AndNot(hn::FirstN(kFloats, seen.begin), hn::FirstN(kFloats, seen.end));
    Store(scores + first, hn::IfThenElse(shows, Load(scores + first), Splat(-kInfinity)));
  };
  for (int64_t first = columns.begin; first < window.begin; first += kLanes) hide(first);
  for (int64_t first = window.end & -kLanes; first < columns.end; first += kLanes) hide(first);
}

// Its queries' scales, and its softmax so far.
struct Strip {
  ForRows scales, maxima;
  float totals[kRows][kLanes];  // Each row's weights add up to the sum of these.
};

// What all the tasks share.
struct Problem {
  Problem(Context& context, const AttentionTensors& t, const AttentionOptions& options)
      : t(t),
        options(options),
        masks(context, t, options),
        words(DivideUp(t.query.shape[3], kChunkDepth) * kLanes),
        width(RoundUp(t.value.shape[3], kLanes)),
        task_rows(RoundUp(std::min(t.query.shape[2], kMostTaskRows), kRows)),
        strips(context.Private<Strip>(task_rows / kRows)),
        queries(context.Private<float>(task_rows, words)),
        sums(context.Private<float>(task_rows, width)),
        keys(context.Private<float>(kBlock + kLanes, words)),
        values(context.Private<float>(kBlock / 2, width)) {}

  const AttentionTensors& t;
  const AttentionOptions& options;
  Masks masks;
  int64_t words, width;  // Of a query or a key, and of a value. Both are whole vectors.
  int64_t task_rows;
  PerThread<Strip> strips;
  PerThread<float> queries, sums;  // In chunks.
  PerThread<float> keys, values;   // In panels.
};

// Some rows of one head.
class Task {
 public:
  Task(const Problem& problem, int thread, const Head& head, Range rows, Upcoming& upcoming)
      : problem_(problem),
        t_(problem.t),
        masks_(problem.masks),
        thread_(thread),
        head_(head),
        rows_(rows),
        upcoming_(upcoming),
        y_(QueryRows(t_.y, head)),
        shared_window_(masks_.AllRowsShareAWindow()),
        masks_act_(masks_.ActWithinWindows(head)),
        seen_(masks_.Window(head, rows.begin)) {
    for (int64_t row = rows.begin; !shared_window_ && row < rows.end; ++row)
      seen_ = Cover(seen_, masks_.Window(head, row));
  }

  void Run() {
    if (seen_.empty()) return ZeroRows(y_.Rows(rows_));
    RoundQueries();
    // Blocks and chunks lie at fixed places in the sample, and a hidden key adds exact zeros.
    for (int64_t start = RoundDown(seen_.begin, kBlock); start < seen_.end; start += kBlock) {
      const Range block =
          Intersect({RoundDown(seen_.begin, kChunkDepth), seen_.end}, {start, start + kBlock});
      RoundKeys(block);
      const Matrix values = PairValues(block);
      for (int64_t first = rows_.begin; first < rows_.end; first += kRows) {
        const Range rows = rows_.From(first, kRows);
        const Range columns = Score(rows, block);
        Attend(rows, columns, values, start > seen_.begin);
        if (block.end == seen_.end) Finish(rows);
        while (upcoming_.fetched() < rows.end - rows_.begin) upcoming_.Step();
      }
    }
  }

 private:
  Strip& StripOf(Range rows) const {
    return problem_.strips[thread_][(rows.begin - rows_.begin) / kRows];
  }
  float* QueriesOf(Range rows) const {
    return problem_.queries[thread_] + (rows.begin - rows_.begin) * problem_.words;
  }
  float* SumsOf(Range rows) const {
    return problem_.sums[thread_] + (rows.begin - rows_.begin) * problem_.width;
  }

  HWY_NOINLINE HWY_FLATTEN void RoundQueries() const {
    const Matrix queries = QueryRows(t_.query, head_);
    const Vec scale = Splat(static_cast<float>(ScoreScale(t_, problem_.options)));
    for (int64_t first = rows_.begin; first < rows_.end; first += kRows) {
      const Range rows = rows_.From(first, kRows);
      const Vec scales = RoundStrip(queries.At(first), queries.row_stride, rows.size(),
                                    queries.columns, QueriesOf(rows), kChunk);
      Store(StripOf(rows).scales.data(), scales * scale);
    }
  }

  // Two strips make a panel. They wait in the next one's place until they are transposed.
  HWY_NOINLINE HWY_FLATTEN void RoundKeys(Range block) {
    const Matrix keys = KeyRows(t_.key, head_).Rows(block);
    const int64_t words = problem_.words, padded = RoundUp(keys.rows, kLanes);
    float* const panels = problem_.keys[thread_];
    for (int64_t first = 0; first < padded; first += kRows) {
      const int64_t from = std::min(first, keys.rows - 1);
      float* const chunks =
          panels + (first / kLanes + 1) * kLanes * words + first % kLanes * kLanes;
      Store(&key_scales_[first], RoundStrip(keys.At(from), keys.row_stride, keys.rows - from,
                                            keys.columns, chunks, 2 * kChunk));
    }
    for (float* panel = panels; panel != panels + padded * words; panel += kLanes * words) {
      for (int64_t word = 0; word < words; word += 4) {
        Vec lines[4];
        LoadTransposed(panel + kLanes * words + word / kLanes * 2 * kChunk + word % kLanes, kLanes,
                       lines);
        Each<4>([&](int line) { Store(panel + (word + line) * kLanes, lines[line]); });
      }
    }
  }

  // Unlike a product's pairs these have the earlier key in the low half, as rounding leaves
  // weights.
  HWY_NOINLINE HWY_FLATTEN Matrix PairValues(Range block) const {
    const Matrix values = KeyRows(t_.value, head_).Rows(block);
    const Matrix panels = Matrix::Panels(problem_.values[thread_], values.rows, values.columns,
                                         DType::kInt32, {.layout = Layout::kPairs});
    ForEachVector(values.columns, [=, stride = values.row_stride](auto at) {
      const float* from = values.At(0);
      float* to = panels.At(0, at.index);
      for (int64_t key = 1; key < values.rows; key += 2, from += 2 * stride, to += kLanes)
        Store(to, PairedAcross(at.Load(from + stride), at.Load(from)));
      if (values.rows % 2 == 1) Store(to, PairedAcross(Zero(), at.Load(from)));
    });
    // A weight of zero would not stop the padding's NaNs.
    masks_.ForEachPadding(head_, block,
                          [&](int64_t key) { ZeroStep(panels, (key - block.begin) ^ 1); });
    return panels;
  }

  // Fills in the masked scores of the block's columns that some of the rows see, and returns those.
  HWY_NOINLINE HWY_FLATTEN Range Score(Range rows, Range block) {
    const auto window_of = [&](int64_t row) {
      return Intersect(shared_window_ ? seen_ : masks_.Window(head_, row), block) - block.begin;
    };
    Range columns = Cover({}, window_of(rows.begin));
    for (int64_t row = rows.begin + 1; !shared_window_ && row < rows.end; ++row)
      columns = Cover(columns, window_of(row));
    const bool all_seen =
        shared_window_ && columns.begin % kChunkDepth == 0 && columns.end % kLanes == 0;
    columns.begin = RoundDown(columns.begin, kChunkDepth);
    Vec scales[kRows];
    Each<kRows>([&, &strip = StripOf(rows)](int row) { scales[row] = Splat(strip.scales[row]); });
    MultiplyStrip<Int16Dot>(
        QueriesOf(rows), problem_.words, problem_.keys[thread_], problem_.words * kLanes, columns,
        upcoming_, [](int, int64_t) { return Zero(); },
        [&](int row, int64_t column, Vec sums) {
          const auto integers = hn::BitCast(hn::RebindToSigned<FloatTag>(), sums);
          const Vec scale = scales[row] * Load(&key_scales_[column]);
          Store(&scores_[row][column], hn::ConvertTo(kFloats, integers) * scale);
        });
    for (int64_t row = rows.begin; (!all_seen || masks_act_) && row < rows.end; ++row) {
      float* const scores = scores_[row - rows.begin];
      Range window = window_of(row);
      if (window.empty()) window = {columns.begin, columns.begin};
      HideOutside(window, columns, scores);
      if (masks_act_) masks_.Apply(head_, row, window + block.begin, scores + window.begin);
    }
    return columns;
  }

  // Adds the columns' values, by their weights, to the rows' sums.
  HWY_NOINLINE HWY_FLATTEN void Attend(Range rows, Range columns, const Matrix& values,
                                       bool later) {
    Strip& strip = StripOf(rows);
    Vec each[kRows];
    Each<kRows>([&](int row) { each[row] = Splat(-kInfinity); });
    for (int64_t column = columns.begin; column < columns.end; column += kLanes)
      Each<kRows>([&](int row) { each[row] = hn::Max(each[row], Load(&scores_[row][column])); });
    const Vec earlier = later ? Load(strip.maxima.data()) : Splat(-kInfinity);
    const Vec maximum =
        hn::Max(earlier, ReduceEach(each, [](Vec a, Vec b) { return hn::Max(a, b); }));
    ForRows shifts, decays;
    Store(strip.maxima.data(), maximum);
    Store(shifts.data(), ShiftFor(maximum));
    Each<kRows>([&](int row) { each[row] = Zero(); });
    if (later) {
      Store(decays.data(), ExpOfNonPositive(earlier - ShiftFor(maximum)));
      Each<kRows>([&](int row) { each[row] = Load(strip.totals[row]) * Splat(decays[row]); });
    }

    // The totals are of the rounded weights.
    const Vec ones = PairedAlong(Splat(1), Splat(1));
    float* chunk = weights_;
    const auto weigh = [&](int64_t column, bool whole) {
      Each<kRows>([&](int row) {
        const auto weight = [&](int64_t at) {
          return RoughExp(Load(&scores_[row][at]) - Splat(shifts[row]));
        };
        const Vec pairs = {
            _mm512_castsi512_ps(Rounded(weight(column), whole ? weight(column + kLanes) : Zero()))};
        Store(chunk + row * kLanes, pairs);
        each[row] = PairDot::MulAdd(pairs, ones, each[row]);
      });
      chunk += kChunk;
      upcoming_.Step();
    };
    int64_t column = columns.begin;
    for (; column + kLanes < columns.end; column += kChunkDepth) weigh(column, true);
    if (column < columns.end) weigh(column, false);
    Each<kRows>([&](int row) { Store(strip.totals[row], each[row]); });

    float* const sums = SumsOf(rows);
    MultiplyStrip<PairDot>(
        weights_, DivideUp(columns.size(), 2), values.At(columns.begin / 2), values.panel_stride,
        {0, problem_.width}, upcoming_,
        [&](int row, int64_t at) {
          return later ? Load(sums + at * kRows + row * kLanes) * Splat(decays[row]) : Zero();
        },
        [&](int row, int64_t at, Vec sum) { Store(sums + at * kRows + row * kLanes, sum); });
  }

  HWY_NOINLINE HWY_FLATTEN void Finish(Range rows) const {
    const Strip& strip = StripOf(rows);
    Vec each[kRows];
    Each<kRows>([&](int row) { each[row] = Load(strip.totals[row]); });
    const Vec seen = SumEach(each);
    Vec total = seen;
    // A quiet softmax has one more key, with score 0 and value 0.
    if (problem_.options.quiet_softmax)
      total += RoughExp(Zero() - ShiftFor(Load(strip.maxima.data())));
    ForRows inverses;
    Store(inverses.data(), hn::IfThenZeroElse(seen == Zero(), Splat(1) / total));
    const float* const sums = SumsOf(rows);
    float* y = y_.At(rows.begin);
    for (int64_t row = 0; row < rows.size(); ++row, y += y_.row_stride) {
      const Vec inverse = Splat(inverses[row]);
      ForEachVector(y_.columns, [=](auto at) {
        const Vec sum = Load(sums + at.index * kRows + row * kLanes);
        at.Store(y, hn::IfThenZeroElse(inverse == Zero(), sum * inverse));
      });
    }
  }

  const Problem& problem_;
  const AttentionTensors& t_;
  const Masks& masks_;
  const int thread_;
  const Head& head_;
  const Range rows_;
  Upcoming& upcoming_;
  const Matrix y_;
  const bool shared_window_, masks_act_;
  Range seen_;  // By any of the rows.
  HWY_ALIGN float key_scales_[kBlock + kLanes];
  HWY_ALIGN Scores scores_;
  HWY_ALIGN float weights_[kRows * kBlock / 2];
};

// The time of one strip of a sample's rows, in keys.
int64_t StripCost(const Masks& masks, const Head& head) {
  constexpr int64_t kFixed = 32;
  if (head.rows() == 0) return kFixed;
  return kFixed + std::max<int64_t>(masks.Window(head, head.rows() / 2).size(), 0);
}

// Each thread takes one run of all the strips, in the order of the samples. Those are about the
// rows that it has projected and will go on with, and it always knows which to fetch next.
void AttendInOrder(const Problem& problem, const Team& team) {
  const AttentionTensors& t = problem.t;
  const int64_t samples = QuerySequences(t).count(), heads = t.query.shape[1];
  int64_t total = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const Head first(t, sample, 0);
    total += heads * DivideUp(first.rows(), kRows) * StripCost(problem.masks, first);
  }
  Range mine = team.Share(total);  // From the present head on.
  for (int64_t sample = 0; sample < samples && mine.end > 0; ++sample) {
    const Head first(t, sample, 0);
    const int64_t cost = StripCost(problem.masks, first),
                  all = DivideUp(first.rows(), kRows) * cost;
    for (int64_t index = 0; index < heads; ++index, mine = mine - all) {
      const Range part = Intersect(mine, {0, all});
      if (part.empty()) continue;
      const Head head(t, sample, index);
      const int64_t next = std::min(sample * heads + index + 1, samples * heads - 1);
      Upcoming upcoming;
      if (mine.end > all && head.columns() <= kBlock)
        upcoming = Upcoming(t, Head(t, next / heads, next % heads));
      const Range rows = Intersect(
          {DivideUp(part.begin, cost) * kRows, DivideUp(part.end, cost) * kRows}, {0, head.rows()});
      for (int64_t i = 0, tasks = DivideUp(rows.size(), kMostTaskRows); i < tasks; ++i)
        Task(problem, team.thread(), head, rows.Part(i, tasks, kRows), upcoming).Run();
    }
  }
}

// Other cores wrote some of a short text's rows just now. Asking for all at once hides the waits.
void AttendToShort(const Problem& problem, const Team& team) {
  const AttentionTensors& t = problem.t;
  const Range mine = team.Share(t.query.shape[1]);
  for (int64_t index = mine.begin; team.size() > 1 && index < mine.end; ++index) {
    const Head head(t, 0, index);
    for (const Matrix& read :
         {QueryRows(t.query, head), KeyRows(t.key, head), KeyRows(t.value, head)}) {
      for (int64_t row = 0; row < read.rows; ++row) PrefetchRow(read.At(row), read.columns);
    }
    const Matrix y = QueryRows(t.y, head);
    for (int64_t row = 0; row < y.rows; ++row) ClaimRow(y.At(row), y.columns);
  }
  Upcoming none;
  for (int64_t index = mine.begin; index < mine.end; ++index) {
    const Head head(t, 0, index);
    if (head.rows() > 0) Task(problem, team.thread(), head, {0, head.rows()}, none).Run();
  }
}

void ZeroPaddedRows(const AttentionTensors& t, const Team& team) {
  const int64_t heads = t.query.shape[1];
  const Range mine = team.Share(t.query_lengths ? t.query.shape[0] * heads : 0);
  for (int64_t i = mine.begin; i < mine.end; ++i) {
    const Head head(t, i / heads, i % heads);
    ZeroRows(QueryRows(t.y, head).Rows({head.rows(), t.y.shape[2]}));
  }
}

}  // namespace

bool AttendRounded(Context& context, const AttentionTensors& t, const AttentionOptions& options) {
  const bool plain = !t.saved_softmax && !t.weights && !t.mean_weights && !t.relative_buckets &&
                     !(options.training && options.dropout > 0) && t.query.shape[1] > 0;
  if (!context.allows_rounded_scores() || context.data() != DType::kFloat32 || !plain ||
      !Has(kBFloat16Dot) || !Has(kInt8Dot512)) {
    return false;
  }
  const Problem problem(context, t, options);
  if (context.planning()) return true;
  constexpr double kCyclesOfATask = 2000;
  const double cycles =
      double(t.query.shape[0] * t.query.shape[1]) *
      (kCyclesOfATask +
       ProductCycles(t.query.shape[2], 2 * problem.words + problem.width + 16, t.key.shape[2]));
  const bool is_short = QuerySequences(t).count() == 1 && t.query.shape[2] <= kShortRows;
  Parallel(ThreadsFor(context.threads(), cycles), [&](const Team& team) {
    problem.masks.Scan(team);
    ZeroPaddedRows(t, team);
    is_short ? AttendToShort(problem, team) : AttendInOrder(problem, team);
  });
  return true;
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
