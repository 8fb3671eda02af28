// Faults that users have reported against similar libraries, each on every implementation.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "base/arithmetic.h"
#include "support/expect_error.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

using Numbers = std::vector<double>;

void ExpectNear(const Tensor& actual, const Numbers& expected, double tolerance = 1e-5) {
  const Numbers values = Values(actual);
  ASSERT_EQ(values.size(), expected.size());
  for (size_t i = 0; i < values.size(); ++i) ASSERT_NEAR(values[i], expected[i], tolerance) << i;
}
void ExpectNear(const Tensor& actual, const Tensor& expected) {
  ExpectNear(actual, Values(expected));
}
void ExpectZero(const Tensor& actual) { EXPECT_EQ(Values(actual), Numbers(actual.size())); }
void Fill(const Tensor& tensor, double value) { Assign(tensor, Numbers(tensor.size(), value)); }

class Cases : public testing::TestWithParam<int> {
 protected:
  template <class Op>
  Op::Tensors Forward(const typename Op::Tensors& tensors,
                      const typename Op::Options& options = {}) const {
    return Op::Call({.threads = 2}, {.implementation_index = GetParam(), .save_for_backward = true},
                    tensors, options);
  }
  template <class Op>
  auto Gradients(const typename Op::Tensors& forward, const typename Op::Tensors& grad,
                 const typename Op::Options& options = {}) const {
    return Operator<Backward<typename Op::Tensors>, typename Op::Options>::Call(
        {.threads = 2}, {.implementation_index = GetParam()}, {forward, grad}, options);
  }

  Tensor Of(const Shape& shape, const Numbers& values, DType dtype = DType::kFloat32) {
    return arrays.emplace_back(FromValues(shape, values, dtype));
  }
  Tensor Zeros(const Shape& shape) { return Of(shape, Numbers(CheckedProduct(shape))); }
  Tensor Dense(const Tensor& view) { return Of(view.shape, Values(view), view.dtype); }
  // Random weights for an LSTM with one input.
  LstmTensors WithWeights(const LstmTensors& others, const LstmOptions& options) {
    if (!weights)
      weights.emplace(random.Normal({FlatLstmWeights::size(1, options)}, 0.5), 1, options);
    return weights->with(others);
  }

  Random random{0, DType::kFloat32};
  std::list<Array> arrays;
  std::optional<FlatLstmWeights> weights;
};

AttentionTensors OperandsFrom(const Tensor& grad_y) {
  return {.query = kAllocate, .key = kAllocate, .value = kAllocate, .y = grad_y};
}

TEST_P(Cases, AQueryThatSeesNoKeyGivesZeros) {
  const Shape shape = {1, 1, 3, 4};
  AttentionTensors t = {.query = random.Normal(shape),
                        .key = random.Normal(shape),
                        .value = random.Normal(shape),
                        .hide_keys = Of({1, 3}, {1, 0, 0}, DType::kBool)};
  const AttentionOptions causal = {.causal = true};
  const auto plain = Forward<Attention>(t, causal);
  t.weights = kAllocate;
  const auto with_weights = Forward<Attention>(t, causal);
  ExpectZero(plain.y.Select(2, 0));
  ExpectZero(with_weights.weights.Select(2, 0));
  EXPECT_EQ(Values(with_weights.y), Values(plain.y));

  const Tensor grad_y = random.Normal(shape);
  Fill(grad_y.Select(2, 0), 0);
  const auto a = Gradients<Attention>(plain, OperandsFrom(grad_y), causal);
  const auto b = Gradients<Attention>(with_weights, OperandsFrom(grad_y), causal);
  ExpectNear(a.grad.query, b.grad.query);  // A NaN is near nothing.
  ExpectNear(a.grad.key, b.grad.key);
  ExpectNear(a.grad.value, b.grad.value);
}

TEST_P(Cases, NanInPaddedKeysAndValuesReachesNothing) {
  const Tensor query = random.Normal({1, 2, 20, 8}), grad_y = random.Normal(query.shape);
  const Tensor key = random.Normal({1, 2, 4, 8}), value = random.Normal(key.shape);
  const auto others = [&](const Tensor& t) {  // Positions 0 and 3.
    Tensor view = t.Slice(2, 0, 2);
    view.strides[2] *= 3;
    return view;
  };
  Fill(key.Slice(2, 1, 2), NAN);
  Fill(value.Slice(2, 1, 2), NAN);
  const auto padded =
      Forward<Attention>({query, key, value, Of({1, 4}, {0, 1, 1, 0}, DType::kBool)});
  const auto without = Forward<Attention>({query, others(key), others(value)});
  ExpectNear(padded.y, without.y);
  const auto a = Gradients<Attention>(padded, OperandsFrom(grad_y));
  const auto b = Gradients<Attention>(without, OperandsFrom(grad_y));
  ExpectNear(a.grad.query, b.grad.query);
  ExpectNear(others(a.grad.key), b.grad.key);
  ExpectNear(others(a.grad.value), b.grad.value);
  ExpectZero(a.grad.key.Slice(2, 1, 2));
  ExpectZero(a.grad.value.Slice(2, 1, 2));
}

