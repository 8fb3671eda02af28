#include "support/problems.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "base/scalar.h"
#include "seqfuse/dropout.h"

namespace seqfuse::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <class Op>
struct Problem {
  typename Op::Tensors tensors;
  typename Op::Options options;
  Conditioning conditioning;
};

template <class Op>
std::function<ErasedProblem(Random&)> Erase(Problem<Op> (*draw)(Random&)) {
  return [draw](Random& random) {
    const Problem<Op> problem = draw(random);
    const detail::Description& forward = Op::description();
    return ErasedProblem{&forward, &detail::Describe<Backward<typename Op::Tensors>>(),
                         forward.new_tensors(&problem.tensors),
                         forward.new_options(&problem.options), problem.conditioning};
  };
}

// Finite differences take two passes of the reference for each input.
int64_t Most(const Random& random, int64_t usual) {
  return random.data() == DType::kFloat64 ? std::min<int64_t>(usual, 12) : usual;
}
// One extent of a problem is long, to cross the edges of blocks; the others keep it quick.
struct Budget {
  Budget(Random& random, int extents) : random(random), until_long(random.Between(0, extents)) {}
  int64_t operator()(int64_t usual, int64_t longest) {
    return Most(random, until_long-- == 0 ? longest : usual);
  }
  Random& random;
  int64_t until_long;
};

double Rate(Random& random) { return random.Pick({0.0, 0.0, 0.1, 0.1, 0.5, 0.5, 0.3, 1.0}); }
Norm AnyNorm(Random& random) {
  return random.Pick({Norm::kNone, Norm::kLayer, Norm::kLayer, Norm::kRms});
}
Activation Smooth(Random& random) {
  return random.Pick({Activation::kGelu, Activation::kGeluTanh, Activation::kSilu,
                      Activation::kQuickGelu, Activation::kSigmoid, Activation::kTanh,
                      Activation::kNone});
}
Activation AnyActivation(Random& random) {
  return random.Chance(0.25) ? Activation::kRelu : Smooth(random);
}
// A norm magnifies errors by 1 / sqrt(variance + epsilon), and a narrow row's variance may be 0.
constexpr double kEpsilon = 0.25;

Problem<Embedding> DrawEmbedding(Random& random) {
  const int64_t vocabulary = random.Size(Most(random, 300), 1),
                width = random.Size(Most(random, 130));
  const Shape leading = random.Leading(Most(random, 1500));
  Problem<Embedding> problem = {
      {.indices = random.Integers(leading, 0, random.Chance() ? vocabulary - 1 : 0),
       .weight = random.Normal({vocabulary, width})},
      {.num_embeddings = vocabulary}};
  problem.conditioning.longest_sum = problem.tensors.indices.size() + width;
  if (random.data() == DType::kFloat64)
    return problem;  // The rest make gradients that are not slopes.
  problem.options.padding_idx = random.Maybe(random.Between(-vocabulary, vocabulary - 1));
  problem.options.max_norm = random.Maybe(random.Pick({0.01, 1.5, 8.5}));
  problem.options.norm_type = random.Pick({2.0, 2.0, 1.0, 0.0, 3.5, -1.0, kInfinity, -kInfinity});
  problem.options.keep_table = random.Chance();
  problem.options.scale_grad_by_freq = random.Chance();
  return problem;
}

Problem<LayerNorm> DrawLayerNorm(Random& random) {
  Budget most(random, 2);
  const Shape leading = random.Leading(most(100, 1100));
  const int64_t width = random.Size(most(130, 2100));
  const Shape shape = Append(leading, width);
  const DType statistics = AccumulatorOf(random.data());
  LayerNormTensors t = {.x = random.Data(shape),
                        .residual = random.Maybe(random.Data(shape)),
                        .scale = random.Maybe(random.Parameter({width})),
                        .shift = random.Maybe(random.Parameter({width})),
                        .sum = random.Maybe(kAllocate)};
  if (random.Chance(0.2)) {
    t.given_mean = random.Normal(leading, 1, statistics);
    t.given_variance =
        random.With(leading, statistics, [&] { return double(random.Between(1, 8)) / 4; });
  } else {
    t.mean = random.Maybe(kAllocate, 0.7);
    t.variance = random.Maybe(kAllocate, 0.7);
  }
  return {t,
          {.epsilon = kEpsilon, .rms = random.Chance(0.3), .zero_centered = random.Chance(0.25)},
          {.longest_sum = width + t.x.size() / (width + 1), .spreads_nan = bool(t.given_variance)}};
}

// In one problem of four, each weight that is given may get one.
class Adapters {
 public:
  Adapters(Random& random, auto& options) : random_(random), share_(random.Chance(0.25) ? 0.6 : 0) {
    options.lora_scale = random.Pick({1.0, 0.5, -0.25});
    options.lora_dropout = Rate(random);
  }
  void Draw(const Tensor& weight, Tensor& a, Tensor& b) const {
    if (!weight || !random_.Chance(share_)) return;
    const int64_t rank = random_.Size(Most(random_, random_.Chance(0.03) ? 300 : 20));
    const auto factor = [&](int64_t out, int64_t in) {
      return random_.Normal({out, in}, 1 / std::sqrt(double(in + 1)),
                            random_.Pick({random_.data(), AccumulatorOf(random_.data())}));
    };
    a = factor(rank, weight.shape[1]), b = factor(weight.shape[0], rank);
  }

 private:
  Random& random_;
  double share_;
};

