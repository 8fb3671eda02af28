// What outlives what: owners and their views, inputs and their backward pass, scratch and its
// calls.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "plan/scratch.h"
#include "seqfuse/c_api.h"
#include "support/allocations.h"
#include "support/expect_error.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

// Each way to get a view of an owner, and whether it compiles.
template <class Owner>
constexpr std::array kViews = {
    std::is_convertible_v<Owner, Tensor>,
    std::is_convertible_v<Owner, const Tensor&>,
    std::is_constructible_v<Tensor, Owner>,
    std::is_assignable_v<Tensor&, Owner>,
    std::is_constructible_v<FlatLstmWeights, Owner, int64_t, LstmOptions>,
    requires(std::vector<Tensor> list) { list.push_back(std::declval<Owner>()); },
    requires { LinearTensors{.weight = std::declval<Owner>()}; },
    requires { AddTo(std::declval<Owner>()); },
    requires { MhaInput::self_attn(std::declval<Owner>()); },
    requires { std::declval<Owner>().Slice(0, 0, 0); },
    requires { std::declval<Owner>().Select(0, 0); },
    requires { std::declval<Owner>().Unsqueezed(0); },
    requires { std::declval<Owner>().Unflattened(0, 0, 0); },
    requires { std::declval<Owner>().Transposed(); },
};

template <class Owner>
constexpr bool kOnlyNamedOnesGiveViews =
    std::ranges::count(kViews<Owner&>, false) + std::ranges::count(kViews<const Owner&>, false) +
        std::ranges::count(kViews<Owner>, true) + std::ranges::count(kViews<const Owner>, true) ==
    0;
static_assert(kOnlyNamedOnesGiveViews<Array> && kOnlyNamedOnesGiveViews<PackedWeight>);

template <class... Containers>
constexpr bool kOnlyNamedOnesAreLists = ((std::is_convertible_v<Containers&, TensorList> &&
                                          std::is_convertible_v<const Containers&, TensorList> &&
                                          !std::is_constructible_v<TensorList, Containers> &&
                                          !std::is_constructible_v<TensorList, const Containers>) &&
                                         ...);
static_assert(kOnlyNamedOnesAreLists<std::vector<Tensor>, std::vector<Array>, Tensor[2],
                                     std::vector<PackedWeight>, std::array<PackedWeight, 2>>);
static_assert(std::is_convertible_v<std::span<const PackedWeight>, TensorList>);
static_assert(std::ranges::forward_range<TensorList>);

template <class Flat>
constexpr bool kFillsIn = requires { std::declval<Flat>().with({}); };
static_assert(kFillsIn<FlatLstmWeights&> && !kFillsIn<FlatLstmWeights> &&
              !kFillsIn<const FlatLstmWeights>);

template <class Cache>
constexpr bool kGivesLengths = requires { std::declval<Cache>().lengths(); };
static_assert(kGivesLengths<const StackCache&> && !kGivesLengths<StackCache>);

TEST(Owners, ACopyOutlivesItsOriginal) {
  auto original = std::make_unique<Array>(FromValues({2}, {1, 2}));
  const Array copied = *original;
  Array assigned;
  assigned = *original;
  *original = FromValues({1}, {3});
  original.reset();
  for (const Array& array : {copied, assigned}) {
    EXPECT_EQ(array.shape, Shape{2});
    EXPECT_EQ(Values(array), (std::vector<double>{1, 2}));
  }
}

TEST(Owners, ATemporaryMayBeCopiedOrPacked) {
  const PackedWeight packed(FromValues({2, 1}, {1, 2}));
  const Array plain(DType::kFloat32, {2, 1});
  Copy(PackedWeight(packed), plain);
  EXPECT_EQ(Values(plain), (std::vector<double>{1, 2}));
}

TEST(Owners, AListOfPackedWeightsIsATensorList) {
  Random random(0, DType::kFloat32);
  const auto weight = [&](int64_t) { return random.Weight(32, 8); };
  const TensorList plain = random.List(3, weight);
  const std::vector<PackedWeight> packed(plain.begin(), plain.end());
  const Tensor x = random.Normal({4, 2, 8});
  const auto run = [&](const TensorList& weights) {
    return Values(Lstm::Call({.x = x, .weight_ih = weights, .weight_hh = weights},
                             {.state_size = 8, .num_layers = 3})
                      .y);
  };
  EXPECT_EQ(run(packed), run(plain));
}