TEST_P(Cases, AMaskHidesOrKeepsAsItsNameSays) {
  AttentionTensors t = {Zeros({1, 1, 1, 1}), Zeros({1, 1, 2, 1}), Of({1, 1, 2, 1}, {1, 3})};
  t.hide_pairs = Of({1, 1, 1, 2}, {1, 0}, DType::kBool);
  ExpectNear(Forward<Attention>(t).y, Numbers{3}, 0);
  std::swap(t.hide_pairs, t.keep_pairs);
  ExpectNear(Forward<Attention>(t).y, Numbers{1}, 0);
}

TEST_P(Cases, ACausalMaskIsAlignedToEitherEnd) {
  const Tensor zeros = Zeros({1, 1, 5, 1}), values = Of(zeros.shape, {1, 2, 3, 4, 5});
  const auto attend = [&](int64_t queries, int64_t keys, Alignment alignment) {
    return Forward<Attention>(
        {zeros.Slice(2, 0, queries), zeros.Slice(2, 0, keys), values.Slice(2, 0, keys)},
        {.causal = true, .alignment = alignment});
  };
  ExpectNear(attend(2, 5, Alignment::kEnd).y, Numbers{2.5, 3});
  ExpectNear(attend(2, 5, Alignment::kStart).y, Numbers{1, 1.5});
  ExpectNear(attend(5, 5, Alignment::kEnd).y, Numbers{1, 1.5, 2, 2.5, 3});
  ExpectNear(attend(3, 3, Alignment::kEnd).y, Numbers{1, 1.5, 2});
}

TEST_P(Cases, OddStridesGiveTheBitsOfADenseCopy) {
  const Tensor buffer = Dense(random.Normal({1 + 40 * 46}));
  const Tensor x = buffer.Slice(0, 1, 40 * 46).Unflattened(0, 40, 46).Unsqueezed(0).Unsqueezed(0);
  const Tensor bias = Dense(random.Normal({1, 1, 40, 43})).Slice(3, 0, 40), dense = Dense(x);
  EXPECT_EQ(
      Values(Forward<Attention>({.query = x, .key = x, .value = x, .bias = bias}).y),
      Values(Forward<Attention>({.query = dense, .key = dense, .value = dense, .bias = Dense(bias)})
                 .y));
}

TEST_P(Cases, AMeanFarFromZeroCostsNoAccuracy) {
  ExpectNear(Forward<LayerNorm>({.x = Of({4}, {40000, 40001, 40002, 40003})}).y,
             {-1.3416, -0.4472, 0.4472, 1.3416}, 1e-4);
  // A spread of a few units in the last place, where the mean itself has no float32.
  const Tensor near = Of({7}, {0, 2, 2, 4, 0, 6, 2}), far = Dense(near),
               grad_y = random.Normal({7});
  for (int i = 0; i < 7; ++i) far.at<float>(i) += 0x1p24f;
  const auto a = Forward<LayerNorm>({.x = far, .mean = kAllocate, .variance = kAllocate});
  const auto b = Forward<LayerNorm>({.x = near});
  ExpectNear(a.y, b.y);
  ExpectNear(Gradients<LayerNorm>(a, {.x = kAllocate, .y = grad_y}).grad.x,
             Gradients<LayerNorm>(b, {.x = kAllocate, .y = grad_y}).grad.x);
}

// The squares of the larger rows overflow float32, and those of the smaller ones underflow.
TEST_P(Cases, ANormWithNoEpsilonIsBlindToScale) {
  const Tensor x = random.Normal({3, 37}), grad_y = random.Normal(x.shape);
  const auto scaled = [&](const Tensor& tensor, int exponent) {
    Numbers values = Values(tensor);
    for (double& value : values) value = std::ldexp(value, exponent);
    return Of(tensor.shape, values);
  };
  for (const bool rms : {false, true}) {
    const LayerNormOptions options = {.epsilon = 0, .rms = rms};
    const auto plain = Forward<LayerNorm>({.x = x}, options);
    const auto slopes = Gradients<LayerNorm>(plain, {.x = kAllocate, .y = grad_y}, options);
    for (int exponent = -90; exponent <= 100; ++exponent) {
      SCOPED_TRACE(exponent);
      const Tensor statistics = exponent % 2 == 0 ? kAllocate : Tensor();
      const auto result = Forward<LayerNorm>(
          {.x = scaled(x, exponent), .mean = statistics, .variance = statistics}, options);
      ExpectNear(result.y, plain.y);
      const auto gradients = Gradients<LayerNorm>(result, {.x = kAllocate, .y = grad_y}, options);
      ExpectNear(scaled(gradients.grad.x, exponent), slopes.grad.x);
      if (HasFailure()) return;
    }
  }
}

