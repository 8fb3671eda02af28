// What only a GPU does, and sizes at which its kernels change course that random problems miss.
#include "support/gpu.h"

#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "support/expect_error.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

class OnGpu : public testing::Test {
 protected:
  void SetUp() override { SEQFUSE_SKIP_WITHOUT_GPU(); }

  Tensor Output(const Shape& shape) { return random.Poisoned(shape, random.data()); }
  Tensor Zeros(const Shape& shape) {
    return random.With(shape, random.data(), [] { return 0.0; });
  }
  std::list<Array> integers;
  Array& Integers(const std::vector<double>& values) {
    return integers.emplace_back(FromValues({std::ssize(values)}, values, DType::kInt64));
  }
  static void ExpectFault(FunctionRef<void()> call, const std::string& message) {
    ExpectError(call, message, ErrorCode::kOutOfRange);
    Handle().check();  // It has been cleared.
  }
  static bool AllNan(const Tensor& tensor) {
    return std::ranges::all_of(Values(tensor), [](double value) { return std::isnan(value); });
  }

  // Runs the call on the CPU and then on the GPU. Returns the largest difference in these outputs,
  // relative to the largest value of each.
  template <class Op>
  static double Difference(const typename Op::Tensors& t, const typename Op::Options& options,
                           std::initializer_list<Tensor> outputs) {
    Op::Call(t, options);
    std::vector<std::vector<double>> expected;
    for (const Tensor& output : outputs) {
      expected.push_back(Values(output));
      Assign(output, std::vector<double>(output.size(), NAN));
    }
    RunOnGpu<Op>(t, options, 1);
    double worst = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      const std::vector<double> actual = Values(outputs.begin()[i]);
      double scale = 1;
      for (const double value : expected[i]) scale = std::max(scale, std::abs(value));
      for (size_t at = 0; at < actual.size(); ++at) {
        const double error = std::abs(actual[at] - expected[i][at]) / scale;
        worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
      }
    }
    return worst;
  }

  Random random{1, DType::kFloat32};
};

// Needs no GPU: nothing is loaded.
TEST(Unproven, RunsOnlyWhenForced) {
  if (LayerNorm::description().gpu_kernels.front().RunByDefault())
    GTEST_SKIP() << "it is proven or forced";
  const Tensor x(nullptr, DType::kFloat32, {2, 2}, {}, kGpu);
  ExpectError([&] { LayerNorm::Make({.x = x, .y = x}); },
              "cuda refused: it has not been tested on a GPU", ErrorCode::kUnimplemented);
}

TEST_F(OnGpu, CallAllocatesOnTheDevice) {
  const std::vector<float> values = {40000, 40001, 40002, 40003};
  const Array x(DType::kFloat32, {4}, kGpu);
  Gpu::Get().Transfer(values.data(), x.data, 16);
  const int index = LayerNorm::active_implementation_indices(DeviceType::kCuda).at(0);
  EXPECT_EQ(index, LayerNorm::active_implementation_indices().back() + 1);
  const auto result = LayerNorm::Call({}, {.implementation_index = index}, {.x = x});
  ASSERT_EQ(result.y.device, kGpu);
  std::vector<float> y(4);
  Gpu::Get().Transfer(result.y.data, y.data(), 16);
  for (int i = 0; i < 4; ++i) EXPECT_NEAR(y[i], (i - 1.5) / std::sqrt(1.25 + 1e-5), 1e-6);
}

TEST_F(OnGpu, AThreadWithNoDeviceIsLeftWithNone) {
  std::thread([] {
    const Gpu& gpu = Gpu::Get();
    Handle().check();
    const int previous = gpu.Select(0);
    EXPECT_LT(previous, 0);
    Handle().check();
    EXPECT_EQ(gpu.Select(0), 0);
    gpu.Reselect(previous);
  }).join();
}