class Outputs : public testing::Test {
 protected:
  // Whether what `keep` returns holds `bytes` until it goes, and nothing after that.
  static void ExpectHolds(int64_t bytes, const auto& keep) {
    keep();  // Makes the plan, and the scratch.
    const int64_t before = AllocatedBytes();
    {
      const auto kept = keep();
      EXPECT_GE(AllocatedBytes() - before, bytes);
      EXPECT_LT(AllocatedBytes() - before, bytes + kBytes);
    }
    EXPECT_EQ(AllocatedBytes(), before);
  }

  static constexpr int64_t kBytes = int64_t{64} * 64 * 4;
  Random random{0, DType::kFloat32};
  Tensor x = random.Normal({64, 64});
  LinearTensors square = {.x = x, .weight = x};
};

TEST_F(Outputs, EachOutlivesItsResultAndOnlyKeepsItself) {
  const Config saving = {.save_for_backward = true};
  const LinearOptions gelu = {.activation = Activation::kGelu};
  ExpectHolds(kBytes, [&] { return Linear::Call({}, saving, square, gelu).y; });
  ExpectHolds(2 * kBytes, [&] { return LinearTensors(Linear::Call({}, saving, square, gelu)); });
  ExpectHolds(kBytes, [&] { return Linear::MakeReturnValue(square).y; });
  ExpectHolds(1, [&] { return Linear::Call({}, saving, square, gelu).saved_plan; });
  ExpectHolds(kBytes,
              [&] { return LinearBackward::Call({square, {.x = kAllocate, .y = x}}).grad.x; });
  ExpectHolds(kBytes, [&] {
    const Tensor view = Linear::Call(square).y.Slice(0, 1, 4).Unflattened(0, 2, 2).Select(0, 1);
    return AddTo(view.Unsqueezed(0).Transposed());
  });
}

TEST_F(Outputs, AListAndItsEntriesOutliveTheirResult) {
  const TensorList weights = random.List(2, [&](int64_t) { return random.Weight(64, 64); });
  const RnnOptions options = {.state_size = 64, .num_layers = 2};
  const std::array wanted = {kAllocate, kAllocate};
  const auto forward = Rnn::Call(
      {}, {.save_for_backward = true},
      {.x = random.Normal({2, 1, 64}), .weight_ih = weights, .weight_hh = weights}, options);
  const auto backward = [&] {
    return RnnBackward::Call({forward, {.weight_ih = wanted, .weight_hh = wanted, .y = forward.y}},
                             options);
  };
  ExpectHolds(2 * kBytes, [&] { return backward().grad.weight_ih; });
  ExpectHolds(kBytes, [&] { return backward().grad.weight_hh[1]; });
}

TEST_F(Outputs, NeitherAPlanNorALaterOutputKeepsThem) {
  ExpectHolds(1, [&] { return Linear::Make(Linear::MakeReturnValue(square)); });
  ExpectHolds(kBytes, [&] {
    Tensor h = x;
    for (int step = 0; step < 4; ++step) h = Linear::Call({.x = h, .weight = x}).y;
    return h;
  });
}

class InPlace : public testing::Test {
 protected:
  Random random{0, DType::kFloat32};
  Config saving = {.save_for_backward = true};
  Tensor x = random.Normal({1, 2, 8}), other = random.Normal({1, 2, 8});
  std::vector<double> before = Values(x);
};

