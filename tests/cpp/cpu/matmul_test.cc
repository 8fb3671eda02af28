// A product's bits depend on neither its microkernel nor the format of its weight.
#include <gtest/gtest.h>

#include "base/weight_format.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

// Each is multiplied in another way: in place, streamed, and in packed blocks.
constexpr std::array<int64_t, 3> kRowCounts = {3, 20, 110};

TEST(Matmul, TakesEverySliceOfAPackedWeight) {
  Random random(0, DType::kFloat32);
  const Tensor weight = random.Weight(70, 260), bias = random.Normal({70});
  const PackedWeight packed(weight);
  for (int64_t begin = 0; begin <= kPanelWidth + 1; ++begin) {
    for (const int64_t count : {int64_t{0}, int64_t{2}, kPanelWidth, 70 - begin}) {
      const Tensor plain = weight.Slice(0, begin, count),
                   slice = SliceOutputs(packed, begin, count);
      ASSERT_EQ(Values(slice), Values(plain));
      for (const int64_t rows : kRowCounts) {
        const Tensor x = random.Normal({rows, 260});
        const auto project = [&](const Tensor& matrix) {
          const auto result =
              Linear::Call({.x = x, .weight = matrix, .bias = bias.Slice(0, begin, count)});
          return Values(result.y);
        };
        ASSERT_EQ(project(slice), project(plain)) << count << " outputs from " << begin;
      }
    }
  }
}

TEST(Matmul, TakesAPackedQkvWeightOfAnyHeadSizes) {
  constexpr int64_t kWidth = 100;
  const MultiHeadAttentionOptions options = {
      .d_model = kWidth, .n_heads = 6, .n_key_heads = 3, .head_dim = 7, .value_dim = 13};
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64}) {
    Random random(0, dtype);
    MultiHeadAttentionTensors plain = {.qkv_weight = random.Weight(6 * 7 + 3 * 7 + 3 * 13, kWidth),
                                       .output_weight = random.Weight(kWidth, 6 * 13)};
    plain.qkv_bias = random.Normal({plain.qkv_weight.shape[0]});
    const PackedWeight stacked(plain.qkv_weight);
    for (const int64_t rows : kRowCounts) {
      plain.query = random.Normal({rows, kWidth});
      plain.key = random.Maybe(random.Normal({rows + 1, kWidth}));
      MultiHeadAttentionTensors packed = plain;
      packed.qkv_weight = stacked;
      const auto expected = MultiHeadAttention::Call(plain, options);
      const auto actual = MultiHeadAttention::Call({.threads = 2}, {}, packed, options);
      EXPECT_EQ(Values(actual.y), Values(expected.y)) << dtype << ", " << rows << " rows";
    }
  }
}

// Where the CPU has a microkernel for bfloat16 values, the first call uses it.
TEST(Matmul, BFloat16ValuesGiveTheSumsOfFloat32Ones) {
  Random random(0, DType::kBFloat16);
  for (const int64_t depth : {96, 257, 601}) {
    const Tensor x = random.Normal({101, depth}), weight = random.Weight(83, depth);
    const Array wide_x = FromValues(x.shape, Values(x));
    const Array wide_weight = FromValues(weight.shape, Values(weight));
    const auto narrow = Linear::Call({.x = x, .weight = weight});
    const auto wide = Linear::Call({.x = wide_x, .weight = wide_weight});
    const Array rounded = FromValues(wide.y.shape, Values(wide.y), DType::kBFloat16);
    EXPECT_EQ(Values(narrow.y), Values(rounded)) << depth;
  }
}

}  // namespace
}  // namespace seqfuse::test
