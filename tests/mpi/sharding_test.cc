// Each rank solves the whole problem alone, then its shard with the others, and compares.
#include <gtest/gtest.h>

#include "seqfuse/mpi.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

// Counts the all-reduces, and can be made to fail.
class Watched final : public Communicator {
 public:
  int rank() const override { return mpi_->rank(); }
  int size() const override { return mpi_->size(); }
  int first_global_rank() const override { return mpi_->first_global_rank(); }
  void AllReduce(const Tensor& summed, void* stream) override {
    if (fails) throw Error(ErrorCode::kCommunication, "the link is down");
    ++all_reduces;
    mpi_->AllReduce(summed, stream);
  }
  void Broadcast(const Tensor& tensor, void* stream) override {
    ++broadcasts;
    mpi_->Broadcast(tensor, stream);
  }

  int all_reduces = 0, broadcasts = 0;
  bool fails = false;

 private:
  std::shared_ptr<Communicator> mpi_ = MakeMpiCommunicator(MPI_COMM_WORLD);
};

constexpr int64_t kRing = 5;

class Sharded : public testing::TestWithParam<DType> {
 protected:
  Sharded() { register_ring(kRing, ring); }
  ~Sharded() override { register_ring(kRing, nullptr); }

  Tensor Mine(const Tensor& whole, int axis) const {
    const int64_t count = whole.shape[axis] / ranks;
    return whole.Slice(axis, ring->rank() * count, count);
  }
  // Rank 0's seed is the whole problem's, and the others' are not.
  Tensor OwnSeed(const Tensor& seed) {
    own_seed = seed.at<int64_t>() + ring->rank();
    return {&own_seed, {}};
  }
  void ExpectClose(const Tensor& actual, const Tensor& expected, const char* name) const {
    const double rounding = GetParam() == DType::kFloat64   ? 0x1p-53 * 512
                            : GetParam() == DType::kFloat32 ? 0x1p-24 * 128
                                                            : 0x1p-8 * 8;
    const std::vector<double> ours = Values(actual), whole = Values(expected);
    ASSERT_EQ(actual.shape, expected.shape) << name;
    double scale = 1;
    for (const double value : whole) scale = std::max(scale, std::abs(value));
    for (size_t i = 0; i < whole.size(); ++i)
      ASSERT_NEAR(ours[i], whole[i], rounding * scale) << name << " at " << i;
  }
  // Replicated parameters stay equal only if their gradients have the same bits on every rank.
  void ExpectReplicated(const Tensor& actual, const Tensor& expected, const char* name) const {
    ExpectClose(actual, expected, name);
    std::vector<double> first = Values(actual);
    MPI_Bcast(first.data(), static_cast<int>(first.size()), MPI_DOUBLE, 0, MPI_COMM_WORLD);
    EXPECT_EQ(Values(actual), first) << name;
  }

  // Forward and backward, with at most one all-reduce each.
  template <class Op>
  auto Run(const typename Op::Tensors& tensors, const typename Op::Options& options,
           const typename Op::Tensors& grad) {
    const int before = ring->all_reduces;
    auto forward = Op::Call({}, {.save_for_backward = true}, tensors, options);
    EXPECT_EQ(ring->all_reduces - before, options.ring_id == -1 ? 0 : 1);
    auto backward = Operator<Backward<typename Op::Tensors>, typename Op::Options>::Call(
        {forward, grad}, options);
    EXPECT_LE(ring->all_reduces - before, 2);
    return std::pair(std::move(forward), std::move(backward));
  }

  std::shared_ptr<Watched> ring = std::make_shared<Watched>();
  int64_t ranks = ring->size();
  int64_t own_seed = 0;
  Random random{0, GetParam()};
};

