// MultiHeadAttention as norms and projections around the attention core.
#include <array>

#include "base/scalar.h"
#include "base/weight_format.h"
#include "ops/attention/narrow_cache.h"
#include "ops/compositions.h"
#include "ops/projections/operator.h"
#include "ops/rotate/operator.h"
#include "ops/token_movement/operators.h"
#include "seqfuse/attention.h"
#include "seqfuse/layer_norm.h"
#include "seqfuse/linear.h"

namespace seqfuse::detail {
namespace {

using Tensors = MultiHeadAttentionTensors;
using Options = MultiHeadAttentionOptions;

// Things that come in threes: for the query, the key and the value.
using Triple = std::array<Tensor, 3>;

// What forward and backward both need.
class Block {
 public:
  // `idle` is a forward call's y. Until the last step it holds what is no longer needed by then.
  Block(Context& context, const Tensors& t, const Options& options, const Tensor& idle = {})
      : sizes(options),
        pre_norm(options.norm != Norm::kNone && options.normalize_before),
        post_norm(options.norm != Norm::kNone && !options.normalize_before),
        cached(t.next_key_cache),
        key_lengths(t.key ? t.key_lengths : t.query_lengths),
        key_offsets(t.key ? t.key_offsets : t.query_offsets),
        context_(context),
        t_(t),
        options_(options) {
    const Tensor& keys = t.key ? t.key : t.query;
    projected = {Rows(t.query, sizes.query_width(), t.saved_queries),
                 Rows(keys, sizes.key_width(), t.saved_keys),
                 Rows(keys, sizes.value_width(), t.saved_values)};
    // A head's norm needs its input again in the backward pass, and a rotation does not.
    operands = projected;
    for (int i = 0; i < 2; ++i) {
      if (HeadScale(t, i) && t.saved_queries) operands[i] = Like(projected[i]);
    }
    attended = Rows(t.query, sizes.context_width(), t.saved_context, post_norm ? idle : Tensor());
  }

  // `given`, or else room with a row of `width` for each row of `like`. Taking `idle` for that
  // keeps a large batch's intermediates in the last-level cache.
  Tensor Rows(const Tensor& like, int64_t width, const Tensor& given = {},
              const Tensor& idle = {}) const {
    const Shape shape = {like.shape[0], like.shape[1], width};
    const bool dense = idle.shape == shape && idle.strides[2] == 1 && idle.strides[1] == width &&
                       (shape[0] == 1 || idle.strides[0] == shape[1] * width);
    const bool fits =
        dense && idle.dtype == like.dtype && !idle.accumulate && idle.device == Device{};
    return context_.OrScratch(given || !fits ? given : idle, like.dtype, shape);
  }
  Tensor Like(const Tensor& like) const { return context_.Scratch(like.dtype, like.shape); }

  Tensor Cleared(const Tensor& x, const Tensor& lengths, const Tensor& gradient = {}) const {
    const Tensor y = Like(x);
    context_.Run<ClearRows>({.x = x, .lengths = lengths, .gradient = gradient, .y = y});
    return y;
  }

  // The inputs of the three projections.
  Triple Inputs(const Tensor& query, const Tensor& idle = {}) const {
    Tensor u = query;
    if (pre_norm) {
      u = Rows(query, query.shape[2], {}, idle);
      context_.Run<LayerNorm>({.x = query, .scale = t_.norm_scale, .shift = t_.norm_shift, .y = u},
                              NormOptions());
    }
    const Tensor& key = t_.key ? t_.key : u;
    return {u, key, t_.value ? t_.value : key};
  }

  // Of parameters or of their gradients.
  Triple Weights(const Tensors& t) const {
    return t.qkv_weight ? Unstack(t.qkv_weight)
                        : Triple{t.query_weight, t.key_weight, t.value_weight};
  }
  Triple Biases(const Tensors& t) const {
    return t.qkv_bias ? Unstack(t.qkv_bias) : Triple{t.query_bias, t.key_bias, t.value_bias};
  }