Problem<Linear> LinearOf(Random& random, const Shape& leading, int64_t in, int64_t out) {
  Problem<Linear> problem = {{.x = random.Data(Append(leading, in)),
                              .weight = random.Weight(out, in),
                              .bias = random.Maybe(random.Parameter({out})),
                              .residual = random.Maybe(random.Data(Append(leading, out))),
                              .output_scale = random.Maybe(random.Parameter({out}), 0.25),
                              .seed = random.Seed()},
                             {.activation = AnyActivation(random),
                              .dropout = Rate(random),
                              .training = random.Chance(),
                              .dropout_layer = random.Between(0, 3)},
                             {std::max({in, out, CheckedProduct(leading)})}};
  LinearTensors& t = problem.tensors;
  Adapters(random, problem.options).Draw(t.weight, t.lora_a, t.lora_b);
  problem.options.lora_index = random.Between(0, 3);
  return problem;
}

Problem<Linear> DrawLinear(Random& random) {
  Budget most(random, 3);
  const Shape leading = random.Leading(most(70, 1700));
  const int64_t in = random.Size(most(70, 600)), out = random.Size(most(70, 600));
  return LinearOf(random, leading, in, out);
}

// Streaming and pairing take products that are deep and wide at once, with few or many rows.
Problem<Linear> DrawDeepLinear(Random& random) {
  if (random.data() == DType::kFloat64) return DrawLinear(random);
  const int64_t rows = random.Pick({4, 5, 12, 13, 24, 25, 48, 49, 96, 97});
  const int64_t in = random.Pick({96, 97, 256, 257, 383, 512, 530});
  return LinearOf(random, {rows}, in, random.Between(31, 81));
}

// Now and then it has more rows than a chunk, or more classes than a slice or a band.
Problem<LinearCrossEntropy> DrawLinearCrossEntropy(Random& random) {
  Budget most(random, 3);
  const Shape leading = random.Leading(most(20, 1700));
  const int64_t in = random.Size(most(20, 600)), classes = random.Size(most(40, 4400), 1);
  const bool has_slopes = random.data() == DType::kFloat64;  // A mean of no rows is NaN.
  const int64_t ignored = random.Pick<int64_t>({-100, -100, 0, classes});
  const double share = random.Pick({0.0, 0.2, 0.2, 0.85, 1.0});
  LinearCrossEntropyTensors t = {
      .x = random.Data(Append(leading, in)),
      .weight = random.Weight(classes, in),
      .bias = random.Maybe(random.Parameter({classes})),
      .labels = random.With(
          leading, random.Pick({DType::kInt32, DType::kInt64}),
          [&] { return double(random.Chance(share) ? ignored : random.Between(0, classes - 1)); }),
      .losses = random.Maybe(kAllocate),
      .logits = random.Maybe(kAllocate)};
  if (SizeOf(random.data()) == 2 && random.Chance())
    t.weight = random.Normal({classes, in}, 1 / std::sqrt(double(in + 1)), DType::kFloat32);
  const Reduction reduction = random.Pick({Reduction::kMean, Reduction::kMean, Reduction::kSum});
  const bool is_empty = std::ranges::count(Values(t.labels), double(ignored)) == t.labels.size();
  if (reduction == Reduction::kMean && (random.Chance(0.3) || (has_slopes && is_empty)))
    t.count = random.With({}, DType::kInt64, [&] { return double(random.Between(1, 50)); });
  return {t,
          {.reduction = reduction,
           .ignore_index = ignored,
           .label_smoothing = random.Pick({0.0, 0.0, 0.1, 0.5, 1.0})},
          {.longest_sum = std::max({in, classes, t.labels.size()}), .stages = 2, .degree = 2}};
}

Problem<ApplyDropout> DrawDropout(Random& random) {
  Budget most(random, 2);
  const Shape leading = random.Leading(most(70, 1700));
  return {{.x = random.Data(Append(leading, random.Size(most(70, 1100)))), .seed = random.Seed()},
          {.dropout = Rate(random),
           .training = random.Chance(0.8),
           .dropout_layer = random.Between(0, 3)},
          {1}};
}

// Unless the block has something that excludes it.
void DrawOutputNorm(Random& random, int64_t width, auto& t, auto& options) {
  options.zero_centered = random.Chance(0.25);
  if (t.output_scale || (options.norm != Norm::kNone && !options.normalize_before)) return;
  t.output_norm_scale = random.Maybe(random.Parameter({width}), 0.4);
}

