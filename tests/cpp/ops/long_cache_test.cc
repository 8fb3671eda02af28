// Caches of several blocks of keys: threads share them, windows slide over them, and they may be
// narrow.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/expect_error.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

using Integers = std::vector<int64_t>;
constexpr int64_t kWidth = 64, kTokens = 600, kWindow = 70;

// A sliding layer and a global one, with three query heads to a key head.
class Decoder {
 public:
  Decoder(Random& random, Precision precision, int64_t head_dim)
      : stack({Layer(random, precision, head_dim, kWindow),
               Layer(random, precision, head_dim, {})}) {}

 private:
  StackBlock Layer(Random& random, Precision precision, int64_t head_dim,
                   std::optional<int64_t> window) {
    return StackBlock::Of<MultiHeadAttention>(
        {.qkv_weight = packed_.emplace_back(random.Weight(10 * head_dim, kWidth), precision),
         .output_weight = packed_.emplace_back(random.Weight(kWidth, 6 * head_dim), precision)},
        {.d_model = kWidth,
         .n_heads = 6,
         .n_key_heads = 2,
         .head_dim = head_dim,
         .causal = true,
         .window_left = window,
         .add_residual = true,
         .norm = Norm::kRms,
         .normalize_before = true});
  }

  std::list<PackedWeight> packed_;

 public:
  Stack stack;
};

struct Arithmetic {
  Precision precision;
  DType data, cache;
  int64_t head_dim;
};
void PrintTo(const Arithmetic& a, std::ostream* out) {
  *out << a.data << " at " << a.precision << " with " << a.cache << " heads of " << a.head_dim;
}

using LongCaches = testing::TestWithParam<Arithmetic>;
INSTANTIATE_TEST_SUITE_P(
    All, LongCaches,
    testing::Values(Arithmetic{Precision::kExact, DType::kFloat32, DType::kFloat32, 16},
                    Arithmetic{Precision::kBFloat16, DType::kFloat32, DType::kFloat32, 20},
                    Arithmetic{Precision::kInt8, DType::kFloat32, DType::kFloat32, 80},
                    Arithmetic{Precision::kInt8, DType::kFloat32, DType::kFloat16, 64},
                    Arithmetic{Precision::kExact, DType::kFloat32, DType::kFloat16, 16},
                    Arithmetic{Precision::kExact, DType::kBFloat16, DType::kBFloat16, 16}));

// Drafting rests on this: a step checks some guessed tokens, and the wrong ones are cropped.
TEST_P(LongCaches, GiveATokenTheSameBitsInAPromptAloneOrInABatch) {
  const auto [precision, data, dtype, head_dim] = GetParam();
  Random random(0, data);
  const Decoder decoder(random, precision, head_dim);
  const Stack& stack = decoder.stack;
  const Tensor x = random.Normal({2, kTokens, kWidth}), wrong = random.Normal({2, 8, kWidth});
  std::vector<int> implementations = Attention::active_implementation_indices();
  implementations.pop_back();  // The reference.
  for (const int index : implementations) {
    StackCache alone(stack, {1, kTokens, dtype});
    const Tensor prompt =
        stack.Call({.threads = 1}, {index}, {.x = x.Slice(0, 1, 1), .cache = &alone});
    if (dtype == data) {
      EXPECT_EQ(Values(prompt), Values(stack.Call({}, {index}, {.x = x.Slice(0, 1, 1)})));
    }
    StackCache both(stack, {2, kTokens + 8, dtype});
    int64_t first = 0;
    for (const int64_t count : {1, 2, 14, 225, 8, 5, 1, 1, 3, 4, 245, 6, 7, 1, 16, 53, 1, 7}) {
      const Handle handle = {.threads = int(random.Between(1, 3))};
      const Tensor y = stack.Call(handle, {index}, {.x = x.Slice(1, first, count), .cache = &both});
      ASSERT_EQ(Values(y.Select(0, 1)), Values(prompt.Slice(1, first, count)))
          << index << ' ' << first;
      stack.Call(handle, {index}, {.x = wrong, .cache = &both});
      both.Crop(first += count);
    }
  }
}

class LongCache : public testing::Test {
 protected:
  // Of both samples, after `first` others.
  std::vector<double> Step(StackCache& on, int64_t first, int64_t count) const {
    return Values(stack.Call({.x = x.Slice(1, first, count), .cache = &on}));
  }
  std::vector<double> Expected(int64_t first, int64_t count) const {
    return Values(whole.Slice(1, first, count));
  }

  Random random{0, DType::kFloat32};
  Decoder decoder{random, Precision::kExact, 64};
  const Stack& stack = decoder.stack;
  Tensor x = random.Normal({2, kTokens, kWidth}), whole = stack.Call({.x = x});
  StackCache cache{stack, {.samples = 2, .capacity = kTokens, .rewind = 10}};
};