// cuBLASLt may refuse a bias for few rows, and the second product of a size takes the first's
// kernel.
TEST_F(OnGpu, EachProductAddsItsOwnBias) {
  for (const int64_t rows : {1, 2, 3, 4, 40}) {
    for (const int64_t columns : {1, 16, 16}) {
      const LinearTensors t = {.x = random.Normal({rows, 16}),
                               .weight = random.Weight(columns, 16),
                               .bias = random.Normal({columns}),
                               .y = Output({rows, columns})};
      EXPECT_LT(Difference<Linear>(t, {}, {t.y}), 1e-5) << rows << " by " << columns;
    }
  }
  // These two are of one kind, in one call.
  const FeedForwardTensors t = {.x = random.Normal({40, 16}),
                                .weight1 = random.Weight(16, 16),
                                .bias1 = random.Normal({16}),
                                .weight2 = random.Weight(16, 16),
                                .bias2 = random.Normal({16}),
                                .y = Output({40, 16})};
  EXPECT_LT(Difference<FeedForward>(t, {}, {t.y}), 1e-5);
}

TEST_F(OnGpu, TheCpuRefusesItsSavedState) {
  const LstmOptions options = {.state_size = 3};
  const FlatLstmWeights weights(random.Normal({FlatLstmWeights::size(2, options)}), 2, options);
  const auto forward = Lstm::Call({}, {.save_for_backward = true},
                                  weights.with({.x = random.Normal({4, 1, 2})}), options);
  const auto backward = [&] {
    LstmBackward::Call({forward, {.x = kAllocate, .y = forward.y}}, options);
  };
  backward();
  RunOnGpu<Lstm>(forward, options);
  ExpectError(backward, "the saved state is from another plan");
}

TEST_F(OnGpu, ABadIndexGivesANanRowAndAFault) {
  const Tensor table = random.Normal({10, 5}), y = Zeros({2, 5}), grad = Output({10, 5});
  const std::vector<double> row = Values(table.Select(0, 3));
  for (const double bad : {10.0, -1.0, 0x1p40}) {
    const Array indices = Integers({3, bad});
    const std::string message =
        Concat("indices must be from 0 to 9, got ", int64_t(bad), " at position [1]");
    for (const std::optional<double> max_norm : {std::optional<double>(), std::optional(0.01)}) {
      ExpectFault([&] { RunOnGpu<Embedding>({indices, table, y}, {.max_norm = max_norm}); },
                  message);
      EXPECT_EQ(Values(y.Select(0, 0)), row);  // Nor has max_norm changed the table.
      EXPECT_TRUE(AllNan(y.Select(0, 1)));
    }
    ExpectFault(
        [&] { RunOnGpu<EmbeddingBackward>({{.indices = indices}, {.weight = grad, .y = y}}); },
        message);
  }
  RunOnGpu<Embedding>({Integers({3, 9}), table, y});
  EXPECT_EQ(Values(y.Select(0, 1)), Values(table.Select(0, 9)));
}

TEST_F(OnGpu, BadLengthsAndOffsetsGiveNanAndAFault) {
  const Tensor x = random.Normal({1, 2, 5, 8});
  const auto expect = [&](AttentionTensors t, const std::string& message) {
    t.query = t.key = t.value = x, t.y = Zeros(x.shape);
    ExpectFault([&] { RunOnGpu<Attention>(t); }, message);
    EXPECT_TRUE(AllNan(t.y)) << message;
  };
  expect({.query_lengths = Integers({6})},
         "query_lengths must be from 0 to 5, got 6 at position [0]");
  expect({.key_lengths = Integers({-1})}, "key_lengths must be from 0 to 5, got -1");
  const Array good = Integers({0, 2, 2, 5});
  expect({.query_offsets = Integers({0, 3, 2, 5}), .key_offsets = good}, "got 2 at position [2]");
  expect({.query_offsets = good, .key_offsets = Integers({0, 1, 2, 4})}, "from 5 to 5, got 4");
  expect({.query_offsets = Integers({1, 2, 2, 5}), .key_offsets = good}, "from 0 to 0, got 1");

  const Tensor weight = random.Weight(8, 2), y = Zeros({3, 1, 2});
  LstmTensors t = {
      .x = random.Normal({3, 1, 2}), .weight_ih = {&weight, 1}, .weight_hh = {&weight, 1}, .y = y};
  const Array lengths = Integers({4}), resets = FromValues({3, 1}, {0, 2, 0});
  t.lengths = lengths;
  ExpectFault([&] { RunOnGpu<Lstm>(t, {.state_size = 2}); }, "lengths must be from 0 to 3, got 4");
  EXPECT_TRUE(AllNan(y));
  t.lengths = {}, t.resets = resets;
  ExpectFault([&] { RunOnGpu<Lstm>(t, {.state_size = 2}); }, "resets must be from 0 to 1, got 2");
}