Problem<FeedForward> DrawFeedForward(Random& random) {
  Budget most(random, 3);
  const Shape leading = random.Leading(most(50, 1700));
  const int64_t width = random.Size(most(40, 300)), hidden = random.Size(most(70, 4300));
  FeedForwardOptions options = {
      .activation = AnyActivation(random),
      .dropout_rate = Rate(random),
      .act_dropout_rate = random.Maybe(Rate(random)),
      .mode = random.Pick({DropoutMode::kUpscaleInTrain, DropoutMode::kDownscaleInInfer}),
      .norm = AnyNorm(random),
      .epsilon = kEpsilon,
      .normalize_before = random.Chance(),
      .add_residual = random.Chance(0.8),
      .training = random.Chance(0.7)};
  const double has_norm = options.norm == Norm::kNone ? 0 : 0.7;
  FeedForwardTensors t = {.x = random.Data(Append(leading, width)),
                          .weight1 = random.Weight(hidden, width),
                          .bias1 = random.Maybe(random.Parameter({hidden})),
                          .gate_weight = random.Maybe(random.Weight(hidden, width), 0.4),
                          .weight2 = random.Weight(width, hidden),
                          .bias2 = random.Maybe(random.Parameter({width})),
                          .norm_scale = random.Maybe(random.Parameter({width}), has_norm),
                          .norm_shift = random.Maybe(random.Parameter({width}), has_norm),
                          .seed = random.Seed()};
  if (t.gate_weight) t.gate_bias = random.Maybe(random.Parameter({hidden}));
  t.output_scale = random.Maybe(random.Parameter({width}), 0.25);
  if (!t.gate_weight && random.Chance(0.25)) {
    options.stacked_gate = true;
    t.weight1 = random.Weight(2 * hidden, width);
    t.bias1 = random.Maybe(random.Parameter({2 * hidden}));
  }
  DrawOutputNorm(random, width, t, options);
  const Adapters adapters(random, options);
  adapters.Draw(t.weight1, t.lora_a1, t.lora_b1);
  adapters.Draw(t.gate_weight, t.gate_lora_a, t.gate_lora_b);
  adapters.Draw(t.weight2, t.lora_a2, t.lora_b2);
  return {t,
          options,
          {.longest_sum = std::max({width, hidden, CheckedProduct(leading)}),
           .multiplies_data = t.gate_weight || options.stacked_gate}};
}

// The queries or the keys of a problem: dense, padded or packed.
struct Side {
  Side(Random& random, int64_t samples, int64_t most)
      : batch(samples), positions(random.Size(most)) {
    if (samples > 0 && random.Chance(0.25)) {
      batch = 1;
      offsets = random.Offsets(samples, positions);
    } else if (random.Chance(0.3)) {
      lengths = random.Integers({samples}, 0, positions);
    }
  }
  int64_t batch, positions;
  Tensor lengths, offsets;
};

// True in a few places, or in a long run at either end of each row.
Tensor Hiding(Random& random, const Shape& full, bool inverted = false) {
  const Shape shape = random.Broadcast(full);
  const int64_t style = random.Between(0, 2), keys = std::max<int64_t>(shape[-1], 1);
  int64_t index = 0, cut = 0;
  return random.With(shape, DType::kBool, [&] {
    if (index % keys == 0) cut = random.Between(0, keys);
    const bool before_cut = index++ % keys < cut;
    return (style == 0 ? random.Chance(0.2) : before_cut == (style == 1)) != inverted ? 1.0 : 0.0;
  });
}

Tensor Bias(Random& random, const Shape& full) {
  const Tensor hidden = Hiding(random, full);
  const Tensor bias = random.Parameter(hidden.shape);
  std::vector<double> values = Values(bias);
  const std::vector<double> flags = random.Chance() ? Values(hidden) : std::vector<double>();
  for (size_t i = 0; i < flags.size(); ++i) values[i] = flags[i] != 0 ? -kInfinity : values[i];
  Assign(bias, values);
  return bias;
}

template <class Options>
void DrawCoreOptions(Random& random, int64_t keys, Options& options) {
  options.scale = random.Maybe(0.25, 0.2);
  options.causal = random.Chance(0.3);
  options.alignment = random.Pick({Alignment::kStart, Alignment::kEnd});
  options.window_left = random.Maybe(random.Between(0, keys), 0.25);
  options.window_right = random.Maybe(random.Between(0, keys), 0.25);
  options.quiet_softmax = random.Chance(0.25);
  options.dropout = Rate(random);
  options.training = random.Chance();
}

// `table` has its buckets on its last axis but one.
void DrawRelativeTables(Random& random, const Shape& table, int64_t positions, auto& t) {
  if (!random.Chance(0.25)) return;
  t.relative_buckets = random.Integers({2 * random.Between(0, positions) + 1}, 0, table[-2] - 1);
  t.relative_keys = random.Maybe(random.Parameter(table), 0.8);
  t.relative_queries = random.Maybe(random.Parameter(table), t.relative_keys ? 0.8 : 1);
}

Problem<Attention> DrawAttention(Random& random) {
  const bool lengthy = random.Chance(0.4), decodes = lengthy && random.Chance(0.3);
  const int64_t samples = random.Size(lengthy ? 2 : 5);
  const int64_t key_heads = random.Between(1, 2),
                heads = key_heads * random.Between(1, lengthy ? 2 : 3);
  const int64_t head_dim =
      decodes ? 16 * random.Between(1, 5) : random.Size(Most(random, lengthy ? 20 : 300));
  const int64_t value_dim =
      random.Chance() ? head_dim : random.Size(Most(random, lengthy ? 20 : 300));
  const Side queries(random, samples, decodes ? 6 : Most(random, lengthy ? 600 : 40));
  const Side keys(random, samples, decodes ? 1200 : Most(random, lengthy ? 600 : 40));
  const Shape pairs = {queries.batch, heads, queries.positions, keys.positions};
  Problem<Attention> problem = {
      {.query = random.Data({queries.batch, heads, queries.positions, head_dim}),
       .key = random.Data({keys.batch, key_heads, keys.positions, head_dim}),
       .value = random.Data({keys.batch, key_heads, keys.positions, value_dim}),
       .hide_keys = random.Maybe(Hiding(random, {keys.batch, keys.positions}), 0.25),
       .key_bias = random.Maybe(Bias(random, {keys.batch, keys.positions}), 0.15),
       .hide_pairs = random.Maybe(Hiding(random, pairs), 0.15),
       .keep_pairs = random.Maybe(Hiding(random, pairs, true), 0.15),
       .bias = random.Maybe(Bias(random, pairs), 0.35),
       .query_lengths = queries.lengths,
       .key_lengths = keys.lengths,
       .query_offsets = queries.offsets,
       .key_offsets = keys.offsets,
       .seed = random.Seed(),
       .weights = random.Maybe(kAllocate, 0.25),
       .mean_weights = random.Maybe(kAllocate, 0.25)},
      {},
      {.longest_sum =
           std::max({head_dim, value_dim, keys.positions, samples * heads * queries.positions}),
       .stages = 2,  // Backward reads the rounded y.
       .degree = 1,
       .spreads_nan = true}};
  DrawCoreOptions(random, keys.positions, problem.options);
  DrawRelativeTables(random, {heads, random.Between(1, 12), head_dim}, keys.positions,
                     problem.tensors);
  return problem;
}

