#include "seqfuse/multi_head_attention.h"

#include "ops/attention/options.h"
#include "ops/checks.h"
#include "ops/compositions.h"

namespace seqfuse::detail {
namespace {

using T = MultiHeadAttentionTensors;
using Options = MultiHeadAttentionOptions;

Sequences SequencesOf(const Tensor& x, const Tensor& lengths, const Tensor& offsets) {
  return {x.ndim() == 3 ? x.shape[0] : 1, x.shape[-2], lengths, offsets};
}
Sequences Queries(const T& t) { return SequencesOf(t.query, t.query_lengths, t.query_offsets); }
Sequences NewKeys(const T& t) {
  return t.key ? SequencesOf(t.key, t.key_lengths, t.key_offsets) : Queries(t);
}

void CheckParameters(const T& t, const Options& options) {
  if (t.qkv_weight) {
    Require(!t.query_weight && !t.key_weight && !t.value_weight,
            "qkv_weight excludes query_weight, key_weight and value_weight");
    for (const Tensor* input : {&t.key, &t.value}) {
      Require(!*input || input->shape[-1] == options.d_model,
              "with qkv_weight, key and value must have width ", options.d_model, ", got ",
              input->shape);
    }
  } else {
    Require(t.query_weight && t.key_weight && t.value_weight,
            "query_weight, key_weight and value_weight are required, or else qkv_weight");
  }
  Require(!t.qkv_bias || !(t.query_bias || t.key_bias || t.value_bias),
          "qkv_bias excludes query_bias, key_bias and value_bias");
  CheckNormParameters(options.norm, t.norm_scale || t.norm_shift);
  CheckOutputScale(t.output_scale, options.d_model);
  CheckOutputNorm(t.output_norm_scale, options.d_model, t.output_scale,
                  options.norm != Norm::kNone && !options.normalize_before);
  CheckAdapter("query_weight", t.query_weight, t.query_lora_a, t.query_lora_b, t.seed, options);
  CheckAdapter("key_weight", t.key_weight, t.key_lora_a, t.key_lora_b, t.seed, options);
  CheckAdapter("value_weight", t.value_weight, t.value_lora_a, t.value_lora_b, t.seed, options);
  CheckAdapter("qkv_weight", t.qkv_weight, t.qkv_lora_a, t.qkv_lora_b, t.seed, options);
  CheckAdapter("output_weight", t.output_weight, t.output_lora_a, t.output_lora_b, t.seed, options);
}

void CheckPositions(const T& t, const Options& options) {
  const bool norms_heads = t.query_norm_scale || t.key_norm_scale;
  Require(!t.key || !(norms_heads || t.rotary_cos || t.position_bias),
          "query_norm_scale, key_norm_scale, rotary_cos and position_bias are for self attention, "
          "so they exclude key");
  Require(!norms_heads || options.nranks == 1,
          "query_norm_scale and key_norm_scale cannot be split over ranks");
  Require(bool(t.rotary_cos) == bool(t.rotary_sin), "rotary_cos and rotary_sin go together");
  const int64_t head_dim = HeadSizes(options).head_dim;
  const int64_t rotated = options.rotary_dim.value_or(head_dim);
  Require(rotated <= head_dim, "rotary_dim must be at most head_dim ", head_dim, ", got ", rotated);
  Require(!t.rotary_cos || rotated % 2 == 0, "rotary_cos needs an even ",
          options.rotary_dim ? "rotary_dim" : "head_dim", ", got ", rotated);
  CheckRelativePositions(t.relative_keys, t.relative_queries, t.relative_buckets);
  Require(!t.relative_buckets || !t.next_key_cache, "relative_buckets excludes a cache");
  if (!t.position_bias) return;
  CheckPositionBias(t.position_bias, Queries(t));
  Require(!t.score_bias && !t.next_key_cache, "position_bias excludes score_bias and a cache");
  Require(!t.query_offsets || !(t.hide_keys || t.key_score_bias || t.hide_pairs || t.keep_pairs ||
                                t.weights || t.mean_weights),
          "with query_offsets, position_bias excludes masks, key_score_bias and the weights");
}

void CheckBlock(const T& t, const Options& options) {
  CheckParameters(t, options);
  CheckPositions(t, options);
  Require(options.nranks == 1 || !t.mean_weights,
          "a rank has only its own heads' weights, so there are no mean_weights");
  CheckSeed(t.seed, options.training && (options.dropout > 0 || options.output_dropout > 0));
  Require(t.key || !(t.value || t.key_lengths || t.key_offsets),
          "value, key_lengths and key_offsets need key");
  CheckSequences("query", Queries(t));
  CheckSequences("key", NewKeys(t));
  const int64_t samples = Queries(t).count();
  Require(NewKeys(t).count() == samples, "key must have ", samples, " samples like query, got ",
          NewKeys(t).count());
  if (t.key_cache || t.value_cache || t.cache_lengths || t.next_key_cache || t.next_value_cache ||
      t.next_cache_lengths) {
    Require(t.next_key_cache && t.next_value_cache && t.next_cache_lengths,
            "a cache needs next_key_cache, next_value_cache and next_cache_lengths");
    Require(!t.next_key_cache.accumulate && !t.next_value_cache.accumulate,
            "a cache cannot be added to");
    Require(t.next_key_cache.shape[0] == samples, "the cache must have ", samples,
            " samples like query, got ", t.next_key_cache.shape[0]);
  }
}

// Forward is given the lengths before the new tokens, and backward those after them.
void CheckData(const T& t, const Tensor& lengths, bool after) {
  CheckSequenceData("query", Queries(t));
  CheckSequenceData("key", NewKeys(t));
  CheckPositionBiasData(t.position_bias, Queries(t));
  CheckRelativePositionsData(t.relative_keys, t.relative_queries, t.relative_buckets);
  for (int64_t sample = 0; lengths && sample < lengths.size(); ++sample) {
    const int64_t added = NewKeys(t)[sample].positions.size();
    const int64_t capacity = t.next_key_cache.shape[2];
    const int64_t length = IndexAt(lengths, sample);
    if ((Range{0, capacity - added + 1} + (after ? added : 0)).contains(length)) continue;
    Fail<ErrorCode::kOutOfRange>(after ? "next_" : "", "cache_lengths is ", length,
                                 " at position [", sample, "], which with ", added,
                                 " new tokens does not fit a capacity of ", capacity);
  }
}

std::vector<Slot> Slots() {
  constexpr unsigned kMask = kOptional | kBroadcast;
  constexpr unsigned kProjection = kOptional | kWeight;
  constexpr unsigned kNextCache = kOptional | kCache | kKept;
  constexpr unsigned kOfHeads = kOptional | kLearned | kOfNorm | kCpuOnly;
  constexpr std::string_view kPerKey = "samples|key_batch|batch capacity|keys|queries";
  constexpr std::string_view kPerPair = "batch heads queries capacity|keys|queries";
  constexpr std::string_view kKeyCache = "samples key_heads capacity head_dim";
  constexpr std::string_view kValueCache = "samples key_heads capacity value_dim";
  return {
      Input("query", &T::query, kData, "batch? queries d_model"),
      Input("key", &T::key, kData, "key_batch? keys key_input", kOptional),
      Input("value", &T::value, kData, "key_batch? keys value_input", kOptional),
      Input("query_weight", &T::query_weight, kData, "query_width d_model", kProjection),
      Input("key_weight", &T::key_weight, kData, "key_width key_input|d_model", kProjection),
      Input("value_weight", &T::value_weight, kData, "value_width value_input|key_input|d_model",
            kProjection),
      Input("qkv_weight", &T::qkv_weight, kData, "qkv_width d_model", kProjection),
      Input("output_weight", &T::output_weight, kData, "d_model context_width", kWeight),
      Bias("query_bias", &T::query_bias, "query_width"),
      Bias("key_bias", &T::key_bias, "key_width"),
      Bias("value_bias", &T::value_bias, "value_width"),
      Bias("qkv_bias", &T::qkv_bias, "qkv_width"),
      Bias("output_bias", &T::output_bias, "d_model"),
      NormParameter("norm_scale", &T::norm_scale, "d_model"),
      NormParameter("norm_shift", &T::norm_shift, "d_model"),
      Input("hide_keys", &T::hide_keys, kBool, kPerKey, kMask),
      Input("key_score_bias", &T::key_score_bias, kDataOrFloat32, kPerKey, kMask | kConstant),
      Input("hide_pairs", &T::hide_pairs, kBool, kPerPair, kMask),
      Input("keep_pairs", &T::keep_pairs, kBool, kPerPair, kMask),
      Input("score_bias", &T::score_bias, kDataOrFloat32, kPerPair, kMask | kLearned),
      Lengths("query_lengths", &T::query_lengths, "_"),
      Lengths("key_lengths", &T::key_lengths, "_"),
      Lengths("query_offsets", &T::query_offsets, "_"),
      Lengths("key_offsets", &T::key_offsets, "_"),
      Input("key_cache", &T::key_cache, kData, kKeyCache, kOptional | kCache | kForwardOnly),
      Input("value_cache", &T::value_cache, kData, kValueCache, kOptional | kCache | kForwardOnly),
      Lengths("cache_lengths", &T::cache_lengths, "samples", kCache | kForwardOnly),
      Seed(&T::seed),
      Output("y", &T::y, kData, "batch? queries d_model").Like("query"),
      Output("weights", &T::weights, kData, "batch? heads queries capacity|keys|queries",
             kOptional),
      Output("mean_weights", &T::mean_weights, kData, "batch? queries capacity|keys|queries",
             kOptional),
      Output("next_key_cache", &T::next_key_cache, kData, kKeyCache, kNextCache)
          .InPlace("key_cache"),
      Output("next_value_cache", &T::next_value_cache, kData, kValueCache, kNextCache)
          .InPlace("value_cache"),
      Output("next_cache_lengths", &T::next_cache_lengths, kInt64, "samples", kNextCache | kLengths)
          .InPlace("cache_lengths"),
      Saved("saved_queries", &T::saved_queries, kData, "batch queries query_width"),
      Saved("saved_keys", &T::saved_keys, kData, "key_batch|batch keys|queries key_width"),
      Saved("saved_values", &T::saved_values, kData, "key_batch|batch keys|queries value_width"),
      Saved("saved_context", &T::saved_context, kData, "batch queries context_width"),
      Saved("saved_softmax", &T::saved_softmax, kAccumulator, "batch heads queries 2"),
      Saved("saved_output", &T::saved_output, kData, "batch queries normed|no_post_norm|d_model"),
      OutputScale(&T::output_scale),
      Saved("saved_unscaled", &T::saved_unscaled, kAccumulator, "batch queries scaled|0"),
      Input("query_norm_scale", &T::query_norm_scale, kDataOrFloat32, "head_dim", kOfHeads),
      Input("key_norm_scale", &T::key_norm_scale, kDataOrFloat32, "head_dim", kOfHeads),
      Input("rotary_cos", &T::rotary_cos, kDataOrFloat32, "batch queries rotary_dim|head_dim",
            kRotary),
      Input("rotary_sin", &T::rotary_sin, kDataOrFloat32, "batch queries rotary_dim|head_dim",
            kRotary),
      PositionBias(&T::position_bias),
      OutputNormScale(&T::output_norm_scale, "normed"),
      RelativeTable("relative_keys", &T::relative_keys, "buckets query_width"),
      RelativeTable("relative_queries", &T::relative_queries, "buckets query_width"),
      RelativeBuckets(&T::relative_buckets),
      Lora("query_lora_a", &T::query_lora_a, "query_rank d_model"),
      Lora("query_lora_b", &T::query_lora_b, "query_width query_rank"),
      Lora("key_lora_a", &T::key_lora_a, "key_rank key_input|d_model"),
      Lora("key_lora_b", &T::key_lora_b, "key_width key_rank"),
      Lora("value_lora_a", &T::value_lora_a, "value_rank value_input|key_input|d_model"),
      Lora("value_lora_b", &T::value_lora_b, "value_width value_rank"),
      Lora("qkv_lora_a", &T::qkv_lora_a, "qkv_rank d_model"),
      Lora("qkv_lora_b", &T::qkv_lora_b, "qkv_width qkv_rank"),
      Lora("output_lora_a", &T::output_lora_a, "output_rank context_width"),
      Lora("output_lora_b", &T::output_lora_b, "d_model output_rank"),
  };
}

}  // namespace

void BindHeadSizes(const Options& options, Extents& extents) {
  const HeadSizes sizes(options);
  extents.Set("d_model", options.d_model);
  extents.Set("heads", sizes.heads);
  extents.Set("key_heads", sizes.key_heads);
  extents.Set("head_dim", sizes.head_dim);
  if (options.rotary_dim) extents.Set("rotary_dim", *options.rotary_dim);
  extents.Set("value_dim", sizes.value_dim);
  extents.Set("query_width", sizes.query_width());
  extents.Set("key_width", sizes.key_width());
  extents.Set("value_width", sizes.value_width());
  extents.Set("qkv_width", sizes.query_width() + sizes.key_width() + sizes.value_width());
  extents.Set("context_width", sizes.context_width());
  if (options.norm == Norm::kNone || options.normalize_before) extents.Set("no_post_norm", 0);
  // Checked this early because the shapes above mean nothing otherwise.
  Require(options.head_dim || options.d_model % options.n_heads == 0,
          "n_heads must divide d_model ", options.d_model, ", got ", options.n_heads);
  const int64_t key_heads = options.n_key_heads.value_or(options.n_heads);
  Require(options.n_heads % key_heads == 0, "n_key_heads must divide n_heads ", options.n_heads,
          ", got ", key_heads);
  Require(key_heads % options.nranks == 0, "nranks must divide the ", key_heads, " key heads, got ",
          options.nranks);
}

template <>
const Description& Describe<T>() {
  static const Description description = Build<MultiHeadAttention>({
      .name = "multi_head_attention",
      .slots = Slots(),
      .options = WithCoreOptions<Options>(
          {Field("d_model", &Options::d_model, 1, kMaxCount),
           Field("n_heads", &Options::n_heads, 1, Dropout::kMaxHeads),
           Field("n_key_heads", &Options::n_key_heads, 1, Dropout::kMaxHeads),
           Field("head_dim", &Options::head_dim, 1, kMaxCount),
           Field("value_dim", &Options::value_dim, 1, kMaxCount),
           Field("output_dropout", &Options::output_dropout),
           Field("add_residual", &Options::add_residual), NormChoice(&Options::norm),
           Epsilon(&Options::epsilon), Field("normalize_before", &Options::normalize_before)},
          {ZeroCentered(&Options::zero_centered),
           Field("rotary_dim", &Options::rotary_dim, 1, kMaxCount), LoraScale(&Options::lora_scale),
           Field("lora_dropout", &Options::lora_dropout)}),
      .bind_options = BindHeadSizes,
      .check = CheckBlock,
      .check_data = [](const T& t, const Options&) { CheckData(t, t.cache_lengths, false); },
      .implementations = OnEveryBackend<MultiHeadAttention>(Compose),
  });
  return description;
}

template <>
const Description& Describe<Backward<T>>() {
  static const Description description = BuildBackward<MultiHeadAttentionBackward>(
      OnEveryBackend<MultiHeadAttentionBackward>(Compose),
      [](const Backward<T>& t, const Options& options) {
        CheckBlock(t.forward, options);
        Require(options.nranks == 1 || !t.grad.score_bias ||
                    t.grad.score_bias.shape[1] == HeadSizes(options).heads,
                "a score_bias that the heads of several ranks share has no gradient");
      },
      [](const Backward<T>& t, const Options&) {
        CheckData(t.forward, t.forward.next_cache_lengths, true);
      });
  return description;
}

}  // namespace seqfuse::detail
