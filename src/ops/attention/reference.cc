#include <cmath>
#include <limits>
#include <vector>

#include "ops/attention/geometry.h"
#include "ops/formulas.h"
#include "ops/reference.h"
#include "seqfuse/attention.h"

namespace seqfuse::reference {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// One query of one head, and the keys that it sees.
struct Query {
  struct Key {
    int64_t position;
    int64_t bucket;
    double softmax;
    double dropout;
    double weight() const { return softmax * dropout; }
  };
  int64_t batch, head, position;
  int64_t key_batch, key_head;
  std::vector<Key> keys = {};
  double maximum = 0;
  double sum = 0;
};

double Bias(const AttentionTensors& t, const Query& q, int64_t key) {
  if ((t.hide_keys && t.hide_keys.at<bool>(q.key_batch, key)) ||
      (t.hide_pairs && t.hide_pairs.at<bool>(q.batch, q.head, q.position, key)) ||
      (t.keep_pairs && !t.keep_pairs.at<bool>(q.batch, q.head, q.position, key))) {
    return kHidden;
  }
  const double of_key = t.key_bias ? t.key_bias.at<double>(q.key_batch, key) : 0;
  const double of_pair = t.bias ? t.bias.at<double>(q.batch, q.head, q.position, key) : 0;
  return of_key == kHidden || of_pair == kHidden ? kHidden : of_key + of_pair;
}

// Turns the keys' scores into their softmax. A quiet one has one more key, with score 0.
void Softmax(Query& q, bool quiet) {
  q.maximum = quiet ? 0 : kHidden;
  for (const Query::Key& key : q.keys) q.maximum = std::max(q.maximum, key.softmax);
  if (q.maximum == kHidden) q.maximum = 0;
  q.sum = quiet ? std::exp(-q.maximum) : 0;
  for (Query::Key& key : q.keys) q.sum += key.softmax = std::exp(key.softmax - q.maximum);
  for (Query::Key& key : q.keys) key.softmax /= q.sum;
}

void ForEachQuery(const AttentionTensors& t, const AttentionOptions& options, int rank,
                  const auto& visit) {
  const int64_t heads = t.query.shape[1];
  const Dropout dropout = WeightDropout(t, options, rank);
  for (int64_t sample = 0; sample < QuerySequences(t).count(); ++sample) {
    const auto [batch, queries] = QuerySequences(t)[sample];
    const auto [key_batch, keys] = KeySequences(t)[sample];
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t row = 0; row < queries.size(); ++row) {
        Query q = {batch, head, queries.begin + row, key_batch, head / (heads / t.key.shape[1])};
        const Row query = ScoreScale(t, options) * Read(t.query, {batch, head, q.position});
        const Range window = KeysInWindow(options, queries.size(), keys.size(), row);
        for (int64_t column = window.begin; column < window.end; ++column) {
          const int64_t key = keys.begin + column;
          if (Bias(t, q, key) == kHidden) continue;
          const RowView content(t.key, {key_batch, q.key_head, key});
          const int64_t bucket = t.relative_buckets ? RelativeBucket(t, column - row) : 0;
          const double score =
              Dot(query, content) + Dot({t.relative_keys, {head, bucket}}, query) +
              ScoreScale(t, options) * Dot({t.relative_queries, {head, bucket}}, content) +
              Bias(t, q, key);
          if (score == kHidden) continue;  // Whatever made it so, as in PyTorch.
          q.keys.push_back({key, bucket, score, dropout.Factor({row, sample, head}, column)});
        }
        Softmax(q, options.quiet_softmax);
        visit(q);
      }
    }
  }
}

}  // namespace

template <>
void Run(Context& context, const AttentionTensors& t, const AttentionOptions& options) {
  if (context.planning()) return;
  const auto heads = static_cast<double>(t.query.shape[1]);
  Zero({t.y, t.weights, t.mean_weights, t.saved_softmax});
  ForEachQuery(t, options, context.ring().rank(), [&](const Query& q) {
    for (const Query::Key& key : q.keys) {
      AddScaled({t.y, {q.batch, q.head, q.position}}, key.weight(),
                {t.value, {q.key_batch, q.key_head, key.position}});
      if (t.weights) t.weights.at<double>(q.batch, q.head, q.position, key.position) = key.weight();
      if (t.mean_weights) {
        t.mean_weights.at<double>(q.batch, q.position, key.position) += key.weight() / heads;
      }
    }
    Write(t.saved_softmax, {q.batch, q.head, q.position}, {q.maximum, q.sum == 0 ? 0 : 1 / q.sum});
  });
}

template <>
void Run(Context& context, const Backward<AttentionTensors>& t, const AttentionOptions& options) {
  if (context.planning()) return;
  const AttentionTensors& forward = t.forward;
  const AttentionTensors& grad = t.grad;
  const auto heads = static_cast<double>(forward.query.shape[1]);
  const double scale = ScoreScale(forward, options);
  Zero({grad.query, grad.key, grad.value, grad.bias, grad.relative_keys, grad.relative_queries});
  ForEachQuery(forward, options, context.ring().rank(), [&](const Query& q) {
    const auto at_query = {q.batch, q.head, q.position};
    const Row grad_y = Read(grad.y, at_query);
    const auto grad_softmax = [&](const Query::Key& key) {
      double of_weight = Dot(grad_y, {forward.value, {q.key_batch, q.key_head, key.position}});
      if (grad.weights)
        of_weight += grad.weights.at<double>(q.batch, q.head, q.position, key.position);
      if (grad.mean_weights) {
        of_weight += grad.mean_weights.at<double>(q.batch, q.position, key.position) / heads;
      }
      return of_weight * key.dropout;
    };
    double expectation = 0;
    for (const Query::Key& key : q.keys) expectation += key.softmax * grad_softmax(key);
    for (const Query::Key& key : q.keys) {
      const auto at_key = {q.key_batch, q.key_head, key.position};
      const double grad_score = key.softmax * (grad_softmax(key) - expectation);
      AddScaled({grad.value, at_key}, key.weight(), grad_y);
      AddScaled({grad.query, at_query}, scale * grad_score, {forward.key, at_key});
      AddScaled({grad.key, at_key}, scale * grad_score, {forward.query, at_query});
      const auto at_bucket = {q.head, key.bucket};
      if (forward.relative_keys) {
        AddScaled({grad.query, at_query}, scale * grad_score, {forward.relative_keys, at_bucket});
        AddScaled({grad.relative_keys, at_bucket}, scale * grad_score, {forward.query, at_query});
      }
      if (forward.relative_queries) {
        AddScaled({grad.key, at_key}, scale * grad_score, {forward.relative_queries, at_bucket});
        AddScaled({grad.relative_queries, at_bucket}, scale * grad_score, {forward.key, at_key});
      }
      if (grad.bias) {
        const Shape& extents = grad.bias.shape;  // 1 where the bias is broadcast.
        grad.bias.at<double>(q.batch % extents[0], q.head % extents[1], q.position % extents[2],
                             key.position % extents[3]) += grad_score;
      }
    }
  });
}

}  // namespace seqfuse::reference