TEST_P(Cases, ANormOfOneElementPassesNoGradient) {
  const auto result =
      Forward<LayerNorm>({.x = random.Normal({9, 1}), .scale = random.Normal({1}, 1e9)});
  ExpectZero(Gradients<LayerNorm>(result, {.x = kAllocate, .y = random.Normal({9, 1})}).grad.x);
}

// Dropout's factor makes y a rounded multiple of the value, and all the rows would add up its
// error.
TEST_P(Cases, ALoneKeyGetsNoGradient) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    const auto rows = [&](int64_t count) { return random.Normal({1, 2, count, 40}, 1, dtype); };
    const AttentionOptions options = {.dropout = 0.3, .training = true};
    const auto result = Forward<Attention>(
        {.query = rows(300), .key = rows(1), .value = rows(1), .seed = random.Seed()}, options);
    const auto gradients = Gradients<Attention>(result, OperandsFrom(rows(300)), options);
    ExpectZero(gradients.grad.query);
    ExpectZero(gradients.grad.key);
  }
}

TEST_P(Cases, SixteenBitResultsRoundToNearestEven) {
  for (const auto& [dtype, step] :
       {std::pair(DType::kBFloat16, 0x1p-7), std::pair(DType::kFloat16, 0x1p-10)}) {
    const Tensor halves = Of({2}, {step / 2, step / 2}, dtype);
    const auto result = Forward<LayerNorm>(
        {.x = Of({2}, {1, 1 + step}, dtype), .residual = halves, .sum = kAllocate});
    EXPECT_EQ(Values(result.sum), (Numbers{1, 1 + 2 * step}));
  }
}

TEST_P(Cases, AnEmbeddingsGradientHasTheSameBitsEveryTime) {
  int64_t next = 0;
  const Tensor indices = random.With({320}, DType::kInt64, [&] { return double(next++ % 8); });
  const EmbeddingTensors grad = {.weight = random.Poisoned({8, 300}, DType::kFloat32),
                                 .y = random.Normal({320, 300})};
  const Numbers first = Values(Gradients<Embedding>({indices}, grad).grad.weight);
  for (int run = 1; run < 20; ++run) {
    EXPECT_EQ(Values(Gradients<Embedding>({indices}, grad).grad.weight), first);
  }
}

TEST_P(Cases, ABadIndexIsNamedAndTheNextCallWorks) {
  const Tensor table = random.Normal({10, 4});
  const auto look_up = [&](const Numbers& indices) {
    return Forward<Embedding>({Of({std::ssize(indices)}, indices, DType::kInt64), table});
  };
  ExpectError([&] { look_up({3, 10}); }, "got 10 at position [1]", ErrorCode::kOutOfRange);
  ExpectError([&] { look_up({-1}); }, "got -1 at position [0]", ErrorCode::kOutOfRange);
  EXPECT_EQ(Values(look_up({3}).y), Values(table.Select(0, 3)));
}

TEST_P(Cases, EachGeluIsItsOwn) {
  const FeedForwardTensors t = {
      .x = Of({1}, {-3}), .weight1 = Of({1, 1}, {1}), .weight2 = Of({1, 1}, {1})};
  FeedForwardOptions options = {
      .activation = Activation::kGelu, .norm = Norm::kNone, .add_residual = false};
  ExpectNear(Forward<FeedForward>(t, options).y, Numbers{-0.00405}, 5e-6);
  options.activation = Activation::kGeluTanh;
  ExpectNear(Forward<FeedForward>(t, options).y, Numbers{-0.00364}, 5e-6);
}

