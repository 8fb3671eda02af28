// Threads, forks, allocation and floating-point state.
#include <gtest/gtest.h>
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <limits>
#include <memory_resource>
#include <thread>

#include "platform/crowding.h"
#include "platform/team.h"
#include "support/allocations.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

// An LSTM whose threads meet at barriers in every step.
class Runtime : public testing::Test {
 protected:
  std::vector<double> Run(int threads) const {
    ResumeLockstep();
    return Values(Lstm::Call({.threads = threads}, {}, tensors, options).y);
  }

  Random random{0, DType::kFloat32};
  LstmOptions options = {.state_size = 200, .num_layers = 2};
  FlatLstmWeights weights{random.Normal({FlatLstmWeights::size(30, options)}, 0.05), 30, options};
  LstmTensors tensors =
      weights.with({.x = random.Normal({20, 3, 30}), .lengths = random.Integers({3}, 5, 20)});
  std::vector<double> expected = Run(1);
};

TEST_F(Runtime, APlanWithAWorkspaceAllocatesNothing) {
  const Array y(DType::kFloat32, {20, 3, 200});
  tensors.y = y;
  const Lstm plan = Lstm::Make(tensors, options);
  const Array workspace(DType::kBool, {static_cast<int64_t>(plan.workspace_size_in_bytes(2))});
  std::pmr::memory_resource* heap =
      std::pmr::set_default_resource(std::pmr::null_memory_resource());
  const int64_t before = AllocationCount();
  plan({.threads = 2,
        .workspace = workspace.data,
        .workspace_size_in_bytes = size_t(workspace.size())},
       tensors);
  EXPECT_EQ(AllocationCount(), before);
  std::pmr::set_default_resource(heap);
  EXPECT_EQ(Values(y), expected);
}

TEST_F(Runtime, ManyThreadsCallOnePlanAndTheCacheWhileAnotherClearsIt) {
  constexpr int kCallers = 6;
  LstmTensors layouts = tensors;
  layouts.y = Tensor(nullptr, DType::kFloat32, {20, 3, 200});
  const Lstm plan = Lstm::Make(layouts, options);
  const Array pair = FromValues({2}, {1, 3});
  std::atomic<int> running = kCallers;
  std::vector<std::jthread> callers;
  callers.reserve(kCallers);
  for (int i = 0; i < kCallers; ++i) {
    callers.emplace_back([&, threads = 1 + i % 2] {
      LstmTensors own = tensors;
      const Array y(DType::kFloat32, layouts.y.shape);
      own.y = y;
      for (int round = 0; round < 4; ++round) {
        EXPECT_EQ(Run(threads), expected);
        plan({.threads = threads}, own);
        EXPECT_EQ(Values(y), expected);
        for (int call = 0; call < 200; ++call) {  // Short ones, which meet in the cache.
          const int deviation = 1 + call % 7;
          const auto result =
              LayerNorm::Call({.x = pair}, {.epsilon = deviation * deviation - 1.0});
          EXPECT_FLOAT_EQ(result.y.at<float>(1), 1.0f / float(deviation));
        }
      }
      --running;
    });
  }
  for (; running > 0; std::this_thread::sleep_for(std::chrono::microseconds(50))) clear_cache();
}

TEST_F(Runtime, MemoryLevelsOffWhenEveryCallHasANewLength) {
  const Array keys = FromValues({1, 1, 5000, 1}, std::vector<double>(5000, 1));
  int64_t early = 0;
  for (int64_t length = 1; length <= 5000; ++length) {
    const Tensor some = keys.Slice(2, 0, length);
    const auto result = Attention::Call({.query = keys.Slice(2, 0, 1), .key = some, .value = some});
    ASSERT_FLOAT_EQ(result.y.at<float>(), 1);
    if (length == 2000) early = AllocatedBytes();
  }
  EXPECT_LT(AllocatedBytes(), early * 1.01);
}

TEST_F(Runtime, ACallInsideAParallelRegionUsesTheTeamItGets) {
#pragma omp parallel num_threads(2)
  EXPECT_EQ(Run(4), expected);
}

TEST_F(Runtime, FarMoreThreadsThanCoresStillFinish) { EXPECT_EQ(Run(64), expected); }

// Its weights are large enough for the threads to be held from its first part to its last.
TEST_F(Runtime, ACompositionHasTheSameBitsOnWhateverThreadsItHolds) {
  const Tensor weight = random.Normal({256, 256}, 0.05);
  const MultiHeadAttentionTensors block = {.query = random.Normal({2, 20, 256}),
                                           .query_weight = weight,
                                           .key_weight = weight,
                                           .value_weight = weight,
                                           .output_weight = weight};
  const auto attend = [&](int threads) {
    return Values(
        MultiHeadAttention::Call({.threads = threads}, {}, block, {.d_model = 256, .n_heads = 4})
            .y);
  };
  const std::vector<double> alone = attend(1);
  for (const int threads : {2, 3, 64}) EXPECT_EQ(attend(threads), alone);
#pragma omp parallel num_threads(2)
  EXPECT_EQ(attend(4), alone);
}

