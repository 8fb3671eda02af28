#include "support/stacks.h"

namespace seqfuse::test {
namespace {

// A table's row for each token of the step.
Tensor RowsOf(const Tensor& table, const StackStep& step) {
  if (!table) return {};
  const std::vector<double> offsets =
      step.token_offsets ? Values(step.token_offsets) : std::vector{0.0};
  std::vector<double> positions(step.x.shape[1]);
  for (size_t token = 0; token < positions.size(); ++token)
    positions[token] = double(token) - *std::prev(std::ranges::upper_bound(offsets, double(token)));
  const Array indices = FromValues({1, step.x.shape[1]}, positions, DType::kInt64);
  return Embedding::Call({indices, table}).y;
}

}  // namespace

RandomModel::RandomModel(Random& random, Family family, Precision precision, int64_t outputs) {
  const auto weight = [&](int64_t out, int64_t in) -> Tensor {
    if (precision == Precision::kExact) return random.Weight(out, in);
    return packed_.emplace_back(random.Weight(out, in), precision);
  };
  const auto vector = [&] { return random.Parameter({kWidth}); };
  const bool decodes = family != Family::kPostNorm;
  const Norm norm = decodes ? Norm::kRms : Norm::kLayer;
  const MultiHeadAttentionOptions plain = {.d_model = kWidth,
                                           .n_heads = kHeads,
                                           .add_residual = true,
                                           .norm = norm,
                                           .normalize_before = decodes};
  const Tensor bias = random.Parameter({kHeads, kPositions, kPositions});
  const Tensor tables = random.Parameter({2, 2, kPositions, kHeadDim});

  for (int64_t layer = 0; layer < 3; ++layer) {
    Call<MultiHeadAttention> own = {
        {.output_weight = weight(kWidth, kWidth), .output_bias = vector(), .norm_scale = vector()},
        plain};
    own.options.causal = decodes;
    if (family == Family::kRotary) {
      own.options.n_key_heads = kHeads / 2;
      if (layer != 1) own.options.window_left = 3 + layer;
      own.tensors.key_norm_scale = random.Parameter({kHeadDim});
      own.tensors.rotary_cos = tables.Select(0, layer % 2).Select(0, 0);
      own.tensors.rotary_sin = tables.Select(0, layer % 2).Select(0, 1);
    }
    own.tensors.qkv_weight = weight(family == Family::kRotary ? 2 * kWidth : 3 * kWidth, kWidth);
    if (family == Family::kRelative) own.tensors.position_bias = bias;
    calls_.emplace_back(own);
    if (family == Family::kRelative) {
      calls_.emplace_back(Call<MultiHeadAttention>{{.query_weight = weight(kWidth, kWidth),
                                                    .key_weight = weight(kWidth, kMemoryWidth),
                                                    .value_weight = weight(kWidth, kMemoryWidth),
                                                    .output_weight = weight(kWidth, kWidth)},
                                                   plain,
                                                   true});
    }
    calls_.emplace_back(Call<FeedForward>{
        {.weight1 = weight(96, kWidth),
         .gate_weight = decodes ? weight(96, kWidth) : Tensor(),
         .weight2 = weight(kWidth, 96),
         .norm_scale = vector()},
        {.activation = Activation::kGelu, .norm = norm, .normalize_before = decodes}});
  }
  if (decodes) calls_.emplace_back(Call<LayerNorm>{{.scale = vector()}, {.rms = true}});
  calls_.emplace_back(Call<Linear>{{.weight = weight(outputs, kWidth)}});
}

std::vector<StackBlock> RandomModel::Blocks() const {
  std::vector<StackBlock> blocks;
  for (const auto& any : calls_) {
    std::visit(
        [&]<class Op>(const Call<Op>& call) {
          const StackBlock block = StackBlock::Of<Op>(call.tensors, call.options);
          blocks.push_back(call.crosses ? block.Takes("key", "memory") : block);
        },
        any);
  }
  return blocks;
}

Tensor RandomModel::OneByOne(const Config& config, const StackStep& step) const {
  Tensor hidden = step.x;
  const auto run = [&]<class Op>(const Call<Op>& call) {
    auto t = call.tensors;
    if constexpr (std::is_same_v<Op, MultiHeadAttention>) {
      t.query = hidden;
      t.query_lengths = step.token_lengths;
      t.query_offsets = step.token_offsets;
      t.rotary_cos = RowsOf(t.rotary_cos, step);
      t.rotary_sin = RowsOf(t.rotary_sin, step);
      if (!step.token_offsets)
        t.position_bias = t.position_bias.Slice(1, 0, hidden.shape[1]).Slice(2, 0, hidden.shape[1]);
      if (call.crosses) {
        t.key = step.memory;
        t.key_lengths = step.memory_lengths;
        t.key_offsets = step.memory_offsets;
      }
    } else {
      t.x = hidden;
    }
    hidden = Op::Call({.threads = 1}, config, t, call.options).y;
  };
  for (const auto& call : calls_) std::visit(run, call);
  return hidden;
}

}  // namespace seqfuse::test