TEST_P(Cases, AnLstmsPaddingReachesNothingEvenAsNan) {
  const LstmOptions options = {.state_size = 5, .num_layers = 2, .bidirectional = true};
  const Tensor x = Of({4, 1, 1}, {1, 2, NAN, NAN}), grad_y = random.Normal({4, 1, 10});
  LstmTensors t = WithWeights({.x = x.Slice(0, 0, 2), .hy = kAllocate, .cy = kAllocate}, options);
  const auto alone = Forward<Lstm>(t, options);
  t.x = x, t.lengths = Of({1}, {2}, DType::kInt64);
  const auto padded = Forward<Lstm>(t, options);
  ExpectNear(padded.y.Slice(0, 0, 2), alone.y);
  ExpectNear(padded.hy, alone.hy);
  ExpectNear(padded.cy, alone.cy);
  ExpectZero(padded.y.Slice(0, 2, 2));
  const auto a = Gradients<Lstm>(padded, {.x = kAllocate, .y = grad_y}, options);
  const auto b = Gradients<Lstm>(alone, {.x = kAllocate, .y = grad_y.Slice(0, 0, 2)}, options);
  ExpectNear(a.grad.x.Slice(0, 0, 2), b.grad.x);
  ExpectZero(a.grad.x.Slice(0, 2, 2));
}

TEST_P(Cases, AnEmptySampleKeepsItsState) {
  const LstmOptions options = {.state_size = 4};
  const auto state = [&] { return random.Normal({1, 6, 4}); };
  const auto result =
      Forward<Lstm>(WithWeights({.x = random.Normal({3, 6, 1}),
                                 .hx = state(),
                                 .cx = state(),
                                 .lengths = Of({6}, {3, 2, 1, 0, 1, 2}, DType::kInt32),
                                 .hy = kAllocate,
                                 .cy = kAllocate},
                                options),
                    options);
  const auto gradients = Gradients<Lstm>(result,
                                         {.hx = kAllocate,
                                          .cx = kAllocate,
                                          .y = random.Normal({3, 6, 4}),
                                          .hy = state(),
                                          .cy = state()},
                                         options);
  ExpectZero(result.y.Select(1, 3));
  for (const LstmTensors& t : {LstmTensors(result), gradients.grad}) {
    EXPECT_EQ(Values(t.hy.Select(1, 3)), Values(t.hx.Select(1, 3)));
    EXPECT_EQ(Values(t.cy.Select(1, 3)), Values(t.cx.Select(1, 3)));
  }
}

TEST_P(Cases, AResetEqualsTwoSeparateRuns) {
  const LstmOptions options = {.state_size = 4, .bidirectional = true};
  const Tensor x = random.Normal({6, 1, 1}), grad_y = random.Normal({6, 1, 8});
  const Tensor resets = Of({6, 1}, {0, 0, 0, 1, 0, 0}, DType::kBool);
  const auto whole = Forward<Lstm>(WithWeights({.x = x, .resets = resets}, options), options);
  const auto of_whole = Gradients<Lstm>(whole, {.x = kAllocate, .y = grad_y}, options);
  for (const int64_t first : {0, 3}) {
    const auto half = Forward<Lstm>(WithWeights({.x = x.Slice(0, first, 3)}, options), options);
    const auto of_half =
        Gradients<Lstm>(half, {.x = kAllocate, .y = grad_y.Slice(0, first, 3)}, options);
    ExpectNear(whole.y.Slice(0, first, 3), half.y);
    ExpectNear(of_whole.grad.x.Slice(0, first, 3), of_half.grad.x);
  }
}

TEST_P(Cases, WeightsAreNotCached) {
  const LstmOptions options = {.state_size = 4};
  const LstmTensors t = WithWeights({.x = random.Normal({5, 2, 1})}, options);
  EXPECT_EQ(std::ranges::count(Values(Forward<Lstm>(t, options).y), 0), 0);
  for (const TensorList& list : {t.weight_ih, t.weight_hh, t.bias_ih, t.bias_hh}) Fill(list[0], 0);
  ExpectZero(Forward<Lstm>(t, options).y);
}

const auto kName = [](const testing::TestParamInfo<int>& info) {
  return std::string(Linear::implementation_name(info.param));
};
INSTANTIATE_TEST_SUITE_P(, Cases, testing::ValuesIn(Linear::active_implementation_indices()),
                         kName);

// Whether the CPU has a bfloat16 dot product or not. Each product's depth is odd and of two blocks.
TEST_P(Cases, ABFloat16LinearLayerIsTheFloat32OneRoundedOnce) {
  const auto draw = [&](const Shape& shape) {
    return Of(shape, Values(random.Normal(shape)), DType::kBFloat16);
  };
  const Tensor x = draw({301, 259}), weight = draw({277, 259}), grad_y = draw({301, 277});
  const auto results = [&](DType dtype) {
    const auto as = [&](const Tensor& t) { return Of(t.shape, Values(t), dtype); };
    const auto rounded = [&](const Tensor& t) {
      return Values(Of(t.shape, Values(t), DType::kBFloat16));
    };
    const LinearTensors t = {.x = as(x), .weight = as(weight)};
    const auto gradients =
        Gradients<Linear>(t, {.x = kAllocate, .weight = kAllocate, .y = as(grad_y)});
    return std::array{rounded(Forward<Linear>(t).y), rounded(gradients.grad.x),
                      rounded(gradients.grad.weight)};
  };
  EXPECT_TRUE(results(DType::kBFloat16) == results(DType::kFloat32));
}

