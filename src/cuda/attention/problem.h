// An attention problem as its kernels see it, with its lengths and masks surveyed.
#pragma once

#include "cuda/runtime/faults.h"
#include "ops/attention/geometry.h"

namespace seqfuse::cuda {

// The keys of one sample and key head that any query sees.
struct VisibleKeys {
  Range range;  // From the first to the last, counted from the sample's start.
  bool plain;   // All of those are visible, with no bias of their own.
};

// Scores are kept in a unit of their own. With no bias it is that of the unscaled product, so the
// scale costs nothing: softmax = 2 ^ ((score - maximum) * to_exponent + log_inverse_sum).
struct AttentionProblem {
  AttentionProblem(Context& context, const AttentionTensors& t, const AttentionOptions& options);

  constexpr bool has_pairs() const { return hide_pairs || keep_pairs || bias; }

  // What the masks and the bias of pairs add to one score; -inf if they hide it.
  SEQFUSE_DEVICE float PairTerm(int64_t batch, int64_t head, int64_t query, int64_t key) const {
    const bool hidden = (hide_pairs && hide_pairs.Flag(batch, head, query, key)) ||
                        (keep_pairs && !keep_pairs.Flag(batch, head, query, key));
    return hidden ? -kInfinity : bias.Get(batch, head, query, key);
  }

  View query, key, value, hide_pairs, keep_pairs, bias;
  Segments queries, keys;
  AttentionOptions options;
  Dropout dropout;
  int64_t batch, key_batch, heads, group;  // `group` heads share a key head.
  float scale;
  bool scales_early;  // The product is scaled before anything else.
  float to_exponent;

  // Null if there are no masks. A key's term is its bias, or -inf if it is hidden from every query.
  int64_t surveyed_heads = 1;      // The key heads, or 1 if the masks are alike for all.
  float* key_terms = nullptr;      // [key_batch, surveyed_heads, keys]
  VisibleKeys* visible = nullptr;  // [samples, surveyed_heads]
};

// What the forward kernel writes. Each may be left out.
struct AttentionResults {
  View y;
  View softmax;  // [batch, heads, queries, 2]: maximum and log_inverse_sum.
  View scores;   // [batch, heads, queries, keys], float32. It writes at least those not hidden.
};

void Attend(Queue queue, const AttentionProblem& problem, const AttentionResults& results);

// What backward knows of a query.
struct alignas(16) QueryTotals {
  float maximum, log_inverse_sum;
  float expectation;  // Of the weights' gradients, under the softmax: grad_y · y.
  float unused;
};

struct AttentionGradients {
  const QueryTotals* totals;  // [batch, heads, queries]
  View y;
  View query, key, value;
  // Both optional, float32, [batch, heads, queries, keys].
  View other_scores;  // The gradient that reaches the scores other than through y.
  View scores;        // The whole of it. Only what is not hidden is written.
};

// Each query's gradient is summed by one block, and so is each key's. That takes seven products
// where atomics would take five, and always gives the same bits.
void AttendBackwardToQueries(Queue queue, const AttentionProblem& problem,
                             const AttentionGradients& grad);
void AttendBackwardToKeys(Queue queue, const AttentionProblem& problem,
                          const AttentionGradients& grad);

}  // namespace seqfuse::cuda