// The two halves of a head get angles of their own, which the formula allows.
Tensor Angles(Random& random, int64_t batch, int64_t tokens, int64_t head_dim) {
  return random.With({random.Pick({batch, int64_t{1}}), tokens, head_dim},
                     random.Pick({random.data(), AccumulatorOf(random.data())}),
                     [&] { return double(random.Between(-64, 64)) / 64; });
}

Tensor PositionBias(Random& random, int64_t heads, int64_t tokens, const Tensor& offsets) {
  int64_t longest = offsets ? random.Between(0, 2) : tokens;
  for (int64_t i = 1; offsets && i < offsets.size(); ++i)
    longest = std::max(longest, IndexAt(offsets, i) - IndexAt(offsets, i - 1));
  return random.Parameter({heads, longest, longest});
}

void DrawPositions(Random& random, const Side& queries, Problem<MultiHeadAttention>& problem) {
  MultiHeadAttentionTensors& t = problem.tensors;
  const int64_t head_dim = problem.options.head_dim.value_or(0);
  t.query_norm_scale = random.Maybe(random.Parameter({head_dim}), 0.3);
  t.key_norm_scale = random.Maybe(random.Parameter({head_dim}), 0.3);
  problem.options.rotary_dim = random.Maybe(random.Between(1, head_dim), 0.3);
  const int64_t rotated = problem.options.rotary_dim.value_or(head_dim);
  if (rotated % 2 == 0 && random.Chance(0.7)) {
    t.rotary_cos = Angles(random, queries.batch, queries.positions, rotated);
    t.rotary_sin = Angles(random, queries.batch, queries.positions, rotated);
  }
  if (t.key_cache || random.Chance()) return;
  t.position_bias =
      PositionBias(random, problem.options.n_heads, queries.positions, queries.offsets);
  t.score_bias = {};
  if (queries.offsets)
    t.hide_keys = t.key_score_bias = t.hide_pairs = t.keep_pairs = t.weights = t.mean_weights = {};
}

Problem<MultiHeadAttention> DrawMultiHeadAttention(Random& random) {
  const int64_t samples = random.Size(4), key_heads = random.Between(1, 2);
  const int64_t heads = key_heads * random.Between(1, 2),
                head_dim = random.Size(Most(random, 20), 1);
  const int64_t value_dim = random.Size(Most(random, 20), 1),
                width = random.Size(Most(random, 40), 1);
  const bool cross = random.Chance(), stacked = random.Chance(),
             own_value = cross && random.Chance();
  const Side queries(random, samples, Most(random, 40));
  const Side keys = cross ? Side(random, samples, Most(random, 40)) : queries;
  const int64_t key_input = cross && !stacked ? random.Size(Most(random, 30)) : width;
  const int64_t value_input = own_value && !stacked ? random.Size(Most(random, 30)) : key_input;
  const std::array widths = {heads * head_dim, key_heads * head_dim, key_heads * value_dim};

  Problem<MultiHeadAttention> problem = {
      .conditioning = {.longest_sum = 160, .stages = 4, .degree = 3, .spreads_nan = true}};
  auto& [t, options, conditioning] = problem;
  options = {.d_model = width,
             .n_heads = heads,
             .n_key_heads = key_heads,
             .head_dim = head_dim,
             .value_dim = value_dim,
             .output_dropout = Rate(random),
             .add_residual = random.Chance(),
             .norm = AnyNorm(random),
             .epsilon = kEpsilon,
             .normalize_before = random.Chance()};
  DrawCoreOptions(random, keys.positions, options);
  t.query = random.Data({queries.batch, queries.positions, width});
  if (queries.batch == 1 && random.Chance()) t.query = t.query.Select(0, 0);
  t.query_lengths = queries.lengths, t.query_offsets = queries.offsets;
  if (cross) {
    t.key = random.Data({keys.batch, keys.positions, key_input});
    t.key_lengths = keys.lengths, t.key_offsets = keys.offsets;
  }
  if (own_value) t.value = random.Data({keys.batch, keys.positions, value_input});
  if (stacked) {
    t.qkv_weight = random.Weight(widths[0] + widths[1] + widths[2], width);
    t.qkv_bias = random.Maybe(random.Parameter({t.qkv_weight.shape[0]}));
  } else {
    t.query_weight = random.Weight(widths[0], width);
    t.key_weight = random.Weight(widths[1], key_input);
    t.value_weight = random.Weight(widths[2], value_input);
    t.query_bias = random.Maybe(random.Parameter({widths[0]}));
    t.value_bias = random.Maybe(random.Parameter({widths[2]}));
    // Its gradient mostly cancels to 0, which leaves 16-bit data nothing to compare errors with.
    if (SizeOf(random.data()) > 2) t.key_bias = random.Maybe(random.Parameter({widths[1]}));
  }
  t.output_weight = random.Weight(width, heads * value_dim);
  t.output_bias = random.Maybe(random.Parameter({width}));
  if (options.norm != Norm::kNone) {
    t.norm_scale = random.Maybe(random.Parameter({width}));
    t.norm_shift = random.Maybe(random.Parameter({width}));
  }
  Shape per_key = {keys.batch, keys.positions};
  if (random.Chance(0.35)) {
    const int64_t cached = random.Size(Most(random, 30));
    per_key = {samples, keys.positions + cached};
    t.key_cache = random.Normal({samples, key_heads, per_key[1], head_dim});
    t.value_cache = random.Normal({samples, key_heads, per_key[1], value_dim});
    t.cache_lengths = random.Integers({samples}, 0, cached);
    t.next_key_cache = t.next_value_cache = t.next_cache_lengths = kAllocate;
  }
  const Shape pairs = {queries.batch, heads, queries.positions, per_key[1]};
  t.hide_keys = random.Maybe(Hiding(random, per_key), 0.25);
  t.key_score_bias = random.Maybe(Bias(random, per_key), 0.15);
  t.hide_pairs = random.Maybe(Hiding(random, pairs), 0.2);
  t.keep_pairs = random.Maybe(Hiding(random, pairs, true), 0.1);
  t.score_bias = random.Maybe(Bias(random, pairs), 0.25);
  t.seed = random.Seed();
  t.weights = random.Maybe(kAllocate, 0.2);
  t.mean_weights = random.Maybe(kAllocate, 0.2);
  t.output_scale = random.Maybe(random.Parameter({width}), 0.2);
  if (!cross) DrawPositions(random, queries, problem);
  DrawOutputNorm(random, width, t, options);
  if (!t.key_cache)
    DrawRelativeTables(random, {random.Between(1, 12), widths[0]}, keys.positions, t);
  const Adapters adapters(random, options);
  adapters.Draw(t.query_weight, t.query_lora_a, t.query_lora_b);
  adapters.Draw(t.key_weight, t.key_lora_a, t.key_lora_b);
  adapters.Draw(t.value_weight, t.value_lora_a, t.value_lora_b);
  adapters.Draw(t.qkv_weight, t.qkv_lora_a, t.qkv_lora_b);
  adapters.Draw(t.output_weight, t.output_lora_a, t.output_lora_b);
  return problem;
}