// A float32 output of 4M elements is stored around the caches, but for the parts of cache lines at
// the ends of its rows.
class StreamedOutput : public Cases {
 protected:
  using Writer = FunctionRef<void(const Tensor& some_rows, int64_t first)>;

  // The output, `offset` floats past a line's edge and `at_once` rows at a time, and one more
  // float.
  static std::vector<uint32_t> Written(const Shape& shape, int64_t offset, int64_t at_once,
                                       Writer write) {
    const int64_t size = CheckedProduct(shape);
    const Array memory(DType::kFloat32, {offset + size + 1});
    std::memset(memory.data, 0xFF, memory.size() * sizeof(float));
    const Tensor output(memory.pointer<float>(offset), shape);
    for (int64_t first = 0; first < shape[0]; first += at_once)
      write(output.Slice(0, first, std::min(at_once, shape[0] - first)), first);
    return {memory.pointer<uint32_t>(offset), memory.pointer<uint32_t>(memory.size())};
  }

  // Rows of 1041 start at every place in a line, and 900 of them are too few to be streamed.
  static constexpr int64_t kRows = 4099, kWidth = 1041;
  static void ExpectSameInPieces(Writer write, const Shape& shape = {kRows, kWidth},
                                 int64_t offset = 0) {
    const std::vector<uint32_t> whole = Written(shape, offset, shape[0], write);
    EXPECT_TRUE(whole == Written(shape, offset, 900, write));
    EXPECT_EQ(whole.back(), ~0U);
  }
};

// Rows of whole lines go four at a time, whether or not the first starts at a line's edge.
TEST_P(StreamedOutput, OfALayerNorm) {
  for (const auto& [shape, offset] : std::initializer_list<std::pair<Shape, int64_t>>{
           {{kRows, kWidth}, 0}, {{87383, 48}, 0}, {{16387, 256}, 5}}) {
    const Tensor rows = Dense(random.Normal({shape[0] + shape[1]}));
    const Tensor scale = random.Normal({shape[1]});
    const auto input = [&](const Tensor& like, int64_t first) {
      return Tensor(rows.pointer<float>(first), like.shape, {1, 1});
    };
    for (const bool adds : {false, true}) {
      const auto forward = [&](const Tensor& y, int64_t first) {
        const Tensor x = input(y, first);
        Forward<LayerNorm>({.x = x, .residual = adds ? x : Tensor(), .scale = scale, .y = y});
      };
      ExpectSameInPieces(forward, shape, offset);
    }
    const auto backward = [&](const Tensor& grad_x, int64_t first) {
      const Tensor x = input(grad_x, first);
      Gradients<LayerNorm>({.x = x, .scale = scale}, {.x = grad_x, .y = x});
    };
    ExpectSameInPieces(backward, shape, offset);
  }
}

TEST_P(StreamedOutput, OfAnEmbedding) {
  const Tensor table = Dense(random.Normal({13, kWidth})),
               indices = random.Integers({kRows}, 0, 12);
  for (const EmbeddingOptions& options :
       {EmbeddingOptions(), EmbeddingOptions{.max_norm = 32, .keep_table = true}}) {
    ExpectSameInPieces([&](const Tensor& y, int64_t first) {
      Forward<Embedding>({indices.Slice(0, first, y.shape[0]), table, y}, options);
    });
  }
}

// Short rows are streamed only if they are whole lines.
TEST_P(StreamedOutput, OfAnLstmsSavedProducts) {
  const LstmOptions options = {.state_size = 12, .bidirectional = true};
  LstmTensors t = WithWeights({.x = random.Normal({340, 129, 1})}, options);
  const auto write = [&](const Tensor& products, int64_t) {
    t.saved_products = products;
    Forward<Lstm>(t, options);
  };
  EXPECT_TRUE(Written({2, 340, 129, 48}, 0, 2, write) == Written({2, 340, 129, 48}, 1, 2, write));
}

INSTANTIATE_TEST_SUITE_P(, StreamedOutput, testing::ValuesIn([] {
                           std::vector<int> tuned = Linear::active_implementation_indices();
                           tuned.pop_back();
                           return tuned;
                         }()),
                         kName);

}  // namespace
}  // namespace seqfuse::test
