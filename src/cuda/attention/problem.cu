#include "cuda/attention/problem.h"

#include "cuda/runtime/functions.h"

namespace seqfuse::cuda {
namespace {

// A block for each sample and surveyed head. With it, padding given as a mask costs what lengths
// do.
struct SurveyKernel {
  static constexpr int kThreads = 512;
  struct Findings {
    Range range;
    int64_t plain_keys;
  };

  AttentionProblem problem;
  View hide_keys, key_bias;
  bool pairs_vary_by_query;

  // It starts at the diagonal, where causal and banded masks show a key at once.
  SEQFUSE_DEVICE bool AnyQuerySees(const Segment& queries, const Segment& keys, int64_t key_head,
                                   int64_t key) const {
    const int64_t count = queries.positions.size();
    const Range band = WindowBand(problem.options, count, keys.positions.size());
    const Range window = Intersect({key - band.end + 1, key - band.begin + 1}, {0, count});
    const int64_t tries = pairs_vary_by_query ? window.size() : Min(window.size(), 1);
    const int64_t start = window.contains(key) ? key : window.begin;
    for (int64_t head = key_head * problem.group; head < (key_head + 1) * problem.group; ++head) {
      for (int64_t query = start; query < start + tries; ++query) {
        const int64_t wrapped = query < window.end ? query : query - window.size();
        if (problem.PairTerm(queries.batch, head, queries.positions.begin + wrapped,
                             keys.positions.begin + key) != -kInfinity)
          return true;
      }
    }
    return false;
  }

  SEQFUSE_DEVICE void operator()(int64_t block) const {
    const int64_t sample = block / problem.surveyed_heads, head = block % problem.surveyed_heads;
    const Segment queries = problem.queries[sample], keys = problem.keys[sample];
    float* terms =
        problem.key_terms + (keys.batch * problem.surveyed_heads + head) * problem.keys.positions;
    Findings found = {};
    for (int64_t key = Thread(); key < keys.positions.size(); key += kThreads) {
      const int64_t position = keys.positions.begin + key;
      float term = key_bias.Get(keys.batch, position);
      if (hide_keys && hide_keys.Flag(keys.batch, position)) term = -kInfinity;
      if (term != -kInfinity && problem.has_pairs() && !AnyQuerySees(queries, keys, head, key))
        term = -kInfinity;
      terms[position] = term;
      if (term != -kInfinity)
        found = {Cover(found.range, {key, key + 1}), found.plain_keys + (term == 0)};
    }
    Findings* of_thread = reinterpret_cast<Findings*>(SharedMemory()) + Thread();
    for (int half = kThreads / 2; half > 0; half /= 2) {
      if (half <= Thread() && Thread() < 2 * half) *of_thread = found;
      SyncBlock();
      if (Thread() >= half) continue;
      found = {Cover(found.range, of_thread[half].range),
               found.plain_keys + of_thread[half].plain_keys};
    }
    if (Thread() == 0)
      problem.visible[block] = {found.range, found.plain_keys == found.range.size()};
  }
};

}  // namespace

AttentionProblem::AttentionProblem(Context& context, const AttentionTensors& t,
                                   const AttentionOptions& options)
    : query(t.query),
      key(t.key),
      value(t.value),
      hide_pairs(t.hide_pairs),
      keep_pairs(t.keep_pairs),
      bias(t.bias),
      queries(context, QuerySequences(t), "query_"),
      keys(context, KeySequences(t), "key_"),
      options(options),
      dropout(WeightDropout(t, options, context.ring().rank())),
      batch(t.query.shape[0]),
      key_batch(t.key.shape[0]),
      heads(t.query.shape[1]),
      group(heads / Max(t.key.shape[1], 1)),
      scale(static_cast<float>(ScoreScale(t, options))),
      scales_early(t.bias || t.key_bias || !(scale > 1e-20f && scale < 1e20f)),
      to_exponent(scales_early ? kLog2E : kLog2E * scale) {
  if (!has_pairs() && !t.hide_keys && !t.key_bias) return;
  const auto varies = [&](int axis) {
    return hide_pairs.strides[axis] != 0 || keep_pairs.strides[axis] != 0 ||
           bias.strides[axis] != 0;
  };
  if (varies(1)) surveyed_heads = t.key.shape[1];
  key_terms = context.Shared<float>(key_batch, surveyed_heads, keys.positions);
  visible = context.Shared<VisibleKeys>(keys.count, surveyed_heads);
  Launch<SurveyKernel::kThreads>(context, keys.count * surveyed_heads,
                                 SurveyKernel{*this, t.hide_keys, t.key_bias, varies(2)},
                                 SurveyKernel::kThreads * sizeof(SurveyKernel::Findings));
}

}  // namespace seqfuse::cuda