TEST_P(Sharded, FeedForwardEqualsOneRank) {
  for (int variant = 0; variant < 24; ++variant) {
    const int64_t rows = variant % 2 == 0 ? 7 : 450, width = 19, hidden = 12 * 11;
    FeedForwardOptions options = {
        .activation = Activation::kGelu,
        .dropout_rate = 0.2,
        .mode = random.Pick({DropoutMode::kUpscaleInTrain, DropoutMode::kDownscaleInInfer}),
        .norm = variant % 3 == 2 ? Norm::kNone : Norm::kLayer,
        .normalize_before = variant % 3 == 1,
        .add_residual = random.Chance(0.8),
        .training = true};
    FeedForwardTensors t = {
        .x = random.Normal({rows, width}),
        .weight1 = random.Weight(hidden, width),
        .bias1 = random.Normal({hidden}),
        .gate_weight = random.Maybe(random.Weight(hidden, width)),
        .weight2 = random.Weight(width, hidden),
        .bias2 = random.Normal({width}),
        .norm_scale = options.norm == Norm::kNone ? Tensor() : random.Normal({width}),
        .seed = random.Seed()};
    const FeedForwardTensors grad = {.x = kAllocate,
                                     .weight1 = kAllocate,
                                     .weight2 = kAllocate,
                                     .bias2 = kAllocate,
                                     .norm_scale = t.norm_scale ? kAllocate : Tensor(),
                                     .y = random.Normal({rows, width})};
    const auto [whole, of_whole] = Run<FeedForward>(t, options, grad);
    t.weight1 = Mine(t.weight1, 0), t.bias1 = Mine(t.bias1, 0), t.weight2 = Mine(t.weight2, 1);
    if (t.gate_weight) t.gate_weight = Mine(t.gate_weight, 0);
    t.seed = OwnSeed(t.seed), t.y = random.Poisoned({rows, width}, GetParam());
    options.nranks = ranks, options.ring_id = kRing;
    const auto [shard, of_shard] = Run<FeedForward>(t, options, grad);
    ExpectReplicated(shard.y, whole.y, "y");
    ExpectReplicated(of_shard.grad.x, of_whole.grad.x, "x");
    ExpectReplicated(of_shard.grad.bias2, of_whole.grad.bias2, "bias2");
    if (t.norm_scale)
      ExpectReplicated(of_shard.grad.norm_scale, of_whole.grad.norm_scale, "norm_scale");
    ExpectClose(of_shard.grad.weight1, Mine(of_whole.grad.weight1, 0), "weight1");
    ExpectClose(of_shard.grad.weight2, Mine(of_whole.grad.weight2, 1), "weight2");
  }
}

TEST_P(Sharded, AttentionEqualsOneRank) {
  for (int variant = 0; variant < 12; ++variant) {
    const int64_t width = 10, heads = 24, key_heads = 12, head_dim = 3;
    MultiHeadAttentionOptions options = {.d_model = width,
                                         .n_heads = heads,
                                         .n_key_heads = key_heads,
                                         .head_dim = head_dim,
                                         .causal = random.Chance(),
                                         .dropout = 0.2,
                                         .output_dropout = 0.2,
                                         .add_residual = random.Chance(0.8),
                                         .norm = variant % 3 == 2 ? Norm::kNone : Norm::kRms,
                                         .normalize_before = variant % 3 == 1,
                                         .training = true};
    const bool cross = variant % 2 == 1;
    MultiHeadAttentionTensors t = {.query = random.Normal({2, 5, width}),
                                   .key = cross ? random.Normal({2, 7, width}) : Tensor(),
                                   .query_weight = random.Weight(heads * head_dim, width),
                                   .key_weight = random.Weight(key_heads * head_dim, width),
                                   .value_weight = random.Weight(key_heads * head_dim, width),
                                   .output_weight = random.Weight(width, heads * head_dim),
                                   .output_bias = random.Normal({width}),
                                   .query_lengths = random.Maybe(random.Integers({2}, 1, 5)),
                                   .seed = random.Seed(),
                                   .weights = kAllocate};
    const MultiHeadAttentionTensors grad = {.query = kAllocate,
                                            .key = cross ? kAllocate : Tensor(),
                                            .key_weight = kAllocate,
                                            .output_weight = kAllocate,
                                            .output_bias = kAllocate,
                                            .y = random.Normal({2, 5, width})};
    const auto [whole, of_whole] = Run<MultiHeadAttention>(t, options, grad);
    for (Tensor* weight : {&t.query_weight, &t.key_weight, &t.value_weight})
      *weight = Mine(*weight, 0);
    t.output_weight = Mine(t.output_weight, 1), t.seed = OwnSeed(t.seed);
    options.nranks = ranks, options.ring_id = kRing;
    const auto [shard, of_shard] = Run<MultiHeadAttention>(t, options, grad);
    ExpectReplicated(shard.y, whole.y, "y");
    ExpectClose(shard.weights, Mine(whole.weights, 1), "weights, and so their masks");
    ExpectReplicated(of_shard.grad.query, of_whole.grad.query, "query");
    if (cross) ExpectReplicated(of_shard.grad.key, of_whole.grad.key, "key");
    ExpectReplicated(of_shard.grad.output_bias, of_whole.grad.output_bias, "output_bias");
    ExpectClose(of_shard.grad.key_weight, Mine(of_whole.grad.key_weight, 0), "key_weight");
    ExpectClose(of_shard.grad.output_weight, Mine(of_whole.grad.output_weight, 1), "output_weight");
  }
}