// A recurrent problem's sizes, and the options that every kind of cell has.
template <class Op>
struct RecurrentDraw : Problem<Op> {
  RecurrentDraw(Random& random, std::initializer_list<RecurrentNorm> norms)
      : Problem<Op>{}, random(random), most(random, 3) {
    if (random.data() != DType::kFloat64 && steps < 10 && hidden + input < 40 && random.Chance(0.1))
      batch = random.Between(128, 300);  // Backward takes such a batch in bands.
    this->options = {
        .state_size = hidden,
        .num_layers = hidden > 100 ? 1 : random.Pick<int64_t>({1, 1, 2, 3, 4}),
        .bidirectional = directions == 2,
        .reverse = directions == 1 && random.Chance(0.3),
        .p = Rate(random),
        .recurrent_dropout = random.Pick({0.0, 0.0, 0.2}),
        .training = random.Chance(0.7),
        .norm = random.Pick(norms),
        .epsilon = 1,  // Errors come round again at every step, so no norm may magnify them.
        .low_memory = random.Chance(0.3),
        .packing = random.Pick({Packing::kBySample, Packing::kByStep})};
  }

  int64_t units() const { return this->options.num_layers * directions; }
  bool normed() const { return this->options.norm != RecurrentNorm::kNone; }
  TensorList Weights(int64_t out, int64_t in) {
    return random.List(units(), [&](int64_t) { return random.Weight(out, in); });
  }
  TensorList Vectors(bool used, int64_t size) {
    if (!used) return {};
    return random.MaybeList(units(), [&](int64_t) { return random.Normal({size}, 0.5); });
  }

  // Returns the number of tokens.
  int64_t DrawPackedLengths() {
    const Tensor lengths = this->tensors.packed_lengths = random.Integers({batch}, 0, steps);
    std::vector<double> values = Values(lengths);
    if (this->options.packing == Packing::kByStep) std::ranges::sort(values, std::greater());
    Assign(lengths, values);
    return static_cast<int64_t>(std::accumulate(values.begin(), values.end(), 0.0));
  }

  // The tensors that every kind has.
  Problem<Op> WithTensors(int64_t gates, int64_t output) {
    auto& t = this->tensors;
    const Shape leading = random.Chance(0.25) ? Shape{1, DrawPackedLengths()} : Shape{steps, batch};
    const bool each = this->options.norm == RecurrentNorm::kEachProduct;
    t.x = random.Data(Append(leading, input));
    t.hx = random.Maybe(random.Parameter({units(), batch, output}));
    t.weight_ih = random.List(units(), [&](int64_t unit) {
      return random.Weight(gates, unit < directions ? input : directions * output);
    });
    t.weight_hh = Weights(gates, output);
    t.bias_ih = Vectors(true, gates);
    t.bias_hh = Vectors(true, gates);
    t.gate_norm_scale = Vectors(normed(), gates);
    t.gate_norm_shift = Vectors(normed(), gates);
    t.recurrent_norm_scale = Vectors(each, gates);
    t.recurrent_norm_shift = Vectors(each, gates);
    if (!t.packed_lengths) t.lengths = random.Maybe(random.Integers({batch}, 0, steps));
    t.resets =
        random.Maybe(random.Flags(leading, 0.2, random.Pick({DType::kBool, random.data()})), 0.4);
    t.seed = random.Seed();
    t.hy = random.Maybe(kAllocate, 0.7);
    return {
        t, this->options, {.longest_sum = std::max({gates, input, steps * batch}), .degree = 1}};
  }

