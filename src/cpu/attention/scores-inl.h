// Tiles of masked attention scores, which forward, the weights and backward all start from.
//
// Keys come in blocks at fixed places within their sample, and a hidden key adds exact zeros. So a
// row's bits do not depend on which rows it is grouped with, or on how much padding follows.
#if defined(SEQFUSE_CPU_ATTENTION_SCORES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_ATTENTION_SCORES_INL_H_
#undef SEQFUSE_CPU_ATTENTION_SCORES_INL_H_
#else
#define SEQFUSE_CPU_ATTENTION_SCORES_INL_H_
#endif

#include "cpu/attention/in_place-inl.h"
#include "cpu/attention/masks-inl.h"
#include "cpu/attention/relative-inl.h"
#include "cpu/matmul/matmul-inl.h"
#include "cpu/matmul/prefetcher.h"
#include "cpu/simd/math-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

inline constexpr int64_t kKeyBlock = kDepthBlock;
// A strip's scores against a block of keys (13 KB) stay in the first-level cache from the first
// product, through the softmax, to the second.
// It is two tiles of the microkernels that InCache() uses.
inline constexpr int64_t kStripRows = 12;

// The rows of a [batch, heads, positions, width] tensor that belong to a head's queries or keys.
inline Matrix QueryRows(const Tensor& tensor, const Head& head, int64_t member = 0) {
  return Matrix::Of(tensor, head.queries.batch, head.index + member).Rows(head.queries.positions);
}
inline Matrix KeyRows(const Tensor& tensor, const Head& head) {
  return Matrix::Of(tensor, head.keys.batch, head.key_index).Rows(head.keys.positions);
}

// Of a matrix with a stack's rows, those of one of its heads.
inline Matrix MemberRows(const Matrix& rows, const Head& head, int64_t member) {
  return {rows.At(member), head.QueryOf(rows.rows), rows.columns, rows.row_stride * head.stacked};
}

inline Matrix FirstKeyBlock(const Tensor& tensor, const Head& head) {
  return KeyRows(tensor, head).Rows({0, std::min(head.columns(), kKeyBlock)});
}

// These take their matrices by value, so that the compiler knows that no store changes them.
inline void ZeroRows(const Matrix matrix) {
  WithFloatType(matrix.dtype, [&]<class T>(T) {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      ForEachVector(matrix.columns, [to = matrix.At<T>(row)](auto at) { at.Store(to, Zero()); });
    }
  });
}

// to = from * factor, where `from` has any float dtype.
inline void LoadRows(const Matrix from, const Matrix to, float factor = 1) {
  WithFloatType(from.dtype, [&]<class T>(T) {
    for (int64_t row = 0; row < from.rows; ++row) {
      ForEachVector(from.columns, [=, source = from.At<T>(row), target = to.At(row)](auto at) {
        at.Store(target, at.Load(source) * Splat(factor));
      });
    }
  });
}

// Scratch for each thread to pack a right operand of at most `rows` x `columns` into.
class PrivatePanels {
 public:
  PrivatePanels(Context& context, const Multiplier& multiply, int64_t rows, int64_t columns)
      : multiply_(multiply), data_(context.Private<float>(rows, RoundUp(columns, kPanelWidth))) {}

  Matrix Packed(int thread, const Matrix& source) const {
    const Matrix packed = multiply_.PackedIn(data_[thread], source);
    multiply_.Pack(source, packed);
    return packed;
  }
  // Even if the multiplier rounds.
  Matrix InFloat32(int thread, const Matrix& source) const {
    const Matrix packed = Matrix::Panels(data_[thread], source.rows, source.columns);
    Pack(source, packed);
    return packed;
  }

 private:
  const Multiplier& multiply_;
  PerThread<float> data_;
};

// Zeroes the padding among packed keys or values, whose NaNs a weight of zero would not stop.
inline void ClearPadding(const Masks& masks, const Head& head, Range columns,
                         const Matrix& panels) {
  masks.ForEachPadding(head, columns,
                       [&](int64_t column) { ZeroStep(panels, column - columns.begin); });
}

// What every thread's ScoreTiles are made from.
struct ScoreProblem {
  ScoreProblem(Context& context, const AttentionTensors& t, const AttentionOptions& options,
               int64_t most_rows)
      : t(t),
        options(options),
        masks(context, t, options),
        multiply(context),
        pairs_scores(multiply.rounds() && context.data() == DType::kBFloat16 &&
                     !t.relative_buckets),
        scale(static_cast<float>(ScoreScale(t, options))),
        queries(context, most_rows, t.query.shape[3]),
        windows(context.Private<Range>(most_rows)),
        keys(context, multiply, t.key.shape[3], kKeyBlock),
        relative(context, t, multiply, scale) {}

  double Cycles() const {
    return double(t.query.shape[0] * t.query.shape[1]) *
           ProductCycles(t.query.shape[2], t.query.shape[3] + t.value.shape[3] + 16,
                         t.key.shape[2]);
  }

  const AttentionTensors& t;
  const AttentionOptions& options;
  Masks masks;
  Multiplier multiply;
  // Queries and keys are never rounded: some models' keys share a large offset, which the softmax
  // cancels only if it is exact. So the scores take the dot product only from bfloat16 tensors.
  bool pairs_scores;
  // It goes into the queries, or into the scores where the queries must stay bfloat16 values.
  float scale;
  PrivateMatrix queries;
  PerThread<Range> windows;
  PrivatePanels keys;
  RelativeScores relative;
};

