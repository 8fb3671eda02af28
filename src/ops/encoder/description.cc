#include "seqfuse/encoder.h"

#include "ops/attention/options.h"
#include "ops/checks.h"
#include "ops/compositions.h"
#include "ops/describe.h"

namespace seqfuse::detail {
namespace {

using T = EncoderTensors;
using Options = EncoderOptions;

void BindOptions(const Options& options, Extents& extents) {
  BindHeadSizes(AttentionOptionsOf(options, 0), extents);
  extents.Set("layers", options.num_layers);
  extents.Set("stages", StageCount(options));
}

Sequences Tokens(const T& t) {
  return {t.ids[0].ndim() == 2 ? t.ids[0].shape[0] : 1, t.ids[0].shape[-1], Entry({}, 0),
          t.token_offsets};
}

void CheckStack(const T& t, const Options& options) {
  CheckSeed(t.seed, options.training && (options.dropout > 0 || options.attention_dropout > 0 ||
                                         options.act_dropout > 0));
  CheckSequences("token", Tokens(t));
  CheckPositionBias(t.position_bias, Tokens(t));
  CheckNormParameters(options.norm,
                      !t.attention_norm_scale.empty() || !t.attention_norm_shift.empty());
  Require(!options.embedding_norm || (options.normalize_before && options.norm != Norm::kNone),
          "embedding_norm needs a norm and normalize_before");
  Require(!options.stack_norm || options.norm != Norm::kNone, "stack_norm needs a norm");
  Require(options.stack_norm || !(t.stack_norm_scale || t.stack_norm_shift),
          "stack_norm_scale or stack_norm_shift is given, but stack_norm is false");
  for (const Tensor& gate : t.gate_weight)
    Require(bool(gate), "gate_weight must be in every layer");
}

void CheckData(const T& t, const Options&) {
  CheckSequenceData("token", Tokens(t));
  CheckPositionBiasData(t.position_bias, Tokens(t));
  for (size_t i = 0; i < t.ids.size(); ++i)
    CheckEntries("ids", t.ids[i], {0, t.tables[i].shape[0]});
}

std::vector<Slot> Slots() {
  const auto weight = [](const char* name, TensorList T::* member, std::string_view pattern,
                         unsigned traits = 0) {
    return Input(name, member, kData, pattern, kWeight | traits);
  };
  return {
      Input("ids", &T::ids, kIndex, "embeddings: batch? tokens"),
      Input("tables", &T::tables, kData, "embeddings: _ d_model", kLearned),
      Lengths("token_offsets", &T::token_offsets, "_"),
      Input("hide_keys", &T::hide_keys, kBool, "batch? tokens", kOptional),
      NormParameter("stack_norm_scale", &T::stack_norm_scale, "d_model"),
      NormParameter("stack_norm_shift", &T::stack_norm_shift, "d_model"),
      weight("query_weight", &T::query_weight, "layers: query_width d_model", kOptional),
      weight("key_weight", &T::key_weight, "layers: key_width d_model", kOptional),
      weight("value_weight", &T::value_weight, "layers: value_width d_model", kOptional),
      weight("output_weight", &T::output_weight, "layers: d_model context_width"),
      Bias("query_bias", &T::query_bias, "layers: query_width"),
      Bias("key_bias", &T::key_bias, "layers: key_width"),
      Bias("value_bias", &T::value_bias, "layers: value_width"),
      Bias("output_bias", &T::output_bias, "layers: d_model"),
      NormParameter("attention_norm_scale", &T::attention_norm_scale, "layers: d_model"),
      NormParameter("attention_norm_shift", &T::attention_norm_shift, "layers: d_model"),
      weight("weight1", &T::weight1, "layers: hidden d_model"),
      Bias("bias1", &T::bias1, "layers: hidden"),
      weight("gate_weight", &T::gate_weight, "layers: gates d_model", kOptional),
      Bias("gate_bias", &T::gate_bias, "layers: hidden"),
      weight("weight2", &T::weight2, "layers: d_model activated"),
      Bias("bias2", &T::bias2, "layers: d_model"),
      NormParameter("feed_forward_norm_scale", &T::feed_forward_norm_scale, "layers: d_model"),
      NormParameter("feed_forward_norm_shift", &T::feed_forward_norm_shift, "layers: d_model"),
      Seed(&T::seed),
      Output("y", &T::y, kData, "batch? tokens d_model"),
      Saved("saved_stream", &T::saved_stream, kData, "stages batch tokens d_model"),
      Saved("saved_queries", &T::saved_queries, kData, "layers batch tokens query_width"),
      Saved("saved_keys", &T::saved_keys, kData, "layers batch tokens key_width"),
      Saved("saved_values", &T::saved_values, kData, "layers batch tokens value_width"),
      Saved("saved_context", &T::saved_context, kData, "layers batch tokens context_width"),
      Saved("saved_softmax", &T::saved_softmax, kAccumulator, "layers batch heads tokens 2"),
      Saved("saved_output", &T::saved_output, kData, "layers batch tokens no_post_norm|d_model"),
      Saved("saved_hidden", &T::saved_hidden, kAccumulator, "layers batch tokens hidden"),
      Saved("saved_gate", &T::saved_gate, kAccumulator, "layers batch tokens gates|0"),
      Saved("saved_sum", &T::saved_sum, kAccumulator, "layers batch tokens no_post_norm|d_model"),
      weight("qkv_weight", &T::qkv_weight, "layers: qkv_width d_model", kOptional),
      Bias("qkv_bias", &T::qkv_bias, "layers: qkv_width"),
      Input("rotary_cos", &T::rotary_cos, kDataOrFloat32, "layers: batch tokens head_dim", kRotary),
      Input("rotary_sin", &T::rotary_sin, kDataOrFloat32, "layers: batch tokens head_dim", kRotary),
      PositionBias(&T::position_bias),
  };
}

}  // namespace

template <>
const Description& Describe<T>() {
  static const Description description = Build<Encoder>({
      .name = "encoder",
      .slots = Slots(),
      .options = {Field("num_layers", &Options::num_layers, 1, Dropout::kMaxLayers),
                  Field("d_model", &Options::d_model, 1, kMaxCount),
                  Field("n_heads", &Options::n_heads, 1, Dropout::kMaxHeads),
                  Field("n_key_heads", &Options::n_key_heads, 1, Dropout::kMaxHeads),
                  Field("causal", &Options::causal),
                  Field("window_left", &Options::window_left, 0, kMaxCount),
                  Field("window_right", &Options::window_right, 0, kMaxCount),
                  ActivationChoice(&Options::activation),
                  NormChoice(&Options::norm),
                  Epsilon(&Options::epsilon),
                  Field("normalize_before", &Options::normalize_before),
                  Field("stack_norm", &Options::stack_norm),
                  Field("dropout", &Options::dropout),
                  Field("attention_dropout", &Options::attention_dropout),
                  Field("act_dropout", &Options::act_dropout),
                  Training(&Options::training),
                  StackedGate(&Options::stacked_gate),
                  Field("global_every", &Options::global_every, 1, kMaxCount),
                  Field("embedding_norm", &Options::embedding_norm),
                  AllowBFloat16(&Options::allow_bfloat16)},
      .bind_options = BindOptions,
      .check = CheckStack,
      .check_data = CheckData,
      .implementations = OnEveryBackend<Encoder>(Compose),
  });
  return description;
}

template <>
const Description& Describe<Backward<T>>() {
  static const Description description =
      BuildBackward<EncoderBackward>(OnEveryBackend<EncoderBackward>(Compose));
  return description;
}

}  // namespace seqfuse::detail
