// A block owns queries, and takes their softmax over the keys as these stream past.
#include "cuda/attention/tiles.h"

namespace seqfuse::cuda {
namespace {

// With 32 rows to a warp, each read of shared memory feeds enough products for them to set the
// pace.
template <class T, int kDepth>
using Tuned = Tiling<T, kDepth, 32, kDepth <= 64 ? 64 : 32>;

SEQFUSE_DEVICE float QuadMaximum(float value) {
  value = fmaxf(value, FromPartner(value, 1));
  return fmaxf(value, FromPartner(value, 2));
}
SEQFUSE_DEVICE float QuadSum(float value) {
  value += FromPartner(value, 1);
  return value + FromPartner(value, 2);
}

template <class Tiles>
class OnlineSoftmax {
 public:
  using Scores = typename Tiles::Scores;
  using Sums = typename Tiles::Sums;
  static constexpr int kRows = Scores::kOwnRows;

  // A quiet softmax has one more key, with score 0. The maximum is otherwise the lowest finite
  // float, so that hidden scores differ from it by -inf and never by NaN.
  SEQFUSE_DEVICE explicit OnlineSoftmax(bool quiet) {
    SEQFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      maximum_[row] = quiet ? 0 : -__FLT_MAX__;
      sum_[row] = quiet && Lane() % 4 == 0 ? 1 : 0;
    }
  }

  // Turns scores into weights that lack only the final division, and brings `y` to their scale.
  SEQFUSE_DEVICE void Take(Scores& scores, Sums& y, float to_exponent) {
    float highest[kRows], shrink[kRows];
    SEQFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) highest[row] = maximum_[row];
    Scores::ForEach(
        [&](int row, int column) { highest[row] = fmaxf(highest[row], scores(row, column)); });
    bool rose = false;
    SEQFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      highest[row] = QuadMaximum(highest[row]);
      rose |= highest[row] != maximum_[row];
      shrink[row] = Exp2((maximum_[row] - highest[row]) * to_exponent);
      maximum_[row] = highest[row];
      sum_[row] *= shrink[row];
    }
    if (AnyInWarp(rose)) Sums::ForEach([&](int row, int column) { y(row, column) *= shrink[row]; });
    Scores::ForEach([&](int row, int column) {
      scores(row, column) = Exp2((scores(row, column) - maximum_[row]) * to_exponent);
      sum_[row] += scores(row, column);
    });
  }

  // Divides y, and calls save(own row, maximum, log_inverse_sum).
  template <class Save>
  SEQFUSE_DEVICE void Finish(Sums& y, const Save& save) {
    float inverse[kRows];
    SEQFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float sum = QuadSum(sum_[row]);
      inverse[row] = sum == 0 ? 0 : Reciprocal(sum);
      save(row, maximum_[row], sum == 0 ? 0 : -log2f(sum));
    }
    // A query that sees no key yields zeros, even if other queries' values hold NaN.
    Sums::ForEach([&](int row, int column) {
      y(row, column) = inverse[row] == 0 ? 0 : y(row, column) * inverse[row];
    });
  }

 private:
  float maximum_[kRows];
  float sum_[kRows];  // This thread's part.
};

template <class Tiles>
struct ForwardKernel {
  using Work = BlockWork<Tiles, Side::kQueries>;
  struct Shared {
    typename Work::KeyStage stages[2];
    typename Tiles::OwnedTile queries;
    typename Work::Extras extras;
  };

  AttentionProblem problem;
  BlockGrid grid;
  AttentionResults results;

  SEQFUSE_DEVICE void operator()(int64_t block) const {
    const Work work(problem, grid, block);
    if (work.written == 0) return;
    Shared& shared = *reinterpret_cast<Shared*>(SharedMemory());
    const auto queries = [&] { return work.QueryRows(problem.query, work.head, work.first); };
    StartLoading<kAttentionThreads>(shared.queries, queries());
    work.StartStage(shared.stages[0], work.streamed.begin);

    typename Tiles::Sums y;
    OnlineSoftmax<Tiles> softmax(problem.options.quiet_softmax);
    int stage = 0;
    SEQFUSE_ROLLED
    for (int64_t start = work.streamed.begin; start < work.streamed.end;
         start += Tiles::kStreamed, stage ^= 1) {
      WaitForCopies();
      SyncBlock();
      work.StartStage(shared.stages[stage ^ 1], start + Tiles::kStreamed);
      typename Tiles::Scores scores;
      const bool has_scores =
          work.MultiplySlices(scores, queries(), work.KeyRows(problem.key, start), shared.extras);
      if (!work.StagePairs(work.head, start, shared.extras) || work.warp_is_idle()) continue;

      if (!has_scores) AddProductTransposed(scores, shared.queries, shared.stages[stage].keys);
      work.Mask(scores, start, shared.extras);
      if (work.first_column == 0)
        work.WithMatrix(scores, results.scores, work.head, start,
                        [](float score, float& to) { to = score; });
      softmax.Take(scores, y, problem.to_exponent);
      // With a product for each branch, neither has to move its weights into the other's registers.
      if (problem.dropout.threshold == 0) {
        AddProduct(y, scores, shared.stages[stage].values);
        continue;
      }
      work.ForEachDraw(work.head, start, [&](int row, int column, bool kept) {
        if (!kept) scores(row, column) = 0;
      });
      AddProduct(y, scores, shared.stages[stage].values);
    }

    softmax.Finish(y, [&](int own, float maximum, float log_inverse_sum) {
      const int row = Work::Row(own), part = Lane() % 4;
      if (!results.softmax || work.first_column > 0 || row >= work.written || part > 1) return;
      *results.softmax.template At<float>(work.queries.batch, work.head,
                                          work.queries.positions.begin + work.first + row, part) =
          row >= work.live_rows ? 0
          : part == 0           ? maximum
                                : log_inverse_sum;
    });
    work.Store(y, static_cast<float>(problem.dropout.kept), results.y, shared.stages);
  }
};

}  // namespace

void Attend(Queue queue, const AttentionProblem& problem, const AttentionResults& results) {
  LaunchTiled<ForwardKernel, Tuned>(queue, problem, results, results.y.width, bool(results.scores));
}

}  // namespace seqfuse::cuda
