// A Handle's poll: ending a call between its blocks, and calling the library from there.
#include <gtest/gtest.h>

#include <functional>
#include <thread>

#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

struct Stopped : std::exception {};

// The parameter is the thread count. The call is large enough to hold its threads.
class Poll : public testing::TestWithParam<int> {
 protected:
  static constexpr int64_t kLayers = 3, kWidth = 32, kBlocks = 2 * kLayers + 1;

  Handle Polling(std::function<void()> function) {
    function_ = std::move(function);
    return {.threads = GetParam(),
            .poll = [](void* state) { (*static_cast<std::function<void()>*>(state))(); },
            .poll_state = &function_};
  }
  std::vector<double> Encode(const Handle& handle, const EncoderTensors& tensors) const {
    return Values(Encoder::Call(handle, {}, tensors, options).y);
  }
  EncoderTensors RandomModel() {
    const auto weights = [&] {
      return random.List(kLayers, [&](int64_t) { return random.Weight(kWidth, kWidth); });
    };
    return {.ids = random.List(1, [&](int64_t) { return random.Integers({2, 9}, 0, 2047); }),
            .tables = random.List(1, [&](int64_t) { return random.Normal({2048, kWidth}); }),
            .query_weight = weights(),
            .key_weight = weights(),
            .value_weight = weights(),
            .output_weight = weights(),
            .weight1 = weights(),
            .weight2 = weights()};
  }

  Random random{0, DType::kFloat32};
  EncoderOptions options = {.num_layers = kLayers, .d_model = kWidth, .n_heads = 2};
  EncoderTensors model = RandomModel();
  std::vector<double> expected = Encode({}, model);

 private:
  std::function<void()> function_;
};
INSTANTIATE_TEST_SUITE_P(Threads, Poll, testing::Values(1, 3));

TEST_P(Poll, RunsOnTheCallingThreadBeforeEachBlock) {
  std::vector<std::thread::id> threads;
  const Handle handle = Polling([&] { threads.push_back(std::this_thread::get_id()); });
  const auto forward = Encoder::Call(handle, {.save_for_backward = true}, model, options);
  EncoderBackward::Call(handle, {}, {forward, {.y = forward.y}}, options);
  EXPECT_EQ(threads, std::vector(2 * kBlocks, std::this_thread::get_id()));
}

TEST_P(Poll, EndsTheCallAtAnyBlockAndLeavesTheLibraryWhole) {
  for (int64_t last = 1; last <= kBlocks; ++last) {
    int64_t polls = 0;
    const Handle handle = Polling([&] {
      if (++polls == last) throw Stopped();
    });
    EXPECT_THROW(Encode(handle, model), Stopped);
    EXPECT_EQ(polls, last);
    EXPECT_EQ(Encode({.threads = GetParam()}, model), expected);
  }
}

TEST_P(Poll, MayCallTheLibrary) {
  const EncoderTensors other = RandomModel();
  const std::vector<double> of_other = Encode({}, other);
  for (const bool clears : {false, true}) {
    const Handle handle = Polling([&] {
      for (const int threads : {1, 2, 4}) EXPECT_EQ(Encode({.threads = threads}, other), of_other);
      if (clears) clear_cache();
    });
    EXPECT_EQ(Encode(handle, model), expected);
  }
}

}  // namespace
}  // namespace seqfuse::test