  Random& random;
  Budget most;
  int64_t steps = random.Size(most(9, 130)), batch = random.Size(most(10, 130));
  int64_t hidden = random.Size(most(20, 270), 1), input = random.Size(most(20, 270));
  int64_t directions = random.Between(1, 2);
};

Problem<Lstm> DrawLstm(Random& random) {
  using enum RecurrentNorm;
  RecurrentDraw<Lstm> draw(random, {kNone, kNone, kEachProduct, kSummedGates});
  auto& [t, options, _] = static_cast<Problem<Lstm>&>(draw);
  const int64_t hidden = draw.hidden;
  options.projection_size = random.Maybe(random.Size(hidden, 1), 0.3);
  if (random.Chance(0.3)) options.lstm_state_clip_min = -0.375, options.lstm_state_clip_max = 0.625;
  if (options.projection_size) t.weight_hr = draw.Weights(options.output_size(), hidden);
  t.cx = random.Maybe(random.Parameter({draw.units(), draw.batch, hidden}));
  t.cell_norm_scale = draw.Vectors(draw.normed(), hidden);
  t.cell_norm_shift = draw.Vectors(draw.normed(), hidden);
  t.cy = random.Maybe(kAllocate, 0.7);
  t.cells = random.Maybe(kAllocate, 0.3);
  return draw.WithTensors(4 * hidden, options.output_size());
}

Problem<Gru> DrawGru(Random& random) {
  using enum RecurrentNorm;
  RecurrentDraw<Gru> draw(random, {kNone, kNone, kEachProduct});
  draw.options.reset_before = random.Chance();
  return draw.WithTensors(3 * draw.hidden, draw.hidden);
}

Problem<Rnn> DrawRnn(Random& random) {
  using enum RecurrentNorm;
  RecurrentDraw<Rnn> draw(random, {kNone, kNone, kEachProduct, kSummedGates});
  draw.options.nonlinearity = random.Pick({Nonlinearity::kTanh, Nonlinearity::kRelu});
  return draw.WithTensors(draw.hidden, draw.hidden);
}

// The sizes of a linear recurrence, and the tensors that both rules have.
struct ScanDraw {
  explicit ScanDraw(Random& random) : random(random), most(random, 3) {}

  Tensor Uniform(const Shape& shape, double low, double high) const {
    return random.With(shape, random.Pick({random.data(), AccumulatorOf(random.data())}),
                       [&] { return low + (high - low) * double(random.Between(0, 128)) / 128; });
  }
  Tensor Keys() const {
    return random.Normal({batch, steps, groups, size}, 0.7 / std::sqrt(double(size + 1)));
  }
  // `state` lacks its first axis.
  Conditioning Finish(auto& t, Shape state) const {
    int64_t samples = batch;
    if (batch == 1 && random.Chance()) {
      const std::vector<double> offsets =
          Values(random.Offsets(samples = random.Between(1, 4), steps));
      t.packed_lengths =
          random.With({samples}, random.Pick({DType::kInt32, DType::kInt64}),
                      [&, i = 0]() mutable { return ++i, offsets[i] - offsets[i - 1]; });
    } else {
      t.lengths = random.Maybe(random.Integers({batch}, 0, steps), 0.4);
    }
    state.insert(0, samples);
    t.state = random.Maybe(random.Parameter(state));
    t.resets = random.Maybe(random.Flags({batch, steps}, random.Pick({0.01, 0.2})), 0.4);
    t.next_state = random.Maybe(kAllocate, 0.7);
    return {.longest_sum = std::max({size, heads * width, batch * steps * (width + 1)}),
            .degree = 1,
            .spreads_nan = true};
  }

  Random& random;
  Budget most;
  int64_t batch = random.Size(3), steps = random.Size(most(9, 110)), groups = random.Between(1, 2);
  int64_t heads = groups * random.Between(1, 3);
  int64_t width = random.Size(most(9, 140)), size = random.Size(most(9, 70));
};

Problem<SelectiveScan> DrawSelectiveScan(Random& random) {
  ScanDraw d(random);
  if (d.width > 0 && random.Chance(0.4)) d.heads = d.groups * std::exchange(d.width, 1);
  const Shape rows = {d.batch, d.steps, d.heads * d.width};
  const SelectiveScanOptions options = {.softplus = random.Chance(0.7),
                                        .dt_min = random.Maybe(0.301, 0.2),
                                        .dt_max = random.Maybe(0.903, 0.2)};
  SelectiveScanTensors t = {
      .x = random.Data(rows),
      .dt = d.Uniform({d.batch, d.steps, d.heads}, options.softplus ? -4 : 0, 2),
      .a = d.Uniform({d.heads, random.Pick<int64_t>({1, d.size})}, random.Pick({-0.5, -4.0, -64.0}),
                     -0.0625),
      .b = d.Keys(),
      .c = d.Keys(),
      .d = random.Maybe(random.Parameter({d.heads})),
      .dt_bias = random.Maybe(d.Uniform({d.heads}, 0, 0.5)),
      .z = random.Maybe(random.Data(rows))};
  const Conditioning conditioning = d.Finish(t, {d.size, rows[2]});
  return {t, options, conditioning};
}

