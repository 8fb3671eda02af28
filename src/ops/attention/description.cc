#include "seqfuse/attention.h"

#include "ops/attention/options.h"
#include "ops/checks.h"

namespace seqfuse::detail {
namespace {

using T = AttentionTensors;
using Options = AttentionOptions;

void CheckProblem(const T& t, const Options& options) {
  const int64_t heads = t.query.shape[1];
  const int64_t key_heads = t.key.shape[1];
  Require(key_heads > 0 ? heads % key_heads == 0 : heads == 0,
          "key must have a number of heads that divides ", heads, ", got ", key_heads);
  const bool drops = options.training && options.dropout > 0;
  CheckSeed(t.seed, drops);
  Require(!drops || heads <= Dropout::kMaxHeads / options.nranks, "dropout takes at most ",
          Dropout::kMaxHeads, " heads, got ", heads);
  CheckRelativePositions(t.relative_keys, t.relative_queries, t.relative_buckets);
  CheckSequences("query", QuerySequences(t));
  CheckSequences("key", KeySequences(t));
  Require(QuerySequences(t).count() == KeySequences(t).count(), "key must have ",
          QuerySequences(t).count(), " samples like query, got ", KeySequences(t).count());
}

void CheckData(const T& t, const Options&) {
  CheckRelativePositionsData(t.relative_keys, t.relative_queries, t.relative_buckets);
  CheckSequenceData("query", QuerySequences(t));
  CheckSequenceData("key", KeySequences(t));
}

}  // namespace

template <>
const Description& Describe<T>() {
  constexpr unsigned kMask = kOptional | kBroadcast;
  static const Description description = Build<Attention>({
      .name = "attention",
      .slots = {Input("query", &T::query, kData, "batch heads queries head_dim"),
                Input("key", &T::key, kData, "key_batch key_heads keys head_dim"),
                Input("value", &T::value, kData, "key_batch key_heads keys value_dim"),
                Input("hide_keys", &T::hide_keys, kBool, "key_batch keys", kMask),
                Input("key_bias", &T::key_bias, kDataOrFloat32, "key_batch keys",
                      kMask | kConstant),
                Input("hide_pairs", &T::hide_pairs, kBool, "batch heads queries keys", kMask),
                Input("keep_pairs", &T::keep_pairs, kBool, "batch heads queries keys", kMask),
                Input("bias", &T::bias, kDataOrFloat32, "batch heads queries keys",
                      kMask | kLearned),
                Lengths("query_lengths", &T::query_lengths, "_"),
                Lengths("key_lengths", &T::key_lengths, "_"),
                Lengths("query_offsets", &T::query_offsets, "_"),
                Lengths("key_offsets", &T::key_offsets, "_"),
                Seed(&T::seed),
                Output("y", &T::y, kData, "batch heads queries value_dim", kKept).Like("query"),
                Output("weights", &T::weights, kData, "batch heads queries keys", kOptional),
                Output("mean_weights", &T::mean_weights, kData, "batch queries keys", kOptional),
                Saved("saved_softmax", &T::saved_softmax, kAccumulator, "batch heads queries 2"),
                RelativeTable("relative_keys", &T::relative_keys, "heads buckets head_dim"),
                RelativeTable("relative_queries", &T::relative_queries, "heads buckets head_dim"),
                RelativeBuckets(&T::relative_buckets)},
      .options = WithCoreOptions<Options>({}),
      .check = CheckProblem,
      .check_data = CheckData,
      .gpu_kernels = {{"attention"}, {"cudnn_attention", GpuVariant::kCudnn}},
  });
  return description;
}

template <>
const Description& Describe<Backward<T>>() {
  static const Description description = BuildBackward<AttentionBackward>();
  return description;
}

}  // namespace seqfuse::detail
