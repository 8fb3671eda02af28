// Tensors of more than 2^31 elements. The last row of a result must equal that row computed alone.
// The tests take up to 14 GB.
#include <gtest/gtest.h>

#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

constexpr int64_t kRows = 524289, kWidth = 4096;
constexpr Config kSaving = {.save_for_backward = true};

Tensor Last(const Tensor& tensor, int axis = 0) {
  return tensor.Slice(axis, tensor.shape[axis] - 1, 1);
}

void ExpectEndsIn(const Tensor& whole, const Tensor& alone, int axis = 0) {
  const std::vector<double> expected = Values(alone);
  EXPECT_NE(expected, std::vector<double>(expected.size()));
  EXPECT_EQ(Values(Last(whole, axis)), expected);
}

class Large : public testing::Test {
 protected:
  // Each row is a window on one random vector, and starts an element after the one before it.
  Array Rows(int64_t width = kWidth) {
    const Array source =
        FromValues({kRows + width}, Values(random.Normal({kRows + width})), random.data());
    const Array rows(random.data(), {kRows, width});
    Copy(Tensor(source.data, source.dtype, rows.shape, {1, 1}), rows);
    return rows;
  }

  Random random{0, DType::kFloat16};
};

TEST_F(Large, LayerNorm) {
  const Array x = Rows();
  const auto whole = LayerNorm::Call({.x = x}), alone = LayerNorm::Call({.x = Last(x)});
  ExpectEndsIn(whole.y, alone.y);
  const LayerNormOptions rms = {.rms = true};
  const auto of_alone =
      LayerNormBackward::Call({{.x = Last(x)}, {.x = kAllocate, .y = alone.y}}, rms);
  LayerNormBackward::Call({{.x = x}, {.x = whole.y, .y = whole.y}}, rms);
  ExpectEndsIn(whole.y, of_alone.grad.x);
}

TEST_F(Large, Embedding) {
  const Array table = Rows(), indices(DType::kInt32, {kRows});
  for (int32_t i = 0; i < kRows; ++i) indices.at<int32_t>(i) = i;
  const auto whole = Embedding::Call({indices, table});
  ExpectEndsIn(whole.y, Last(table));
  Assign(Last(table), std::vector<double>(kWidth));
  EmbeddingBackward::Call({{indices}, {.weight = table, .y = whole.y}});
  ExpectEndsIn(table, Last(whole.y));
}

TEST_F(Large, LinearFromWideRows) {
  const Array x = Rows();
  const Tensor weight = random.Weight(3, kWidth);
  ExpectEndsIn(Linear::Call({x, weight}).y, Linear::Call({Last(x), weight}).y);
}

TEST_F(Large, LinearToWideRows) {
  const Array x = Rows(3);
  const Tensor weight = random.Weight(kWidth, 3);
  ExpectEndsIn(Linear::Call({x, weight}).y, Linear::Call({Last(x), weight}).y);
}

TEST_F(Large, FeedForwardWithThatManyHiddenValues) {
  const Array x = Rows(4);
  const Tensor weight1 = random.Weight(kWidth, 4), weight2 = random.Weight(4, kWidth);
  const auto run = [&](const Tensor& rows) {
    const auto result =
        FeedForward::Call({}, kSaving, {.x = rows, .weight1 = weight1, .weight2 = weight2});
    const auto gradients = FeedForwardBackward::Call({result, {.x = kAllocate, .y = rows}});
    return std::pair(Values(Last(result.y)), Values(Last(gradients.grad.x)));
  };
  EXPECT_EQ(run(x), run(Last(x)));
}

TEST_F(Large, Attention) {
  const Array rows = Rows();
  const Tensor x = rows.Unflattened(1, 16, 256).Unflattened(2, 4, 64);
  const auto attend = [](const Tensor& t) { return Attention::Call({t, t, t}); };
  ExpectEndsIn(attend(x).y, attend(Last(x)).y);
}

TEST_F(Large, Lstm) {
  const Array rows = Rows();
  const Tensor x = rows.Unflattened(1, 2, kWidth / 2).Transposed(0, 1);
  const LstmOptions options = {.state_size = 2};
  const FlatLstmWeights weights(random.Normal({FlatLstmWeights::size(kWidth / 2, options)}, 0.02),
                                kWidth / 2, options);
  ExpectEndsIn(Lstm::Call(weights.with({.x = x}), options).y,
               Lstm::Call(weights.with({.x = Last(x, 1)}), options).y, 1);
}

}  // namespace
}  // namespace seqfuse::test