TEST_F(InPlace, AnLstmThatSavesRefusesToOverwriteItsState) {
  const Tensor weight = random.Weight(32, 8);
  const LstmOptions options = {.state_size = 8};
  const LstmTensors apart = {
      .x = other, .hx = x, .cx = x, .weight_ih = {&weight, 1}, .weight_hh = {&weight, 1}};
  LstmTensors t = apart;
  t.cx = {};
  t.hy = x;
  ExpectError([&] { Lstm::Call({}, saving, t, options); }, "lstm: hy overwrites hx");

  // With buffers of the caller's own, only they tell that backward will follow.
  const auto buffers = Lstm::Call({}, saving, apart, options);
  t = buffers;
  t.hx = {};
  t.cy = x;
  ExpectError([&] { Lstm::Make(t, options)(t); }, "lstm: cy overwrites cx");
  EXPECT_EQ(Values(x), before);
}

TEST_F(InPlace, ANormThatTrainsRefusesToOverwriteItsInputs) {
  for (const LayerNormTensors& t : {LayerNormTensors{.x = x, .y = x},
                                    {.x = x, .residual = other, .sum = x},
                                    {.x = other, .residual = x, .y = x},
                                    {.x = other, .residual = x, .sum = x}}) {
    const std::string message =
        std::string(t.y ? "y" : "sum") + " overwrites " + (t.x.data == x.data ? "x" : "residual");
    ExpectError([&] { LayerNorm::Call({}, saving, t); }, message);
    LayerNormTensors with_statistics = t;
    with_statistics.mean = with_statistics.variance = kAllocate;
    ExpectError([&] { LayerNorm::Call(with_statistics); }, message);
    const Tensor grad_y = random.Normal(x.shape);
    ExpectError([&] { LayerNormBackward::Call({t, {.x = kAllocate, .y = grad_y}}); }, message);
  }
  EXPECT_EQ(Values(x), before);
}

TEST_F(InPlace, ATrainingPlanRefusesItThroughC) {
  for (const auto kind : {seqfuse_forward_inference, seqfuse_forward_training}) {
    std::array<float, 2> data = {1, 3};
    const int64_t width = 2;
    seqfuse_memory_desc_t memory;
    seqfuse_op_desc_t desc = nullptr;
    seqfuse_plan_t plan = nullptr;
    ASSERT_EQ(seqfuse_memory_desc_init(&memory, 1, &width, seqfuse_f32, nullptr), seqfuse_success);
    ASSERT_EQ(seqfuse_op_desc_create(&desc, "layer_norm", kind), seqfuse_success);
    ASSERT_EQ(seqfuse_op_desc_set_tensor(desc, "x", &memory), seqfuse_success);
    ASSERT_EQ(seqfuse_plan_create(&plan, desc, -1), seqfuse_success);
    const std::array<seqfuse_arg_t, 2> args = {{{"x", data.data()}, {"y", data.data()}}};
    const bool ran = seqfuse_execute(plan, nullptr, 2, args.data()) == seqfuse_success;
    EXPECT_EQ(ran, kind == seqfuse_forward_inference);
    EXPECT_NEAR(data[0], ran ? -1 : 1, 1e-4);
    if (!ran) {
      EXPECT_TRUE(std::string(seqfuse_last_error()).starts_with("layer_norm: y overwrites x"));
    }
    seqfuse_plan_destroy(plan);
    seqfuse_op_desc_destroy(desc);
  }
}

TEST_F(InPlace, ACacheMayGrowBeforeBackwardButNotLoseItsLengths) {
  const MultiHeadAttentionOptions options = {.d_model = 8, .n_heads = 1};
  const Tensor keys = random.Normal({1, 1, 9, 8}), values = random.Normal({1, 1, 9, 8});
  const Array lengths = FromValues({1}, {1}, DType::kInt64);
  MultiHeadAttentionTensors t = {.query = x,
                                 .qkv_weight = random.Weight(24, 8),
                                 .output_weight = random.Weight(8, 8),
                                 .key_cache = keys,
                                 .value_cache = values,
                                 .cache_lengths = lengths,
                                 .next_key_cache = keys,
                                 .next_value_cache = values,
                                 .next_cache_lengths = lengths};
  const auto first = MultiHeadAttention::Call({}, saving, t, options);
  const auto gradient = [&] {
    return Values(
        MultiHeadAttentionBackward::Call({first, {.query = kAllocate, .y = other}}, options)
            .grad.query);
  };
  const std::vector<double> at_once = gradient();

  t.query = other;
  t.next_cache_lengths = kAllocate;
  MultiHeadAttention::Call(t, options);
  EXPECT_EQ(gradient(), at_once);

  t.next_cache_lengths = lengths;
  MultiHeadAttention::Call(t, options);
  ExpectError([&] { gradient(); }, "next_cache_lengths has changed since the forward call");
}