TEST_F(OnGpu, ACacheIsUpdatedInPlaceUntilItIsFull) {
  const Tensor keys = Zeros({1, 1, 3, 4}), values = Zeros({1, 1, 3, 4});
  const Array lengths = Integers({0});
  const MultiHeadAttentionTensors t = {.query = random.Normal({1, 2, 4}),
                                       .qkv_weight = random.Weight(12, 4),
                                       .output_weight = random.Weight(4, 4),
                                       .key_cache = keys,
                                       .value_cache = values,
                                       .cache_lengths = lengths,
                                       .y = Zeros({1, 2, 4}),
                                       .next_key_cache = keys,
                                       .next_value_cache = values,
                                       .next_cache_lengths = lengths};
  const auto decode = [&] { RunOnGpu<MultiHeadAttention>(t, {.d_model = 4, .n_heads = 1}); };
  decode();
  EXPECT_EQ(Values(lengths), std::vector{2.0});
  const std::vector<double> cached = Values(keys);
  EXPECT_NE(cached[7], 0);
  ExpectFault(decode, "cache_lengths must be from 0 to 1, got 2");
  EXPECT_TRUE(AllNan(t.y));
  EXPECT_EQ(Values(keys), cached);
  EXPECT_EQ(Values(lengths), std::vector{2.0});
}

TEST_F(OnGpu, NanInHiddenKeysReachesNothing) {
  const Tensor query = random.Normal({1, 2, 70, 16}), key = random.Normal({1, 1, 70, 16});
  for (const int hidden : {0, 33, 69}) Assign(key.Select(2, hidden), std::vector<double>(16, NAN));
  const auto mask = [&](const Shape& shape, DType dtype, double hides, double shows) {
    int64_t index = 0;
    return random.With(shape, dtype, [&] {
      const int64_t column = index++ % 70;
      return column == 0 || column == 33 || column == 69 ? hides : shows;
    });
  };
  const std::array<AttentionTensors, 4> ways = {
      {{.hide_keys = mask({1, 70}, DType::kBool, 1, 0)},
       {.key_bias = mask({1, 70}, DType::kFloat32, -HUGE_VAL, 1)},
       {.keep_pairs = mask({1, 2, 70, 70}, DType::kBool, 0, 1)},
       {.bias = mask({1, 1, 1, 70}, DType::kFloat32, -HUGE_VAL, 1)}}};
  for (AttentionTensors t : ways) {
    t.query = query, t.key = t.value = key;
    t.y = Output(query.shape), t.saved_softmax = Output({1, 2, 70, 2});
    const AttentionTensors grad = {.query = Output(query.shape),
                                   .key = Output(key.shape),
                                   .value = Output(key.shape),
                                   .y = query};
    EXPECT_LT(Difference<Attention>(t, {.causal = true}, {t.y}), 1e-5);
    RunOnGpu<AttentionBackward>({t, grad}, {.causal = true});
    for (const Tensor& gradient : {grad.query, grad.key, grad.value})
      EXPECT_TRUE(
          std::ranges::all_of(Values(gradient), [](double value) { return std::isfinite(value); }));
  }
}

TEST_F(OnGpu, RowsTooWideForRegistersAreNormalised) {
  const Shape shape = {15, 8200};
  const LayerNormTensors t = {.x = random.Normal(shape),
                              .residual = random.Normal(shape),
                              .scale = random.Normal({8200}),
                              .shift = random.Normal({8200}),
                              .y = Output(shape)};
  EXPECT_LT(Difference<LayerNorm>(t, {}, {t.y}), 1e-5);
  const LayerNormTensors grad = {
      .x = Output(shape), .scale = Output({8200}), .shift = Output({8200}), .y = t.residual};
  EXPECT_LT(Difference<LayerNormBackward>({t, grad}, {}, {grad.x, grad.scale, grad.shift}), 1e-5);

  const std::vector<double> expected = Values(t.y);
  RunOnGpu<LayerNorm>(
      {.x = t.x, .residual = t.residual, .scale = t.scale, .shift = t.shift, .y = t.x}, {}, 1);
  EXPECT_EQ(Values(t.x), expected);
}