TEST_F(LongCache, InFloat16ItHoldsTheRoundedKeys) {
  StackCache narrow(stack, {.samples = 2, .capacity = 50, .dtype = DType::kFloat16});
  const std::vector<double> rounded = Step(narrow, 0, 50), exact = Step(cache, 0, 50);
  for (size_t i = 0; i < exact.size(); ++i) ASSERT_NEAR(rounded[i], exact[i], 4e-3);
  const Array expected(DType::kFloat16, {2, 2, 50, 64});
  Copy(cache.keys(0).Slice(2, 0, 50), expected);
  EXPECT_EQ(Values(narrow.keys(0)), Values(expected));
  StackCache other(stack, {.samples = 2, .capacity = 50, .dtype = DType::kBFloat16});
  ExpectError([&] { Step(other, 0, 1); }, "cache must have dtype float32 or float16, got bfloat16");
}

// The bytes of the pages that hold any of the tensor, and have memory.
int64_t ResidentBytes(const Tensor& tensor) {
  const auto page = static_cast<uintptr_t>(getpagesize());
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  const size_t bytes = address % page + tensor.size() * SizeOf(tensor.dtype);
  std::vector<unsigned char> flags((bytes + page - 1) / page);
  EXPECT_EQ(mincore(reinterpret_cast<void*>(address - address % page), bytes, flags.data()), 0);
  return std::ranges::count_if(flags, [](unsigned char flag) { return flag & 1; }) * int64_t(page);
}

TEST_F(LongCache, ASlidingBlockKeepsOnlyItsWindow) {
  for (int64_t first = 0; first < kTokens; first += 20)
    ASSERT_EQ(Step(cache, first, 20), Expected(first, 20));
  const auto resident = [&](int64_t block) {
    return ResidentBytes(cache.values(block).Select(0, 1).Select(0, 1));
  };
  EXPECT_LE(resident(0), (kWindow + 10 + 64 + 16) * 256 + int64_t{2} * getpagesize());
  EXPECT_GE(resident(1), kTokens * 256);
}

TEST_F(LongCache, ItIsCroppedAsFarAsItRemembers) {
  Step(cache, 0, kWindow + 10);
  EXPECT_EQ(cache.shortest_crop(1), 0);
  Step(cache, kWindow + 10, 400);
  const int64_t shortest = cache.shortest_crop(1);
  EXPECT_LE(shortest, cache.lengths()[1] - 10);
  ExpectError([&] { cache.Crop(Integers{470, shortest - 1}); }, "sample 1 cannot be cropped to",
              ErrorCode::kOutOfRange);
  EXPECT_EQ(cache.lengths()[0], 480);
  cache.Crop(shortest);
  cache.Reserve(kTokens + 1);
  StackCache fork = cache.Fork();
  EXPECT_EQ(Step(fork, shortest, 3), Expected(shortest, 3));
  cache.Crop(0);
  EXPECT_EQ(Step(cache, 0, 5), Expected(0, 5));
  cache.Crop(2);
  EXPECT_EQ(Step(cache, 2, 5), Expected(2, 5));

  StackCache all(stack, {.samples = 2, .capacity = kTokens, .rewind = INT64_MAX});
  Step(all, 0, kTokens);
  all.Crop(100);
  EXPECT_EQ(Step(all, 100, 1), Expected(100, 1));
  ExpectError([&] { StackCache(stack, {.rewind = -1}); }, "rewind must be at least 0");
  ExpectError([&] { all.shortest_crop(2); }, "sample must be from 0 to 1", ErrorCode::kOutOfRange);
}

TEST_F(LongCache, BeamsThatHaveForgottenDifferentTokensMaySwap) {
  StackCache one(stack, {.capacity = kTokens, .rewind = 10});
  stack.Call({.x = x.Select(0, 0).Slice(0, 0, 200), .cache = &one});
  StackCache beams = one.Fork(2);
  const Integers offsets = {0, 0, 300}, lengths = {500, 200};
  stack.Call({.x = x.Select(0, 0).Slice(0, 200, 300),
              .token_offsets = {offsets.data(), {3}},
              .cache = &beams});
  beams.Reorder(Integers{1, 0});
  const Array next(x.dtype, {2, 1, kWidth});
  for (int beam = 0; beam < 2; ++beam)
    Copy(x.Select(0, 0).Slice(0, lengths[beam], 1), next.Select(0, beam));
  const Tensor y = stack.Call({.x = next, .cache = &beams});
  for (int beam = 0; beam < 2; ++beam)
    EXPECT_EQ(Values(y.Select(0, beam)), Values(whole.Select(0, 0).Select(0, lengths[beam])));
}

TEST_F(LongCache, ASlidingBlockMayBeGivenOnlyItsWindow) {
  Step(cache, 0, 300);
  const auto entries = [&](auto read, int64_t window) {
    return std::vector{(cache.*read)(0).Slice(2, 300 - window, window),
                       (cache.*read)(1).Slice(2, 0, 300)};
  };
  StackCache other(stack, {.samples = 2, .capacity = kTokens});
  const auto append = [&](int64_t window) {
    const std::vector<Tensor> keys = entries(&StackCache::keys, window),
                              values = entries(&StackCache::values, window);
    other.Append(keys, values);
  };
  ExpectError([&] { append(kWindow - 1); },
              "keys[0] must be floating-point with shape [2, 2, 300, 64]");
  append(kWindow);
  EXPECT_EQ(other.shortest_crop(0), 300);
  EXPECT_EQ(Step(other, 300, 2), Expected(300, 2));
}

}  // namespace
}  // namespace seqfuse::test