class Scratch : public testing::Test {
 protected:
  using Pool = detail::ScratchPool;
  static constexpr int64_t kMegabyte = 1 << 20;
  static constexpr Pool::Time kStart{0};
  Pool pool;
};

TEST_F(Scratch, IdleBlocksAreBoundedHoweverManyCallsRanAtOnce) {
  std::vector<std::shared_ptr<void>> lent(20);
  for (auto& block : lent) block = pool.Lend(64 * kMegabyte, kStart);
  lent.clear();
  EXPECT_EQ(pool.idle_bytes(), 3 * (80 * kMegabyte));
  pool.Clear();
  pool.Lend(Pool::kMaxIdleBytes + 1, kStart);
  EXPECT_EQ(pool.idle_bytes(), 0);
}

TEST_F(Scratch, ALoopOfLargeAndSmallCallsKeepsItsPages) {
  *static_cast<int*>(pool.Lend(100 * kMegabyte, kStart).get()) = 7;
  for (Pool::Time now = kStart; now < 10 * Pool::kPatience; ++now) {
    for (const int64_t bytes : {3 * kMegabyte, 100 * kMegabyte}) {
      ASSERT_EQ(*static_cast<int*>(pool.Lend(bytes, now).get()), 7);
      pool.Shrink(now);
    }
  }
}

TEST_F(Scratch, ShrinksOnceCallsAreSmaller) {
  pool.Lend(100 * kMegabyte, kStart);
  for (Pool::Time now = kStart; now <= Pool::kPatience; ++now) {
    pool.Lend(4 * kMegabyte, now);
    pool.Shrink(now);
    EXPECT_EQ(pool.idle_bytes(), now < Pool::kPatience ? 125 * kMegabyte : 0);
  }
  pool.Lend(4 * kMegabyte, Pool::kPatience);
  EXPECT_EQ(pool.idle_bytes(), 5 * kMegabyte);
}

TEST_F(Scratch, AnOutgrownBlockIsReplaced) {
  for (int64_t size = 4; size <= 64; size *= 2) pool.Lend(size * kMegabyte, kStart);
  EXPECT_EQ(pool.idle_bytes(), 80 * kMegabyte);
}

TEST_F(Scratch, ASmallCallLeavesThePoolAloneOnAnyNumberOfThreads) {
  Random random(0, DType::kFloat32);
  const LinearTensors one_row = {.x = random.Normal({1, 768}), .weight = random.Weight(64, 768)};
  clear_cache();
  for (const int threads : {1, 16}) Linear::Call({.threads = threads}, {}, one_row);
  EXPECT_EQ(Pool::Instance().idle_bytes(), 0);
}

// Marks a block as this thread's, and returns whether it stayed so.
bool BorrowsAlone(int mark) {
  const std::shared_ptr<void> block = detail::BorrowScratch(detail::kMaxThreadScratch + 1, 1);
  volatile int& word = *static_cast<int*>(block.get());
  word = mark;
  std::this_thread::yield();
  return word == mark;
}

TEST_F(Scratch, ThreadsNeverShareABlockWhileOthersClearThePool) {
  std::array<std::jthread, 4> threads;
  for (int mark = 0; mark < 4; ++mark) {
    threads[mark] = std::jthread([mark] {
      for (int round = 1; round <= 200; ++round) {
        ASSERT_TRUE(BorrowsAlone(mark));
        if (round % 50 == 0) clear_cache();
      }
    });
  }
}

TEST_F(Scratch, AChildOfForkBorrowsThoughAnotherThreadWasBusyWithThePool) {
  ASSERT_TRUE(BorrowsAlone(0));
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) Pool::Instance().idle_bytes();
  });
  for (int round = 0; round < 20; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(10);
      _exit(BorrowsAlone(1) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace seqfuse::test
