// A block owns keys, and sums their gradients and their values' as the queries of every head that
// shares them stream past.
#include "cuda/attention/backward.h"

namespace seqfuse::cuda {
namespace {

// A thread holds two tiles of sums, in at most 128 registers, and two of scores, in 32.
template <class T, int kDepth>
using Tuned = Tiling<T, kDepth, kDepth <= 32 ? 32 : 16, kDepth == 64 ? 64 : 32>;

template <class Tiles>
struct KeysKernel {
  using Work = BlockWork<Tiles, Side::kKeys>;
  using Scores = typename Tiles::Scores;
  struct Shared {
    struct {
      typename Tiles::StreamedTile queries, grad_y;
      QueryTotals totals[Tiles::kStreamed];
    } stages[2];
    typename Tiles::OwnedTile keys, values;
    typename Work::Extras extras;
  };

  // A tile of queries.
  struct Place {
    int64_t head, start;

    SEQFUSE_DEVICE Place Next(Range streamed) const {
      return start + Tiles::kStreamed < streamed.end ? Place{head, start + Tiles::kStreamed}
                                                     : Place{head + 1, streamed.begin};
    }
  };

  AttentionProblem problem;
  BlockGrid grid;
  AttentionGradients grad;

  SEQFUSE_DEVICE void operator()(int64_t block) const {
    const Work work(problem, grid, block);
    if (work.written == 0) return;
    Shared& shared = *reinterpret_cast<Shared*>(SharedMemory());
    const int64_t end_head = work.streamed.empty() ? 0 : (work.head + 1) * problem.group;
    const auto passing = [&](const View& tensor, Place at) {
      return work.QueryRows(tensor, at.head, at.start);
    };
    const auto start_stage = [&](int stage, Place at) {
      if (at.head >= end_head) return;
      StartLoading<kAttentionThreads>(shared.stages[stage].queries, passing(problem.query, at));
      StartLoading<kAttentionThreads>(shared.stages[stage].grad_y, passing(grad.y, at));
      if (Thread() >= Tiles::kStreamed) return;
      const int64_t query = work.queries.positions.begin + at.start + Thread();
      CopyAsync(&shared.stages[stage].totals[Thread()],
                grad.totals +
                    (work.queries.batch * problem.heads + at.head) * problem.queries.positions +
                    query,
                query < work.queries.positions.end ? sizeof(QueryTotals) : 0);
    };
    StartLoading<kAttentionThreads>(shared.keys, work.KeyRows(problem.key, work.first));
    StartLoading<kAttentionThreads>(shared.values, work.KeyRows(problem.value, work.first));
    Place at = {work.head * problem.group, work.streamed.begin};
    start_stage(0, at);

    typename Tiles::Sums grad_key, grad_value;
    SEQFUSE_ROLLED
    for (int stage = 0; at.head < end_head; at = at.Next(work.streamed), stage ^= 1) {
      WaitForCopies();
      SyncBlock();
      start_stage(stage ^ 1, at.Next(work.streamed));
      Scores scores, gradients;
      const bool has_scores = work.MultiplySlices(scores, work.KeyRows(problem.key, work.first),
                                                  passing(problem.query, at), shared.extras);
      const bool has_gradients = work.MultiplySlices(
          gradients, work.KeyRows(problem.value, work.first), passing(grad.y, at), shared.extras);
      if (!work.StagePairs(at.head, at.start, shared.extras) || work.warp_is_idle()) continue;

      const auto& current = shared.stages[stage];
      if (!has_scores) AddProductTransposed(scores, shared.keys, current.queries);
      work.Mask(scores, at.start, shared.extras);
      if (!has_gradients) AddProductTransposed(gradients, shared.values, current.grad_y);
      ThroughSoftmax(problem, grad, work, at.head, at.start, scores, gradients,
                     [&](int, int column) { return current.totals[Scores::Column(column)]; });
      AddProduct(grad_value, scores, current.grad_y);
      AddProduct(grad_key, gradients, current.queries);
    }
    work.Store(grad_key, problem.scale, grad.key, shared.stages);
    work.Store(grad_value, static_cast<float>(problem.dropout.kept), grad.value, shared.stages);
  }
};

}  // namespace

void AttendBackwardToKeys(Queue queue, const AttentionProblem& problem,
                          const AttentionGradients& grad) {
  if (!grad.key && !grad.value) return;
  LaunchTiled<KeysKernel, Tuned>(queue, problem, grad, Max(grad.key.width, grad.value.width),
                                 bool(grad.other_scores));
}

}  // namespace seqfuse::cuda