// One thread's loaded queries and keys, and the scores between them.
class ScoreTiles {
 public:
  ScoreTiles(const ScoreProblem& problem, int thread)
      : problem_(problem),
        thread_(thread),
        queries_(problem.queries[thread]),
        windows_(problem.windows[thread]),
        shared_window_(problem.masks.AllRowsShareAWindow()) {}

  // Chooses the rows. Returns the columns that any of them may see.
  Range SelectRows(const Head& head, Range rows) {
    rows_ = rows;
    for (int64_t row = rows.begin; row < Distinct(rows).end; ++row) {
      windows_[row - rows.begin] = problem_.masks.Window(head, row);
    }
    return Seen(rows, {0, head.columns()});
  }
  // The part of `block` that some of the chosen rows may see, from a panel's edge.
  Range Seen(Range rows, Range block) const {
    Range seen;
    for (int64_t row = rows.begin; row < Distinct(rows).end; ++row) {
      seen = Cover(seen, Intersect(WindowOf(row), block));
    }
    return {RoundDown(seen.begin, kPanelWidth), seen.end};
  }

  // Returns the chosen rows' queries, scaled unless they are to be paired.
  Matrix LoadQueries(const Head& head) const {
    const Range own = {head.QueryOf(rows_.begin), head.QueryOf(rows_.end)};
    for (int64_t member = 0; member < head.stacked; ++member) {
      LoadRows(QueryRows(problem_.t.query, head, member).Rows(own),
               MemberRows(queries_, head, member), problem_.pairs_scores ? 1 : problem_.scale);
    }
    return queries_.Rows({0, rows_.size()});
  }
  // Packing pays only if more than a few rows follow.
  void LoadKeys(const Head& head, Range columns, bool pack = true) {
    columns_ = columns;
    keys_ = KeyRows(problem_.t.key, head).Rows(columns);
    if (!pack && ScoresTakeInPlace(keys_)) return;
    keys_ = problem_.pairs_scores ? problem_.keys.Packed(thread_, keys_.Transposed())
                                  : problem_.keys.InFloat32(thread_, keys_.Transposed());
  }

  // Writes the scores of some loaded rows and columns, padded to whole panels with hidden ones.
  // `ahead` is for keys that were not packed.
  void Compute(const Head& head, Range rows, Range columns, const Matrix& scores,
               const Lookahead& ahead = {}) const {
    const int64_t padded = RoundUp(columns.size(), kPanelWidth);
    const Matrix queries = queries_.Rows(rows - rows_.begin);
    const Matrix products = scores.Block({0, rows.size()}, {0, padded});
    const Range loaded = columns - columns_.begin;
    if (keys_.packed()) {
      problem_.multiply.InCache(
          thread_, {queries, keys_.Columns({loaded.begin, loaded.begin + padded}), products});
    } else {
      ScoreInPlace(queries, keys_.Rows(loaded), products, ahead);
    }
    if (problem_.pairs_scores) LoadRows(products, products, problem_.scale);
    if (problem_.t.relative_buckets) {
      problem_.relative.Prepare(thread_, head, rows,
                                {head.index, {rows.begin, rows_.end}, columns_}, relative_);
      problem_.relative.Add(thread_, relative_, rows, columns, scores);
    }
    const bool all_seen = shared_window_ && Intersect(windows_[0], columns).size() == padded;
    if (all_seen && !problem_.masks.ActWithinWindows(head)) return;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* values = scores.At(row - rows.begin);
      Range window = Intersect(WindowOf(row), columns);
      if (window.empty()) window = {columns.begin, columns.begin};
      const Range local = window - columns.begin;
      std::fill(values, values + local.begin, -kInfinity);
      std::fill(values + local.end, values + padded, -kInfinity);
      problem_.masks.Apply(head, row, window, values + local.begin);
    }
  }

 private:
  // The rows that have windows of their own.
  Range Distinct(Range rows) const { return shared_window_ ? rows.From(rows.begin, 1) : rows; }
  Range WindowOf(int64_t row) const { return windows_[shared_window_ ? 0 : row - rows_.begin]; }

  const ScoreProblem& problem_;
  int thread_;
  Matrix queries_;
  Range* windows_;
  bool shared_window_;
  Matrix keys_;
  Range rows_, columns_;
  mutable RelativeScores::Patch relative_;
};

// Calls body(the part of `columns` in each block of keys).
template <class Body>
HWY_INLINE void ForEachKeyBlock(Range columns, const Body& body) {
  for (int64_t first = RoundDown(columns.begin, kKeyBlock); first < columns.end;
       first += kKeyBlock) {
    body(Intersect(columns, {first, first + kKeyBlock}));
  }
}

// A score's softmax, from its row's saved {maximum, 1 / sum}. Zero if it is hidden, even in a NaN
// row.
HWY_INLINE Vec Softmax(Vec score, Vec maximum, Vec inverse_sum) {
  return hn::IfThenZeroElse(score == Splat(-kInfinity),
                            ExpOfNonPositive(score - maximum) * inverse_sum);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