  bool AdaptsInputs() const {
    return t_.query_lora_a || t_.key_lora_a || t_.value_lora_a || t_.qkv_lora_a;
  }
  // Gives projection i its adapter, or that adapter's gradients. A stacked one serves all three.
  void Adapt(int i, const Tensors& t, LinearTensors& projection) const {
    if (!AdaptsInputs()) return;
    projection.lora_a = Triple{t.query_lora_a, t.key_lora_a, t.value_lora_a}[i];
    projection.lora_b = Triple{t.query_lora_b, t.key_lora_b, t.value_lora_b}[i];
    if (t.qkv_lora_a) projection.lora_a = t.qkv_lora_a;
    if (t.qkv_lora_b) projection.lora_b = Unstack(t.qkv_lora_b)[i];
    if (&t == &t_) projection.seed = t.seed;
  }
  LinearOptions ProjectionOptions(int i) const {
    return {.training = options_.training,
            .dropout_layer = options_.dropout_layer,
            .lora_scale = options_.lora_scale,
            .lora_dropout = options_.lora_dropout,
            .lora_index = t_.qkv_lora_a ? 0 : i};
  }

  // [batch, tokens, heads * width] as [batch, heads, tokens, width].
  static Tensor Heads(const Tensor& rows, int64_t heads) {
    return rows.Unflattened(2, heads, rows.shape[2] / heads).Transposed(1, 2);
  }

  // Of the queries (0) or the keys (1), or its gradient.
  static const Tensor& HeadScale(const Tensors& t, int i) {
    return i == 0 ? t.query_norm_scale : t.key_norm_scale;
  }

  // Turns the projected queries (0) or keys (1) into the core's.
  void NormalizeAndRotate(int i) const {
    if (HeadScale(t_, i)) {
      context_.Run<LayerNorm>(
          {.x = EachHead(projected[i]), .scale = HeadScale(t_, i), .y = EachHead(operands[i])},
          RmsOptions());
    }
    RotateInPlace(operands[i], false);
  }

  // Its backward pass, in place.
  void NormalizeAndRotateBackward(int i, const Tensor& gradient, const Tensor& grad_scale) const {
    RotateInPlace(gradient, true);
    if (!HeadScale(t_, i)) return;
    const Tensor x = t_.query_lengths ? Cleared(projected[i], t_.query_lengths) : projected[i];
    context_.Run<LayerNormBackward>(
        {.forward = {.x = EachHead(x), .scale = HeadScale(t_, i)},
         .grad = {.x = EachHead(gradient), .scale = grad_scale, .y = EachHead(gradient)}},
        RmsOptions());
  }

  // The core's bias, or its gradient.
  static Tensor ScoreBias(const Tensors& t) {
    return t.position_bias ? t.position_bias.Unsqueezed(0) : t.score_bias;
  }

  // One of the core's relative tables, or its gradient.
  Tensor RelativeTable(const Tensor& rows) const {
    return rows ? rows.Unflattened(1, sizes.heads, sizes.head_dim).Transposed(0, 1) : Tensor();
  }

  AttentionTensors Core() const {
    return {.query = Heads(operands[0], sizes.heads),
            .key = cached ? t_.next_key_cache : Heads(operands[1], sizes.key_heads),
            .value = cached ? t_.next_value_cache : Heads(operands[2], sizes.key_heads),
            .hide_keys = t_.hide_keys,
            .key_bias = t_.key_score_bias,
            .hide_pairs = t_.hide_pairs,
            .keep_pairs = t_.keep_pairs,
            .bias = ScoreBias(t_),
            .relative_keys = RelativeTable(t_.relative_keys),
            .relative_queries = RelativeTable(t_.relative_queries),
            .relative_buckets = t_.relative_buckets,
            .query_lengths = t_.query_lengths,
            .key_lengths = cached ? t_.next_cache_lengths : key_lengths,
            .query_offsets = t_.query_offsets,
            .key_offsets = cached ? Tensor() : key_offsets,
            .seed = t_.seed,
            .y = Heads(attended, sizes.heads),
            .weights = t_.weights,
            .mean_weights = t_.mean_weights,
            .saved_softmax = t_.saved_softmax};
  }

