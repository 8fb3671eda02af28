// Attention around its tiled kernels. Only the weights, their gradients and the gradient of a bias
// take memory for every pair: a float32 matrix in scratch.
#include "cuda/attention/problem.h"
#include "cuda/kernels.h"
#include "cuda/runtime/functions.h"
#include "cuda/runtime/packs.h"

namespace seqfuse::cuda {
namespace {

Tensor PairMatrix(Context& context, const AttentionProblem& problem, float value) {
  const Tensor matrix = PaddedScratch(
      context, DType::kFloat32,
      {problem.batch, problem.heads, problem.queries.positions, problem.keys.positions});
  Fill(context, matrix, value);
  return matrix;
}

// The weights of one query, from the scores that Attend() wrote.
class QueryWeights {
 public:
  SEQFUSE_DEVICE QueryWeights(const AttentionProblem& problem, const AttentionResults& results,
                              int64_t batch, int64_t head, int64_t query)
      : problem_(problem),
        dropout_(problem.dropout.Keyed()),
        scores_(results.scores.At<float>(batch, head, query, 0)),
        softmax_(results.softmax.At<float>(batch, head, query, 0)) {
    const int64_t sample = problem.queries.SampleAt(batch, query);
    at_ = {query - problem.queries[sample].positions.begin, sample, head};
    first_key_ = problem.keys[sample].positions.begin;
  }

  SEQFUSE_DEVICE bool Sees(int64_t key) const { return scores_[key] != -kInfinity; }
  SEQFUSE_DEVICE float Softmax(int64_t key) const {
    return Exp2((scores_[key] - softmax_[0]) * problem_.to_exponent + softmax_[1]);
  }
  SEQFUSE_DEVICE float DropoutFactor(int64_t key) const {
    return static_cast<float>(dropout_.Factor(at_, key - first_key_));
  }