Problem<GatedDeltaRule> DrawGatedDeltaRule(Random& random) {
  const ScanDraw d(random);
  const Shape by_head = {d.batch, d.steps, d.heads};
  GatedDeltaRuleTensors t = {.query = d.Keys(),
                             .key = d.Keys(),
                             .value = random.Data(Append(by_head, d.width)),
                             .g = d.Uniform(by_head, random.Pick({-0.125, -2.0, -128.0}), 0),
                             .beta = d.Uniform(by_head, 0, 1)};
  const Conditioning conditioning = d.Finish(t, {d.heads, d.size, d.width});
  return {t,
          {.scale = random.Maybe(0.75), .normalize = random.Chance(), .epsilon = kEpsilon},
          conditioning};
}

Problem<Conv1d> DrawConv1d(Random& random) {
  Budget most(random, 4);
  const bool depthwise = random.Chance(0.35);
  Conv1dOptions options = {.kernel_size = random.Size(most(5, 40), 1),
                           .stride = random.Pick<int64_t>({1, 1, 1, 2, 5}),
                           .dilation = random.Pick<int64_t>({1, 1, 1, 2, 3}),
                           .causal = random.Chance(0.4),
                           .activation = AnyActivation(random),
                           .channels_first = random.Chance()};
  const int64_t batch = random.Size(3), reach = (options.kernel_size - 1) * options.dilation;
  int64_t steps = random.Size(most(30, 700)), in = random.Size(most(9, 200)),
          out = random.Size(most(20, 150));
  options.groups = depthwise ? std::max<int64_t>(in, 1) : random.Pick<int64_t>({1, 1, 2, 3});
  if (depthwise) in = out = 1;
  if (!options.causal) {
    options.padding = random.Between(0, reach + 1);
    options.padding_end = random.Maybe(random.Between(0, 3), 0.3);
    steps += std::max<int64_t>(
        0, reach + 1 - options.padding - options.padding_end.value_or(options.padding));
  }
  const auto signal = [&](int64_t length) {
    const int64_t channels = in * options.groups;
    return random.Data(options.channels_first ? Shape{batch, channels, length}
                                              : Shape{batch, length, channels});
  };
  Conv1dTensors t = {.x = signal(steps),
                     .weight = random.Weight(out * options.groups, in * options.kernel_size),
                     .bias = random.Maybe(random.Parameter({out * options.groups}))};
  if (options.causal && options.stride == 1 && random.Chance(0.7)) {
    t.history = signal(reach + random.Between(0, 2));
    t.next_history = random.Maybe(kAllocate, 0.7);
  }
  return {t,
          options,
          {.longest_sum =
               std::max(std::max(in, out) * options.kernel_size, batch * (steps + 2 * reach))}};
}

Problem<Experts> DrawExperts(Random& random) {
  Budget most(random, 3);
  const Shape leading = random.Leading(most(20, 900));
  const int64_t width = random.Size(most(30, 200)), hidden = random.Size(most(30, 600));
  const ExpertsOptions options = {.num_experts = random.Between(1, 5),
                                  .activation = AnyActivation(random),
                                  .gated = random.Chance(0.7)};
  const int64_t experts = options.num_experts, rows = experts * (options.gated ? 2 : 1) * hidden;
  const Shape choices = Append(leading, random.Between(0, 3));
  return {
      {.x = random.Data(Append(leading, width)),
       .chosen = random.Integers(choices, 0, random.Pick<int64_t>({0, experts - 1, experts})),
       .scores = random.Parameter(choices),
       .weight1 = random.Weight(rows, width),
       .bias1 = random.Maybe(random.Parameter({rows})),
       .weight2 = random.Weight(experts * width, hidden),
       .bias2 = random.Maybe(random.Parameter({experts * width}))},
      options,
      {.longest_sum = std::max({width, hidden, CheckedProduct(choices)}), .multiplies_data = true}};
}