  AttentionOptions CoreOptions() const {
    return {.scale = options_.scale,
            .causal = options_.causal,
            .alignment = cached ? Alignment::kEnd : options_.alignment,
            .window_left = options_.window_left,
            .window_right = options_.window_right,
            .quiet_softmax = options_.quiet_softmax,
            .dropout = options_.dropout,
            .training = options_.training,
            .dropout_layer = options_.dropout_layer,
            .nranks = options_.nranks,
            .ring_id = options_.ring_id};
  }
  LinearTensors Output() const {
    return {.x = attended,
            .weight = t_.output_weight,
            .bias = t_.output_bias,
            .output_scale = t_.output_scale,
            .seed = t_.seed,
            .lora_a = t_.output_lora_a,
            .lora_b = t_.output_lora_b,
            .saved_pre_activation = t_.saved_unscaled};
  }
  LinearOptions OutputOptions() const {
    return {.dropout = options_.output_dropout,
            .training = options_.training,
            .dropout_layer = options_.dropout_layer,
            .nranks = options_.nranks,
            .ring_id = options_.ring_id,
            .lora_scale = options_.lora_scale,
            .lora_dropout = options_.lora_dropout,
            .lora_index = 3};
  }
  LayerNormOptions NormOptions() const {
    return {options_.epsilon, options_.norm == Norm::kRms, options_.zero_centered};
  }
  // Of the heads' norms and the output's.
  LayerNormOptions RmsOptions() const { return {options_.epsilon, true, options_.zero_centered}; }

  HeadSizes sizes;
  bool pre_norm, post_norm, cached;
  const Tensor& key_lengths;  // Of the new keys.
  const Tensor& key_offsets;
  Triple projected;
  Triple operands;  // The same, after the heads' norms and the rotation.
  Tensor attended;  // The heads' outputs, side by side.

 private:
  Tensor EachHead(const Tensor& rows) const {
    return rows.Unflattened(2, rows.shape[2] / sizes.head_dim, sizes.head_dim);
  }

  void RotateInPlace(const Tensor& rows, bool transposed) const {
    if (!t_.rotary_cos) return;
    const Tensor x = EachHead(rows).Slice(3, 0, options_.rotary_dim.value_or(sizes.head_dim));
    context_.Run<Rotate>({.x = x, .cos = t_.rotary_cos, .sin = t_.rotary_sin, .y = x},
                         {transposed});
  }

  Triple Unstack(const Tensor& stacked) const {
    return {SliceOutputs(stacked, 0, sizes.query_width()),
            SliceOutputs(stacked, sizes.query_width(), sizes.key_width()),
            SliceOutputs(stacked, sizes.query_width() + sizes.key_width(), sizes.value_width())};
  }

  Context& context_;
  const Tensors& t_;
  const Options& options_;
};

// The core indexes a bias by the packed positions. So with a position_bias it gets a packed batch
// padded, with lengths, which costs it these copies and no arithmetic.
class PaddedCore {
 public:
  static bool IsNeeded(const Tensors& t) { return t.position_bias && t.query_offsets; }

  PaddedCore(Context& context, const AttentionTensors& packed)
      : context_(context),
        packed_(packed),
        lengths_(context.Scratch(DType::kInt64, {packed.query_offsets.size() - 1})),
        padded_{.query = Padded(packed.query),
                .key = Padded(packed.key),
                .value = Padded(packed.value),
                .bias = packed.bias,
                .relative_keys = packed.relative_keys,
                .relative_queries = packed.relative_queries,
                .relative_buckets = packed.relative_buckets,
                .query_lengths = lengths_,
                .key_lengths = lengths_,
                .seed = packed.seed} {}

  void Forward(const AttentionOptions& options) {
    padded_.y = RoomFor(packed_.y);
    padded_.saved_softmax = RoomFor(packed_.saved_softmax);
    context_.Run<Attention>(padded_, options);
    Pack(padded_.y, packed_.y);
    Pack(padded_.saved_softmax, packed_.saved_softmax);
  }

  void Backward(const AttentionTensors& grad, const AttentionOptions& options) {
    padded_.y = Padded(packed_.y);
    // A batch with no tokens has saved nothing, and none of this is read.
    padded_.saved_softmax = packed_.saved_softmax
                                ? Padded(packed_.saved_softmax)
                                : Room(AccumulatorOf(grad.y.dtype), grad.y.shape[1], 2);
    const AttentionTensors gradients = {.query = RoomFor(grad.query),
                                        .key = RoomFor(grad.key),
                                        .value = RoomFor(grad.value),
                                        .bias = grad.bias,
                                        .relative_keys = grad.relative_keys,
                                        .relative_queries = grad.relative_queries,
                                        .y = Padded(grad.y)};
    context_.Run<AttentionBackward>({padded_, gradients}, options);
    Pack(gradients.query, grad.query);
    Pack(gradients.key, grad.key);
    Pack(gradients.value, grad.value);
  }