 private:
  const AttentionProblem& problem_;
  Dropout dropout_;
  const float* scores_;
  const float* softmax_;
  MaskRow at_{};
  int64_t first_key_;
};

void WriteWeights(Queue queue, const AttentionProblem& problem, const AttentionResults& results,
                  const View& weights, const View& mean_weights) {
  const int64_t queries = problem.queries.positions, keys = problem.keys.positions;
  const int64_t rows = problem.queries.count == 0 ? 0 : problem.batch * queries;
  ForEachPack(queue, rows, keys, [=] __device__(int64_t row, int64_t column) {
    if (column >= keys) return;
    const int64_t batch = row / queries, query = row % queries;
    const float poison = problem.queries.Poison() + problem.keys.Poison();
    Pack sum = {};
    for (int64_t head = 0; head < problem.heads; ++head) {
      const QueryWeights of_query(problem, results, batch, head, query);
      const Pack pack = PackOf([&](int i) {
        const int64_t key = column + i;
        return key < keys && of_query.Sees(key)
                   ? of_query.Softmax(key) * of_query.DropoutFactor(key) + poison
                   : poison;
      });
      weights.From(batch, head, 0, 0).Store(pack, query, column);
      sum = sum + pack;
    }
    mean_weights.From(batch, 0, 0).Store(sum * (1.0f / Max(problem.heads, 1)), query, column);
  });
}

// The gradient that reaches the scores through the weights. A warp turns each row of scores into
// it.
View ThroughWeights(Context& context, const AttentionProblem& problem, const Tensor& softmax,
                    const View& grad_weights, const View& grad_mean) {
  AttentionResults results = {.scores = PairMatrix(context, problem, -kInfinity)};
  Attend(context, problem, results);
  results.softmax = softmax;
  const int64_t queries = problem.queries.positions, keys = problem.keys.positions;
  const int64_t rows = problem.queries.count == 0 ? 0 : problem.batch * problem.heads * queries;
  ForEachIndex(context, rows * kWarp, [=] __device__(int64_t thread) {
    const int64_t row = thread / kWarp, query = row % queries;
    const int64_t head = row / queries % problem.heads, batch = row / queries / problem.heads;
    const QueryWeights of_query(problem, results, batch, head, query);
    const auto incoming = [&](int64_t key) {
      return of_query.DropoutFactor(key) * (grad_weights.Get(batch, head, query, key) +
                                            grad_mean.Get(batch, query, key) / problem.heads);
    };
    float expectation = 0;
    for (int64_t key = Lane(); key < keys; key += kWarp) {
      if (of_query.Sees(key)) expectation += of_query.Softmax(key) * incoming(key);
    }
    expectation = TeamSum({expectation}, kWarp).first;
    for (int64_t key = Lane(); key < keys; key += kWarp) {
      *results.scores.At<float>(batch, head, query, key) =
          of_query.Sees(key) ? of_query.Softmax(key) * (incoming(key) - expectation) : 0;
    }
  });
  return results.scores;
}

// A quad for each query.
const QueryTotals* TotalsOf(Context& context, const AttentionProblem& problem, const View& softmax,
                            const View& y, const View& grad_y) {
  const int64_t heads = problem.heads, queries = problem.queries.positions;
  const int64_t rows = problem.batch * heads * queries;
  auto* totals = context.Shared<QueryTotals>(rows);
  ForEachIndex(context, rows * kQuad, [=] __device__(int64_t thread) {
    const int64_t row = thread / kQuad, query = row % queries;
    const int64_t head = row / queries % heads, batch = row / queries / heads;
    const View value = y.From(batch, head, 0, 0), gradient = grad_y.From(batch, head, 0, 0);
    const int place = Lane() % kQuad;
    float sum = 0;
    for (int64_t column = place * Pack::kSize; column < y.width; column += kQuad * Pack::kSize) {
      const RawPack raw = value.Fetch(query, column);
      sum += Sum(gradient.Load(query, column) * value.Widen(raw));
    }
    for (int bit = 1; bit < kQuad; bit *= 2) sum += FromPartner(sum, bit, 0xFU << (Lane() - place));
    const float* saved = softmax.At<float>(batch, head, query, 0);
    if (place == 0) totals[row] = {saved[0], saved[1], sum, 0};
  });
  return totals;
}

// Sums the matrix over the axes along which the bias is broadcast, one axis at a time.
void SumIntoBias(Context& context, Tensor matrix, const Tensor& grad_bias) {
  for (int axis = 0; axis < 4; ++axis) {
    if (matrix.shape[axis] == grad_bias.shape[axis]) continue;
    Shape shape = matrix.shape;
    const int64_t terms = std::exchange(shape[axis], 1);
    const View from = matrix;
    matrix = context.Scratch(DType::kFloat32, shape);
    float* to = matrix.pointer<float>();
    const int64_t heads = shape[1], queries = shape[2], keys = shape[3], step = from.strides[axis];
    ForEachIndex(context, matrix.size(), [=] __device__(int64_t i) {
      const int64_t row = i / keys, plane = row / queries;
      const char* first = from.At(plane / heads, plane % heads, row % queries, i % keys);
      double sum = 0;
      for (int64_t term = 0; term < terms; ++term)
        sum += *reinterpret_cast<const float*>(first + term * step);
      to[i] = static_cast<float>(sum);
    });
  }
  Copy(context, matrix, grad_bias);
}

}  // namespace

template <>
void Run(Context& context, const AttentionTensors& t, const AttentionOptions& options) {
  const AttentionProblem problem(context, t, options);
  if (!t.weights && !t.mean_weights) return Attend(context, problem, {t.y, t.saved_softmax});
  const AttentionResults results = {
      t.y,
      context.OrScratch(t.saved_softmax, DType::kFloat32,
                        {problem.batch, problem.heads, problem.queries.positions, 2}),
      PairMatrix(context, problem, -kInfinity)};
  Attend(context, problem, results);
  WriteWeights(context, problem, results, t.weights, t.mean_weights);
}

template <>
void Run(Context& context, const Backward<AttentionTensors>& t, const AttentionOptions& options) {
  const auto& [forward, grad] = t;
  const AttentionProblem problem(context, forward, options);
  const QueryTotals* totals = TotalsOf(context, problem, forward.saved_softmax, forward.y, grad.y);
  AttentionGradients gradients = {totals, grad.y, grad.query, grad.key, grad.value};
  if (grad.weights || grad.mean_weights) {
    gradients.other_scores =
        ThroughWeights(context, problem, forward.saved_softmax, grad.weights, grad.mean_weights);
  }
  const Tensor grad_scores = grad.bias ? PairMatrix(context, problem, 0) : Tensor();
  gradients.scores = grad_scores;
  AttendBackwardToKeys(context, problem, gradients);
  AttendBackwardToQueries(context, problem, gradients);
  if (grad.bias) SumIntoBias(context, grad_scores, grad.bias);
}

}  // namespace seqfuse::cuda