Problem<Encoder> DrawEncoder(Random& random) {
  const int64_t layers = random.Between(1, 2), key_heads = random.Between(1, 2);
  const int64_t heads = key_heads * random.Between(1, 2), head_dim = random.Between(2, 9);
  const int64_t width = heads * head_dim, hidden = random.Size(Most(random, 40)), vocabulary = 11;
  const int64_t samples = random.Between(1, 4), tokens = random.Size(Most(random, 30));
  const bool packed = random.Chance();
  const Shape ids = packed ? Shape{tokens} : Shape{samples, tokens};
  EncoderOptions options = {.num_layers = layers,
                            .d_model = width,
                            .n_heads = heads,
                            .n_key_heads = key_heads,
                            .causal = random.Chance(0.3),
                            .window_left = random.Maybe<int64_t>(3, 0.3),
                            .window_right = random.Maybe<int64_t>(2, 0.3),
                            .activation = Smooth(random),
                            .norm = random.Pick({Norm::kLayer, Norm::kRms}),
                            .epsilon = 1,
                            .normalize_before = random.Chance(),
                            .stack_norm = random.Chance(),
                            .dropout = random.Pick({0.0, 0.2}),
                            .attention_dropout = random.Pick({0.0, 0.2}),
                            .act_dropout = random.Pick({0.0, 0.2}),
                            .training = random.Chance()};
  const auto weights = [&](int64_t out, int64_t in) {
    return random.List(layers, [&](int64_t) { return random.Weight(out, in); });
  };
  const auto vectors = [&](int64_t size) {
    return random.MaybeList(layers, [&](int64_t) { return random.Normal({size}, 0.5); });
  };
  const int64_t embeddings = random.Between(1, 3);
  EncoderTensors t = {
      .ids =
          random.List(embeddings, [&](int64_t) { return random.Integers(ids, 0, vocabulary - 1); }),
      .tables =
          random.List(embeddings, [&](int64_t) { return random.Normal({vocabulary, width}, 0.5); }),
      .token_offsets = packed ? random.Offsets(samples, tokens) : Tensor(),
      .hide_keys = random.Maybe(random.Flags(ids, 0.2), 0.3),
      .stack_norm_scale = random.Maybe(random.Parameter({width}), options.stack_norm ? 0.7 : 0),
      .stack_norm_shift = random.Maybe(random.Parameter({width}), options.stack_norm ? 0.7 : 0),
      .query_weight = weights(width, width),
      .key_weight = weights(key_heads * head_dim, width),
      .value_weight = weights(key_heads * head_dim, width),
      .output_weight = weights(width, width),
      .query_bias = vectors(width),
      .key_bias = SizeOf(random.data()) > 2 ? vectors(key_heads * head_dim) : TensorList(),
      .value_bias = vectors(key_heads * head_dim),
      .output_bias = vectors(width),
      .attention_norm_scale = vectors(width),
      .attention_norm_shift = vectors(width),
      .weight1 = weights(hidden, width),
      .bias1 = vectors(hidden),
      .weight2 = weights(width, hidden),
      .bias2 = vectors(width),
      .feed_forward_norm_scale = vectors(width),
      .feed_forward_norm_shift = vectors(width),
      .seed = random.Seed()};
  if (random.Chance()) t.gate_weight = weights(hidden, width), t.gate_bias = vectors(hidden);
  if (t.gate_weight.empty() && random.Chance()) {
    options.stacked_gate = true;
    t.weight1 = weights(2 * hidden, width), t.bias1 = vectors(2 * hidden);
  }
  if (random.Chance(0.3)) {
    t.qkv_weight = weights(width + 2 * key_heads * head_dim, width);
    t.qkv_bias = SizeOf(random.data()) > 2 ? vectors(t.qkv_weight[0].shape[0]) : TensorList();
    t.query_weight = t.key_weight = t.value_weight = t.query_bias = t.key_bias = t.value_bias = {};
  }
  if (head_dim % 2 == 0 && random.Chance()) {
    const auto angles = [&](int64_t) {
      return Angles(random, packed ? 1 : samples, tokens, head_dim);
    };
    t.rotary_cos = random.List(layers, angles), t.rotary_sin = random.List(layers, angles);
  }
  if (!(packed && t.hide_keys) && random.Chance(0.3))
    t.position_bias = PositionBias(random, heads, tokens, t.token_offsets);
  options.global_every = random.Maybe<int64_t>(random.Between(1, 2), 0.4);
  options.embedding_norm = options.normalize_before && random.Chance();
  return {t,
          options,
          {.longest_sum = 120,
           .stages = static_cast<int>(1 + 5 * layers),
           .degree = 3,
           .spreads_nan = true}};
}

}  // namespace

std::vector<Subject> Subjects() {
  return {{"Embedding", Erase(DrawEmbedding), 200},
          {"LayerNorm", Erase(DrawLayerNorm), 300},
          {"Linear", Erase(DrawLinear), 400},
          {"DeepLinear", Erase(DrawDeepLinear), 60},
          {"LinearCrossEntropy", Erase(DrawLinearCrossEntropy), 200},
          {"Dropout", Erase(DrawDropout), 100},
          {"FeedForward", Erase(DrawFeedForward), 300},
          {"Attention", Erase(DrawAttention), 400},
          {"MultiHeadAttention", Erase(DrawMultiHeadAttention), 400},
          {"Lstm", Erase(DrawLstm), 400},
          {"Gru", Erase(DrawGru), 300},
          {"Rnn", Erase(DrawRnn), 200},
          {"SelectiveScan", Erase(DrawSelectiveScan), 150},
          {"GatedDeltaRule", Erase(DrawGatedDeltaRule), 100},
          {"Conv1d", Erase(DrawConv1d), 200},
          {"Experts", Erase(DrawExperts), 80},
          {"Encoder", Erase(DrawEncoder), 100}};
}

DType DTypeFor(int seed) {
  constexpr std::array kDTypes = {DType::kFloat32, DType::kBFloat16, DType::kFloat32,
                                  DType::kFloat16};
  return kDTypes[seed % kDTypes.size()];
}

std::string Summary(const ErasedProblem& problem, uint64_t seed) {
  std::string text = Concat("seed ", seed, problem.hostility, ":");
  for (const Argument& argument : Arguments(*problem.forward, problem.tensors.get())) {
    if (argument.entry > 0) continue;
    text += Concat(' ', argument.slot->name, '=', argument.tensor);
    const Shape stored = Stored(argument.tensor).shape;
    if (stored != argument.tensor.shape) text += Concat(" from ", stored);
  }
  for (const detail::Option& option : problem.forward->options) {
    std::visit(
        [&]<class Value>(Value value) {
          if constexpr (std::is_arithmetic_v<Value>) text += Concat(' ', option.name, '=', value);
        },
        option.get(problem.options.get()));
  }
  return text;
}

std::vector<Argument> Arguments(const detail::Description& description, const void* tensors) {
  std::vector<Argument> arguments;
  for (const detail::Slot& slot : description.slots) {
    const TensorList entries = slot.In(tensors);
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      if (entries[entry])
        arguments.push_back({&slot, entry, entries[entry], slot.EntryName(entry)});
    }
  }
  return arguments;
}

}  // namespace seqfuse::test
