// A block owns queries, and sums their gradients as the keys stream past.
#include "cuda/attention/backward.h"

namespace seqfuse::cuda {
namespace {

// A thread holds the sums and two tiles of scores, in at most 128 registers.
template <class T, int kDepth>
using Tuned = Tiling<T, kDepth, kDepth <= 64 ? 32 : 16, kDepth <= 64 ? 32 : 64>;

template <class Tiles>
struct QueriesKernel {
  using Work = BlockWork<Tiles, Side::kQueries>;
  using Scores = typename Tiles::Scores;
  struct Shared {
    typename Work::KeyStage stages[2];
    typename Tiles::OwnedTile queries, grad_y;
    typename Work::Extras extras;
  };

  AttentionProblem problem;
  BlockGrid grid;
  AttentionGradients grad;

  SEQFUSE_DEVICE void operator()(int64_t block) const {
    const Work work(problem, grid, block);
    if (work.written == 0) return;
    Shared& shared = *reinterpret_cast<Shared*>(SharedMemory());
    const auto owned = [&](const View& tensor) {
      return work.QueryRows(tensor, work.head, work.first);
    };
    StartLoading<kAttentionThreads>(shared.queries, owned(problem.query));
    StartLoading<kAttentionThreads>(shared.grad_y, owned(grad.y));
    work.StartStage(shared.stages[0], work.streamed.begin);

    const QueryTotals* of_tile =
        grad.totals + work.queries.positions.begin + work.first +
        (work.queries.batch * problem.heads + work.head) * problem.queries.positions;
    QueryTotals totals[Scores::kOwnRows];
    SEQFUSE_UNROLL
    for (int row = 0; row < Scores::kOwnRows; ++row)
      totals[row] = Work::Row(row) < work.live_rows ? of_tile[Work::Row(row)] : QueryTotals{};

    typename Tiles::Sums grad_query;
    int stage = 0;
    SEQFUSE_ROLLED
    for (int64_t start = work.streamed.begin; start < work.streamed.end;
         start += Tiles::kStreamed, stage ^= 1) {
      WaitForCopies();
      SyncBlock();
      work.StartStage(shared.stages[stage ^ 1], start + Tiles::kStreamed);
      Scores scores, gradients;
      const bool has_scores = work.MultiplySlices(scores, owned(problem.query),
                                                  work.KeyRows(problem.key, start), shared.extras);
      const bool has_gradients = work.MultiplySlices(
          gradients, owned(grad.y), work.KeyRows(problem.value, start), shared.extras);
      if (!work.StagePairs(work.head, start, shared.extras) || work.warp_is_idle()) continue;

      if (!has_scores) AddProductTransposed(scores, shared.queries, shared.stages[stage].keys);
      work.Mask(scores, start, shared.extras);
      if (!has_gradients)
        AddProductTransposed(gradients, shared.grad_y, shared.stages[stage].values);
      ThroughSoftmax(problem, grad, work, work.head, start, scores, gradients,
                     [&](int row, int) { return totals[row]; });
      if (work.first_column == 0)
        work.WithMatrix(gradients, grad.scores, work.head, start,
                        [](float gradient, float& to) { to = gradient; });
      AddProduct(grad_query, gradients, shared.stages[stage].keys);
    }
    work.Store(grad_query, problem.scale, grad.query, shared.stages);
  }
};

}  // namespace

void AttendBackwardToQueries(Queue queue, const AttentionProblem& problem,
                             const AttentionGradients& grad) {
  if (!grad.query && !grad.scores) return;
  LaunchTiled<QueriesKernel, Tuned>(queue, problem, grad, grad.query.width,
                                    grad.scores || grad.other_scores);
}

}  // namespace seqfuse::cuda
