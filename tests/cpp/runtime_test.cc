// Threads, forks, allocation and floating-point state.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <limits>
#include <memory_resource>
#include <thread>

#include "random_tensors.h"

namespace {
thread_local int64_t allocations = 0;
}  // namespace

// The other forms of new and delete go through these.
[[gnu::noinline]] void* operator new(size_t size) {
  ++allocations;
  if (void* memory = std::malloc(std::max<size_t>(size, 1))) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace seqfuse::test {
namespace {

// An LSTM whose threads meet at barriers in every step.
class Runtime : public testing::Test {
 protected:
  std::vector<double> Run(int threads) const {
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
  const int64_t before = allocations;
  plan({.threads = 2,
        .workspace = workspace.data,
        .workspace_size_in_bytes = size_t(workspace.size())},
       tensors);
  EXPECT_EQ(allocations, before);
  std::pmr::set_default_resource(heap);
  EXPECT_EQ(Values(y), expected);
}

TEST_F(Runtime, ManyThreadsCallWhileAnotherClearsTheCache) {
  std::atomic<int> running = 4;
  std::vector<std::jthread> callers;
  callers.reserve(4);
  for (int i = 0; i < 4; ++i) {
    callers.emplace_back([&, i] {
      for (int call = 0; call < 10; ++call) EXPECT_EQ(Run(1 + i % 2), expected);
      --running;
    });
  }
  for (; running > 0; std::this_thread::yield()) clear_cache();
}

TEST_F(Runtime, ACallInsideAParallelRegionUsesTheTeamItGets) {
#pragma omp parallel num_threads(2)
  EXPECT_EQ(Run(4), expected);
}

TEST_F(Runtime, FarMoreThreadsThanCoresStillFinish) { EXPECT_EQ(Run(64), expected); }

TEST_F(Runtime, AChildOfForkGetsTheSameResult) {
  ASSERT_EQ(Run(2), expected);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(Run(2) == expected ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(Run(2), expected);
}

TEST_F(Runtime, TheCallersFloatingPointStateIsIgnoredAndRestored) {
  std::fesetround(FE_UPWARD);
  const std::vector<double> actual = Run(2);
  const volatile float smallest_normal = std::numeric_limits<float>::min();
  const volatile float one = 1;
  EXPECT_GT(smallest_normal / 2, 0);
  EXPECT_GT(one + smallest_normal, 1);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(actual, expected);
}

}  // namespace
}  // namespace seqfuse::test