TEST_F(Runtime, HeldThreadsAreLetGoAfterAnError) {
  std::atomic<int> members = 0;
  const auto count = [&](const Team&) { ++members; };
  const auto fail = [&] {
    Parallel(2, count);
    Parallel(9, count);
    throw std::bad_alloc();
  };
  std::jthread([&] {  // One that has met no other caller, and so gets all that it asks for.
    EXPECT_THROW(HoldThreads(3, fail), std::bad_alloc);
    Parallel(4, count);
  })
      .join();
  EXPECT_EQ(members, 2 + 3 + 4);
}

int ThreadsGranted(int wanted) {
  std::atomic<int> members = 0;
  Parallel(wanted, [&](const Team&) { ++members; });
  return members;
}

TEST_F(Runtime, CallersDivideTheCoresWhileTheyMeet) {
  const int cores = omp_get_num_procs(), wanted = std::min(2 * cores, kMaxThreads);
  std::optional<Caller> other(wanted);
  std::jthread([&] {
    EXPECT_EQ(ThreadsGranted(wanted), std::clamp(cores / 2, 1, wanted));
    other.reset();
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    EXPECT_EQ(ThreadsGranted(wanted), wanted);
  }).join();
}

TEST_F(Runtime, LockstepGoesOnAfterAHiccupButNotAfterMany) {
  using std::chrono::milliseconds;
  ResumeLockstep();
  ReportLockstep(2, milliseconds(5), milliseconds(6));
  ReportLockstep(16, milliseconds(500), milliseconds(1000));  // Still 8 times as fast as one.
  EXPECT_TRUE(LockstepPays());
  for (int call = 0; call < 100; ++call) ReportLockstep(2, milliseconds(5), milliseconds(6));
  EXPECT_FALSE(LockstepPays());
  ResumeLockstep();
}

// Its partner is late, as one is that has no core.
TEST_F(Runtime, ALongWaitSleepsAndSuspendsLockstep) {
  const auto seconds_on_a_core = [] {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return double(time.tv_sec) + 1e-9 * double(time.tv_nsec);
  };
  std::jthread([&] {
    Parallel(2, [&](const Team& team) {
      team.Barrier();
      const double before = seconds_on_a_core();
      if (team.index() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
      team.Subteam(2).Barrier();
      EXPECT_LT(seconds_on_a_core() - before, 0.02);
    });
  }).join();
  EXPECT_FALSE(LockstepPays());
  EXPECT_EQ(Values(Lstm::Call({.threads = 4}, {}, tensors, options).y), expected);
  ResumeLockstep();
  EXPECT_TRUE(LockstepPays());
}

TEST_F(Runtime, AChildOfForkGetsTheSameResult) {
  ASSERT_EQ(Run(2), expected);
  const pid_t child = fork();
  if (child == 0) {
    _exit(Run(2) == expected ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(Run(2), expected);
}

// On the threads of the pool too, which the caller's own regions share.
TEST_F(Runtime, TheCallersFloatingPointStateIsIgnoredAndRestored) {
  std::fesetround(FE_UPWARD);
#pragma omp parallel num_threads(2)
  std::fesetround(FE_UPWARD);
  const std::vector<double> actual = Run(2);
#pragma omp parallel num_threads(2)
  {
    const volatile float smallest_normal = std::numeric_limits<float>::min();
    const volatile float one = 1;
    EXPECT_GT(smallest_normal / 2, 0);
    EXPECT_GT(one + smallest_normal, 1);
    std::fesetround(FE_TONEAREST);
  }
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(actual, expected);
}

TEST_F(Runtime, EveryThreadFlushesSubnormals) {
  constexpr int64_t kSize = 128;
  // Each product is subnormal in the first case, and has a subnormal factor in the second.
  for (const auto& [left, right] :
       {std::pair(0x1p-70f, 0x1p-70f), std::pair(0x1p-140f, 0x1p100f)}) {
    const std::vector<float> x(kSize * kSize, left), weight(kSize * kSize, right);
    const auto result = Linear::Call(
        {.threads = 4}, {},
        {.x = Tensor(x.data(), {kSize, kSize}), .weight = Tensor(weight.data(), {kSize, kSize})});
    EXPECT_EQ(std::count(result.y.pointer<float>(), result.y.pointer<float>(kSize), 0.0f),
              kSize * kSize);
  }
}

}  // namespace
}  // namespace seqfuse::test