TEST_F(OnGpu, SparseGradientsAndRenormMatchTheCpu) {
  const Tensor indices = random.Integers({7, 40}, 0, 5);
  const SparseEmbeddingGradient t = {indices, random.Normal({7, 40, 9}),
                                     random.Poisoned({7, 40}, DType::kInt64), Output({7, 40, 9}),
                                     random.Poisoned({}, DType::kInt64)};
  EXPECT_EQ(Difference<SparseEmbeddingBackward>(t, {.padding_idx = -2, .num_embeddings = 6},
                                                {t.rows, t.values, t.count}),
            0);

  const Array table = FromValues({3, 2}, {3, 4, 0.3, 0.4, 6, 8});
  RunOnGpu<EmbeddingRenorm>({Integers({0, 1, 0}), table}, {.max_norm = 1});
  const std::vector<double> expected = {0.6, 0.8, 0.3, 0.4, 6, 8}, actual = Values(table);
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(actual[i], expected[i], 1e-6);
}

// One rank of several, whose peers hold nothing. So the CPU and the GPU each give that rank's part.
class LoneRank final : public Communicator {
 public:
  int rank() const override { return 1; }
  int size() const override { return 2; }
  int first_global_rank() const override { return 6; }
  void AllReduce(const Tensor& summed, void*) override {
    EXPECT_EQ(summed.dtype, DType::kFloat32);
    EXPECT_EQ(summed.strides, Tensor(nullptr, summed.dtype, summed.shape).strides);
    ++(summed.device == kGpu ? on_gpu : on_cpu);
  }
  void Broadcast(const Tensor& seed, void*) override { ++(seed.device == kGpu ? on_gpu : on_cpu); }

  int on_cpu = 0, on_gpu = 0;
};

TEST_F(OnGpu, AShardComputesWhatItDoesOnTheCpu) {
  const auto ring = std::make_shared<LoneRank>();
  register_ring(77, ring);
  const Tensor x = random.Normal({1, 9, 12}), y = Output(x.shape), seed = random.Seed();
  for (const int64_t hidden :
       {32, 21}) {  // Its columns of the mask start at a group, or within one.
    const FeedForwardTensors t = {.x = x,
                                  .weight1 = random.Weight(hidden, 12),
                                  .weight2 = random.Weight(12, hidden),
                                  .bias2 = random.Normal({12}),
                                  .seed = seed,
                                  .y = y,
                                  .saved_hidden = Output({1, 9, hidden}),
                                  .saved_sum = Output(x.shape)};
    const FeedForwardOptions options = {
        .dropout_rate = 0.3, .training = true, .nranks = 2, .ring_id = 77};
    EXPECT_LT(Difference<FeedForward>(t, options, {y}), 1e-5);
    const FeedForwardTensors grad = {.x = Output(x.shape), .weight1 = Output({hidden, 12}), .y = x};
    EXPECT_LT(Difference<FeedForwardBackward>({t, grad}, options, {grad.x, grad.weight1}), 1e-5);
  }
  EXPECT_LT(Difference<MultiHeadAttention>({.query = x,
                                            .qkv_weight = random.Weight(18, 12),
                                            .output_weight = random.Weight(12, 6),
                                            .seed = seed,
                                            .y = y},
                                           {.d_model = 12,
                                            .n_heads = 4,
                                            .dropout = 0.3,
                                            .training = true,
                                            .nranks = 2,
                                            .ring_id = 77},
                                           {y}),
            1e-5);
  EXPECT_EQ(Difference<Embedding>({random.Integers({1, 9}, 0, 9), random.Normal({5, 12}), y},
                                  {.nranks = 2, .ring_id = 77}, {y}),
            0);
  EXPECT_EQ(ring->on_gpu, ring->on_cpu);
  register_ring(77, nullptr);
}

}  // namespace
}  // namespace seqfuse::test