TEST_P(Sharded, EmbeddingEqualsOneRank) {
  for (const bool keep_table : {false, true}) {
    EmbeddingOptions options = {.padding_idx = -5,
                                .max_norm = 2,
                                .keep_table = keep_table,
                                .scale_grad_by_freq = true,
                                .num_embeddings = 24};
    const Tensor indices = random.Integers({3, 20}, 0, 23), table = random.Normal({24, 6});
    const Array copy = FromValues(table.shape, Values(table), GetParam());
    const EmbeddingTensors grad = {.weight = kAllocate, .y = random.Normal({3, 20, 6})};
    const auto [whole, of_whole] = Run<Embedding>({indices, table}, options, grad);
    options.nranks = ranks, options.ring_id = kRing;
    const auto [shard, of_shard] = Run<Embedding>({indices, Mine(copy, 0)}, options, grad);
    ExpectReplicated(shard.y, whole.y, "y");
    EXPECT_EQ(Values(Mine(copy, 0)), Values(Mine(table, 0)));
    EXPECT_EQ(Values(of_shard.grad.weight), Values(Mine(of_whole.grad.weight, 0)));
  }
}

TEST_P(Sharded, TheSecondBiasCountsOnce) {
  const Array zeros = FromValues({2, 2}, {0, 0, 0, 0}, GetParam());
  const Array x = FromValues({2}, {10, 20}, GetParam()), bias = FromValues({2}, {1, 2}, GetParam());
  const auto result =
      FeedForward::Call({.x = x, .weight1 = zeros, .weight2 = zeros, .bias2 = bias},
                        {.normalize_before = true, .nranks = ranks, .ring_id = kRing});
  EXPECT_EQ(Values(result.y), (std::vector<double>{11, 22}));
}

TEST_P(Sharded, MistakesAreErrorsBeforeAnyCommunication) {
  const auto expect = [](const auto& call, const std::string& part) {
    try {
      call();
      ADD_FAILURE() << "no error; expected " << part;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find(part), std::string::npos) << error.what();
    }
  };
  const Tensor square = random.Normal({5, 5});
  const FeedForwardTensors t = {
      .x = square, .weight1 = square, .weight2 = square, .seed = random.Seed()};
  expect([&] { FeedForward::Call(t, {.nranks = ranks, .ring_id = 6}); },
         "ring_id 6 has not been registered");
  expect([&] { FeedForward::Call(t, {.nranks = 7, .ring_id = kRing}); },
         "like the size of ring 5, got 7");
  expect([&] { FeedForward::Call(t, {.nranks = ranks}); }, "needs a ring_id");
  expect(
      [&] {
        MultiHeadAttention::Call({.query = square},
                                 {.d_model = 5, .n_heads = 5, .nranks = ranks, .ring_id = kRing});
      },
      "nranks must divide");
  EXPECT_EQ(ring->all_reduces + ring->broadcasts, 0);

  const std::vector<double> before = Values(square);
  ring->fails = true;
  expect([&] { FeedForward::Call(t, {.nranks = ranks, .ring_id = kRing}); },
         "feed_forward: the link is down");
  EXPECT_EQ(Values(square), before);
}

INSTANTIATE_TEST_SUITE_P(, Sharded,
                         testing::Values(DType::kFloat32, DType::kFloat64, DType::kBFloat16));

}  // namespace
}  // namespace seqfuse::test

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