 private:
  Tensor Room(DType dtype, int64_t heads, int64_t width) const {
    return context_.Scratch(dtype, {lengths_.size(), heads, packed_.bias.shape[2], width});
  }
  Tensor RoomFor(const Tensor& packed) const {
    return packed ? Room(packed.dtype, packed.shape[1], packed.shape[3]) : Tensor();
  }
  Tensor Padded(const Tensor& packed) const {
    const Tensor padded = RoomFor(packed);
    context_.Run<Repack>({packed, packed_.query_offsets, padded, lengths_});
    return padded;
  }
  void Pack(const Tensor& padded, const Tensor& packed) const {
    if (packed) context_.Run<Repack>({padded, packed_.query_offsets, packed}, {.packs = true});
  }

  Context& context_;
  const AttentionTensors& packed_;
  Tensor lengths_;
  AttentionTensors padded_;
};

// The gradients of the three inputs. Over a ring each rank has a part of them, and the parts lie
// side by side so that one all-reduce sums them all.
class InputGradients {
 public:
  InputGradients(Context& context, const Triple& totals)
      : context_(context), totals_(totals), parts_(totals) {
    if (!context.sharded()) return;
    int64_t size = 0;
    DType dtype = DType::kNone;
    for (const Tensor& total : totals) {
      if (total) size += total.size(), dtype = total.dtype;
    }
    if (dtype != DType::kNone) flat_ = context.Scratch(dtype, {size});
    for (int64_t i = 0, first = 0; i < 3; ++i) {
      if (!totals[i]) continue;
      parts_[i] = Tensor(flat_.pointer(first), dtype, totals[i].shape, {}, flat_.device);
      first += totals[i].size();
    }
  }

  const Triple& parts() const { return parts_; }

  void Reduce(Sharding sharding) const {
    if (!flat_) return;
    context_.Run<AllReduce>({flat_, flat_}, sharding);
    for (int i = 0; i < 3; ++i) {
      if (totals_[i]) context_.Run<ClearRows>({.x = parts_[i], .y = totals_[i]});
    }
  }

