// Encoder as embeddings in front of a chain of stages: two blocks a layer, and lone norms.
#include "ops/compositions.h"
#include "ops/stack/chain.h"
#include "seqfuse/embedding.h"
#include "seqfuse/feed_forward.h"
#include "seqfuse/layer_norm.h"

namespace seqfuse::detail {
namespace {

// Each of these gives a stage's tensors, or their gradients, from the encoder's.

MultiHeadAttentionTensors AttentionOf(const EncoderTensors& t, int64_t layer,
                                      const MultiHeadAttentionOptions& options,
                                      const Tensor& x = Entry({}, 0),
                                      const Tensor& y = Entry({}, 0)) {
  const bool has_norm = options.norm != Norm::kNone;
  MultiHeadAttentionTensors block = {
      .query = x,
      .query_weight = Entry(t.query_weight, layer),
      .key_weight = Entry(t.key_weight, layer),
      .value_weight = Entry(t.value_weight, layer),
      .qkv_weight = Entry(t.qkv_weight, layer),
      .output_weight = Entry(t.output_weight, layer),
      .query_bias = Entry(t.query_bias, layer),
      .key_bias = Entry(t.key_bias, layer),
      .value_bias = Entry(t.value_bias, layer),
      .qkv_bias = Entry(t.qkv_bias, layer),
      .output_bias = Entry(t.output_bias, layer),
      .norm_scale = has_norm ? Entry(t.attention_norm_scale, layer) : Tensor(),
      .norm_shift = has_norm ? Entry(t.attention_norm_shift, layer) : Tensor(),
      .rotary_cos = Entry(t.rotary_cos, layer),
      .rotary_sin = Entry(t.rotary_sin, layer),
      .position_bias = t.position_bias,
      .hide_keys = t.hide_keys,
      .query_offsets = t.token_offsets,
      .seed = t.seed,
      .y = y};
  if (!t.saved_stream) return block;
  block.saved_queries = t.saved_queries.Select(0, layer);
  block.saved_keys = t.saved_keys.Select(0, layer);
  block.saved_values = t.saved_values.Select(0, layer);
  block.saved_context = t.saved_context.Select(0, layer);
  block.saved_softmax = t.saved_softmax.Select(0, layer);
  block.saved_output = t.saved_output.Select(0, layer);
  return block;
}

FeedForwardTensors FeedForwardOf(const EncoderTensors& t, int64_t layer,
                                 const Tensor& x = Entry({}, 0), const Tensor& y = Entry({}, 0)) {
  FeedForwardTensors block = {.x = x,
                              .weight1 = Entry(t.weight1, layer),
                              .bias1 = Entry(t.bias1, layer),
                              .gate_weight = Entry(t.gate_weight, layer),
                              .gate_bias = Entry(t.gate_bias, layer),
                              .weight2 = Entry(t.weight2, layer),
                              .bias2 = Entry(t.bias2, layer),
                              .norm_scale = Entry(t.feed_forward_norm_scale, layer),
                              .norm_shift = Entry(t.feed_forward_norm_shift, layer),
                              .seed = t.seed,
                              .y = y};
  if (!t.saved_stream) return block;
  block.saved_hidden = t.saved_hidden.Select(0, layer);
  block.saved_gate = t.saved_gate.Select(0, layer);
  block.saved_sum = t.saved_sum.Select(0, layer);
  return block;
}

struct Stage {
  enum Kind : uint8_t { kAttention, kFeedForward, kStackNorm, kEmbeddingNorm };
  Kind kind;
  int64_t layer;
};

LayerNormTensors NormOf(const EncoderTensors& t, Stage::Kind kind, const Tensor& x = Entry({}, 0),
                        const Tensor& y = Entry({}, 0)) {
  if (kind == Stage::kEmbeddingNorm) {
    return {.x = x,
            .scale = Entry(t.attention_norm_scale, 0),
            .shift = Entry(t.attention_norm_shift, 0),
            .y = y};
  }
  return {.x = x, .scale = t.stack_norm_scale, .shift = t.stack_norm_shift, .y = y};
}

// In inference all layers have the same options, and so share a plan.
int64_t DropoutLayer(const EncoderOptions& options, int64_t layer) {
  return options.training ? layer : 0;
}

FeedForwardOptions FeedForwardOptionsOf(const EncoderOptions& options, int64_t layer) {
  return {.activation = options.activation,
          .dropout_rate = options.dropout,
          .act_dropout_rate = options.act_dropout,
          .norm = options.norm,
          .epsilon = options.epsilon,
          .normalize_before = options.normalize_before,
          .training = options.training,
          .dropout_layer = DropoutLayer(options, layer),
          .stacked_gate = options.stacked_gate};
}

LayerNormOptions NormOptionsOf(const EncoderOptions& options) {
  return {.epsilon = options.epsilon, .rms = options.norm == Norm::kRms};
}

Stage StageAt(const EncoderOptions& options, int64_t index) {
  if (options.embedding_norm && index == 0) return {Stage::kEmbeddingNorm, 0};
  const bool starts_with_norm =
      options.normalize_before ? options.embedding_norm : options.stack_norm;
  const int64_t block = starts_with_norm ? index - 1 : index;
  if (block < 0 || block == 2 * options.num_layers) return {Stage::kStackNorm, 0};
  return {block % 2 == 0 ? Stage::kAttention : Stage::kFeedForward, block / 2};
}

}  // namespace

int64_t StageCount(const EncoderOptions& options) {
  return 2 * options.num_layers + (options.stack_norm ? 1 : 0) + (options.embedding_norm ? 1 : 0);
}

MultiHeadAttentionOptions AttentionOptionsOf(const EncoderOptions& options, int64_t layer) {
  const bool global = options.global_every && layer % *options.global_every == 0;
  return {.d_model = options.d_model,
          .n_heads = options.n_heads,
          .n_key_heads = options.n_key_heads,
          .causal = options.causal,
          .window_left = global ? std::nullopt : options.window_left,
          .window_right = global ? std::nullopt : options.window_right,
          .dropout = options.attention_dropout,
          .output_dropout = options.dropout,
          .add_residual = true,
          .norm = options.embedding_norm && layer == 0 ? Norm::kNone : options.norm,
          .epsilon = options.epsilon,
          .normalize_before = options.normalize_before,
          .training = options.training,
          .dropout_layer = DropoutLayer(options, layer)};
}

void Compose(Context& context, const EncoderTensors& t, const EncoderOptions& options) {
  WeightTally weights;
  weights.Add(Encoder::description(), &t);
  context.weights_cached = weights.FitsTheCache();
  // Left out where the chain may keep it in scratch.
  const auto input_of = [&](int64_t stage) {
    return stage == StageCount(options) ? t.y : t.saved_stream.Select(0, stage);
  };
  Chain chain(context);
  chain.hidden = t.saved_stream ? input_of(0) : chain.Room(t.y.dtype, t.y.shape);
  for (size_t i = 0; i < t.ids.size(); ++i) {
    context.Run<Embedding>({.indices = t.ids[i],
                            .weight = t.tables[i],
                            .y = i == 0 ? chain.hidden : AddTo(chain.hidden)});
  }
  for (int64_t index = 0; index < StageCount(options); ++index) {
    const auto [kind, layer] = StageAt(options, index);
    const Tensor y = input_of(index + 1);
    if (kind == Stage::kAttention) {
      const MultiHeadAttentionOptions own = AttentionOptionsOf(options, layer);
      chain.Run<MultiHeadAttention>(AttentionOf(t, layer, own), own, y);
    } else if (kind == Stage::kFeedForward) {
      chain.Run<FeedForward>(FeedForwardOf(t, layer), FeedForwardOptionsOf(options, layer), y);
    } else {
      chain.Run<LayerNorm>(NormOf(t, kind), NormOptionsOf(options), y);
    }
  }
}

void Compose(Context& context, const Backward<EncoderTensors>& t, const EncoderOptions& options) {
  const auto& [forward, grad] = t;
  Chain chain(context);
  Tensor grad_y = grad.y, grad_position_bias = grad.position_bias;
  for (int64_t index = StageCount(options) - 1; index >= 0; --index) {
    context.Poll();
    const auto [kind, layer] = StageAt(options, index);
    const Tensor grad_x = chain.Room(grad.y.dtype, grad.y.shape);
    // A batch with no tokens saves nothing.
    const Tensor x = forward.saved_stream ? forward.saved_stream.Select(0, index) : grad.y;
    if (kind == Stage::kAttention) {
      const MultiHeadAttentionOptions own = AttentionOptionsOf(options, layer);
      MultiHeadAttentionTensors gradients = AttentionOf(grad, layer, own, grad_x, grad_y);
      gradients.position_bias = TakeTurn(grad_position_bias);
      context.Run<MultiHeadAttentionBackward>({AttentionOf(forward, layer, own, x), gradients},
                                              own);
    } else if (kind == Stage::kFeedForward) {
      context.Run<FeedForwardBackward>(
          {FeedForwardOf(forward, layer, x), FeedForwardOf(grad, layer, grad_x, grad_y)},
          FeedForwardOptionsOf(options, layer));
    } else {
      context.Run<LayerNormBackward>({NormOf(forward, kind, x), NormOf(grad, kind, grad_x, grad_y)},
                                     NormOptionsOf(options));
    }
    grad_y = grad_x;
  }
  for (size_t i = 0; i < grad.tables.size(); ++i) {
    if (!grad.tables[i]) continue;
    context.Run<EmbeddingBackward>(
        {.forward = {.indices = forward.ids[i]}, .grad = {.weight = grad.tables[i], .y = grad_y}});
  }
}

}  // namespace seqfuse::detail