 private:
  Context& context_;
  Triple totals_, parts_;
  Tensor flat_;
};

// Scores may be rounded if the keys' rounding hides that. Their bias is exact and may be far larger
// than they are, so it must be one that the softmax cancels, which can be left out. A decoder is
// not rounded, so that its tokens have the bits that they have with a cache.
bool MayRoundScores(const Tensors& t, const Options& options, const Tensor& key_weight,
                    const Tensor& key_bias) {
  const bool decodes = t.key || t.next_key_cache || options.causal || options.window_right == 0;
  const bool bias_matters = t.rotary_cos || t.key_norm_scale || t.relative_buckets ||
                            options.quiet_softmax || t.saved_keys;
  return key_weight.format.precision >= Precision::kInt8 && !decodes && !(key_bias && bias_matters);
}

// Runs the core's backward pass, and returns the gradients of its three operands.
Triple AttendBackward(Context& context, const Block& block, const Backward<Tensors>& t,
                      const Tensor& grad_attended) {
  const auto& [forward, grad] = t;
  for (int i = 0; i < 2; ++i) {
    if (Block::HeadScale(forward, i)) block.NormalizeAndRotate(i);
  }
  const AttentionTensors core = block.Core();
  Triple gradients;
  for (int i = 0; i < 3; ++i) gradients[i] = block.Like(block.projected[i]);
  const std::array<Tensor, 2> of_new = {Block::Heads(gradients[1], block.sizes.key_heads),
                                        Block::Heads(gradients[2], block.sizes.key_heads)};
  const std::array<Tensor, 2> of_all =
      block.cached ? std::array{block.Like(core.key), block.Like(core.value)} : of_new;
  const AttentionTensors grad_core = {
      .query = Block::Heads(gradients[0], block.sizes.heads),
      .key = of_all[0],
      .value = of_all[1],
      .bias = Block::ScoreBias(grad),
      .relative_keys = block.RelativeTable(grad.relative_keys),
      .relative_queries = block.RelativeTable(grad.relative_queries),
      .y = Block::Heads(grad_attended, block.sizes.heads),
      .weights = grad.weights,
      .mean_weights = grad.mean_weights};
  if (PaddedCore::IsNeeded(forward)) {
    Require(!grad.weights && !grad.mean_weights, "there are no weights to have gradients");
    PaddedCore(context, core).Backward(grad_core, block.CoreOptions());
  } else {
    context.Run<AttentionBackward>({core, grad_core}, block.CoreOptions());
  }
  if (!block.cached) return gradients;

  // The cache has two readers, this call and the later ones. Each gradient parts into old and new.
  for (int i = 0; i < 2; ++i) {
    Tensor tokens = of_new[i];
    Tensor cache = i == 0 ? grad.key_cache : grad.value_cache;
    for (const Tensor& next : {of_all[i], i == 0 ? grad.next_key_cache : grad.next_value_cache}) {
      if (!next) continue;
      context.Run<AppendToCacheBackward>(
          {.forward = {.lengths = block.key_lengths,
                       .offsets = block.key_offsets,
                       .next_lengths = forward.next_cache_lengths},
           .grad = {.tokens = TakeTurn(tokens), .cache = TakeTurn(cache), .next_cache = next}});
    }
  }
  return gradients;
}

}  // namespace

void Compose(Context& context, const Tensors& t, const Options& options) {
  const Block block(context, t, options, t.y);
  const Triple inputs = block.Inputs(t.query, t.y);
  const Triple weights = block.Weights(t);
  Triple biases = block.Biases(t);
  if (MayRoundScores(t, options, weights[1], biases[1])) {
    biases[1] = {};
    context.AllowRoundedScores();
  }
  if (!t.key && !t.value && NarrowsActivations(weights[0]) && !block.AdaptsInputs()) {
    context.Run<Projections>({inputs[0], weights[0], weights[1], weights[2], biases[0], biases[1],
                              biases[2], block.projected[0], block.projected[1],
                              block.projected[2]});
  } else {
    for (int i = 0; i < 3; ++i) {
      if (block.projected[i].size() == 0) continue;  // As when a cache has all the keys already.
      LinearTensors projection = {
          .x = inputs[i], .weight = weights[i], .bias = biases[i], .y = block.projected[i]};
      block.Adapt(i, t, projection);
      context.Run<Linear>(projection, block.ProjectionOptions(i));
    }
  }
  for (int i = 0; i < 2; ++i) block.NormalizeAndRotate(i);
  AttentionTensors core = block.Core();
  // The caller's lengths may be updated in place, so only the second call writes them. The core
  // gets lengths of its own, which on a GPU also tell it of a cache that is full.
  if (block.cached) core.key_lengths = block.Like(t.next_cache_lengths);
  const bool narrow = core.key.dtype != core.query.dtype;
  for (int i = 1; block.cached && i < 3; ++i) {
    const AppendToCacheTensors append = {
        .tokens = Block::Heads(block.operands[i], block.sizes.key_heads),
        .lengths = block.key_lengths,
        .offsets = block.key_offsets,
        .cache = i == 1 ? t.key_cache : t.value_cache,
        .cache_lengths = t.cache_lengths,
        .next_cache = i == 1 ? t.next_key_cache : t.next_value_cache,
        .next_lengths = i == 1 ? core.key_lengths : t.next_cache_lengths};
    const NoOptions none;
    context.Run(
        narrow ? WithNarrowCache<AppendToCache>("cache next_cache") : AppendToCache::description(),
        &append, &none);
  }
  const AttentionOptions core_options = block.CoreOptions();
  if (PaddedCore::IsNeeded(t)) {
    PaddedCore(context, core).Forward(core_options);
  } else {
    context.Run(narrow ? WithNarrowCache<Attention>("key value") : Attention::description(), &core,
                &core_options);
  }

  const Tensor residual = options.add_residual ? t.query : Tensor();
  const Tensor y = t.query_lengths ? block.Like(t.query) : t.y;
  LinearTensors output = block.Output();
  const bool norm_follows = block.post_norm || t.output_norm_scale;
  output.residual = norm_follows ? Tensor() : residual;
  const Tensor spent = t.saved_queries ? Tensor() : block.projected[0];
  output.y = norm_follows ? block.Rows(t.query, options.d_model, t.saved_output, spent) : y;
  context.Run<Linear>(output, block.OutputOptions());
  if (block.post_norm) {
    context.Run<LayerNorm>(
        {.x = output.y, .residual = residual, .scale = t.norm_scale, .shift = t.norm_shift, .y = y},
        block.NormOptions());
  } else if (t.output_norm_scale) {
    if (residual) context.Run<ClearRows>({.x = residual, .y = y});
    context.Run<LayerNorm>(
        {.x = output.y, .scale = t.output_norm_scale, .y = residual ? AddTo(y) : y},
        block.RmsOptions());
  }
  if (t.query_lengths) context.Run<ClearRows>({.x = y, .lengths = t.query_lengths, .y = t.y});
}

void Compose(Context& context, const Backward<Tensors>& t, const Options& options) {
  const auto& [forward, grad] = t;
  const Block block(context, forward, options);
  const Tensor& lengths = forward.query_lengths;
  const Tensor query = lengths ? block.Cleared(forward.query, lengths) : forward.query;
  const Tensor grad_y = lengths ? block.Cleared(grad.y, lengths) : grad.y;

  // Of the three inputs. The residual takes the first turn at the query's, unless a norm is
  // between.
  Triple grad_inputs = {block.pre_norm ? block.Like(query) : grad.query, grad.key, grad.value};
  const Tensor grad_residual =
      options.add_residual && !block.pre_norm ? TakeTurn(grad_inputs[0]) : Tensor();
  LayerNormTensors norm = {.scale = forward.norm_scale, .shift = forward.norm_shift};
  LayerNormTensors grad_norm = {.scale = grad.norm_scale, .shift = grad.norm_shift};

  LinearTensors grad_output = {.x = block.Like(block.attended),
                               .weight = grad.output_weight,
                               .bias = grad.output_bias,
                               .residual = block.post_norm ? Tensor() : grad_residual,
                               .output_scale = grad.output_scale,
                               .lora_a = grad.output_lora_a,
                               .lora_b = grad.output_lora_b,
                               .y = grad_y};
  if (block.post_norm) {
    norm.x = block.Rows(query, options.d_model, forward.saved_output);
    norm.residual = options.add_residual ? query : Tensor();
    grad_norm.x = grad_output.y = block.Like(query);
    grad_norm.residual = grad_residual;
    grad_norm.y = grad_y;
    context.Run<LayerNormBackward>({norm, grad_norm}, block.NormOptions());
  } else if (forward.output_norm_scale) {
    if (grad_residual) context.Run<ClearRows>({.x = grad_y, .y = grad_residual});
    grad_output.residual = {};
    grad_output.y = block.Like(query);
    context.Run<LayerNormBackward>(
        {.forward = {.x = block.Rows(query, options.d_model, forward.saved_output),
                     .scale = forward.output_norm_scale},
         .grad = {.x = grad_output.y, .scale = grad.output_norm_scale, .y = grad_y}},
        block.RmsOptions());
  }
  context.Run<LinearBackward>({block.Output(), grad_output}, block.OutputOptions());

  const Triple grad_projected = AttendBackward(context, block, t, grad_output.x);
  for (int i = 0; i < 2; ++i)
    block.NormalizeAndRotateBackward(i, grad_projected[i], Block::HeadScale(grad, i));

  const Triple inputs = block.Inputs(query);
  const Triple weights = block.Weights(forward), grad_weights = block.Weights(grad);
  const Triple biases = block.Biases(forward), grad_biases = block.Biases(grad);
  const bool hides_keys = forward.hide_keys || forward.key_score_bias || forward.hide_pairs ||
                          forward.keep_pairs || forward.score_bias || forward.key_lengths;
  const InputGradients partial(context, grad_inputs);
  Triple turns = partial.parts();
  for (int i = 0; i < 3; ++i) {
    const int source = i == 2 && forward.value ? 2 : i > 0 && forward.key ? 1 : 0;
    const bool clears = source > 0 && hides_keys && (grad_weights[i] || block.AdaptsInputs());
    Backward<LinearTensors> projection = {
        .forward = {.x = clears ? block.Cleared(inputs[i], {}, grad_projected[i]) : inputs[i],
                    .weight = weights[i],
                    .bias = biases[i]},
        .grad = {.x = TakeTurn(turns[source]),
                 .weight = grad_weights[i],
                 .bias = grad_biases[i],
                 .y = grad_projected[i]}};
    block.Adapt(i, forward, projection.forward);
    block.Adapt(i, grad, projection.grad);
    projection.grad.lora_a.accumulate |= grad.qkv_lora_a && i > 0;
    context.Run<LinearBackward>(projection, block.ProjectionOptions(i));
  }

  partial.Reduce({options.nranks, options.ring_id});

  if (block.pre_norm) {
    norm.x = query;
    grad_norm.x = grad.query;
    grad_norm.y = grad_inputs[0];

    grad_norm.sum = options.add_residual ? grad_y : Tensor();
    context.Run<LayerNormBackward>({norm, grad_norm}, block.NormOptions());
  }
}

}  // namespace seqfuse::detail
