// Products in int8 and bfloat16: their error bounds, and what their bits do not depend on.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "base/int8_format.h"
#include "support/dot_products.h"
#include "support/expect_error.h"
#include "support/pass.h"

namespace seqfuse::test {
namespace {

// Each is multiplied in another way: in place, streamed, tall, and in several blocks.
constexpr std::array<int64_t, 5> kRowCounts = {1, 3, 20, 110, 200};
constexpr std::array<int64_t, 7> kDepths = {64, 65, 127, 384, 513, 1024, 1601};

std::vector<double> Project(const Tensor& x, const Tensor& weight, std::optional<int> index = {}) {
  const auto result = Linear::Call({}, {.implementation_index = index}, {.x = x, .weight = weight});
  return Values(result.y);
}

double Length(const std::vector<double>& matrix, int64_t row, int64_t width, Range part) {
  const auto first = matrix.begin() + row * width + part.begin;
  return std::sqrt(std::inner_product(first, first + part.size(), first, 0.0));
}

double RelativeError(std::vector<double> actual, const std::vector<double>& expected) {
  std::ranges::transform(actual, expected, actual.begin(), std::minus());
  const Range all = {0, std::ssize(actual)};
  return Length(actual, 0, 0, all) / Length(expected, 0, 0, all);
}

// The bound of docs/precision.md, for one token and one output. Rounding to bfloat16 moves a vector
// by at most 2^-8 of its length. In int8, each of a run's n rotated values moves by at most 1/254
// of the largest, which is at most the length of the longest block.
double Bound(Precision precision, const std::vector<double>& x, int64_t token,
             const std::vector<double>& weight, int64_t output, int64_t depth) {
  double bound = 0;
  for (int64_t first = 0; first < depth; first += kInt8Run) {
    const Range run = Range{0, depth}.From(first, kInt8Run);
    const auto moved = [&](const std::vector<double>& matrix, int64_t row) {
      if (precision == Precision::kBFloat16) return 0x1p-8 * Length(matrix, row, depth, run);
      double longest = 0;
      for (int64_t block = first; block < run.end; block += kRotatedBlock)
        longest = std::max(longest, Length(matrix, row, depth, run.From(block, kRotatedBlock)));
      return longest / 254 * std::sqrt(double(RoundUp(run.size(), kRotatedBlock)));
    };
    const double a = Length(x, token, depth, run), b = Length(weight, output, depth, run);
    bound += (a + moved(x, token)) * (b + moved(weight, output)) - a * b * (1 - 0x1p-16);
  }
  return bound;
}

// Multiplies each column by its unit, from 1/1000 to 1000, to this power.
Tensor InUnits(const Tensor& matrix, int power) {
  for (int64_t i = 0; i < matrix.size(); ++i) {
    const int64_t column = i % matrix.shape[1];
    matrix.at<float>(i / matrix.shape[1], column) *=
        std::pow(10.0f, float(power * (column % 7 - 3)));
  }
  return matrix;
}

// Gives every output nearly the same weight for the second input and the last, as GPT-2's head has.
Tensor Shared(const Tensor& weight) {
  for (int64_t row = 0; row < weight.shape[0]; ++row) {
    for (const int64_t column : {int64_t{1}, weight.shape[1] - 1})
      weight.at<float>(row, column) = 0.1f + weight.at<float>(row, column) / 1000;
  }
  return weight;
}

class LowPrecision : public testing::TestWithParam<Precision> {
 protected:
  // Calls check(index) for each microkernel of this precision that the machine can run.
  static void ForEachMicrokernel(const std::function<void(int)>& check) {
    std::vector<int> tuned = Linear::active_implementation_indices();
    tuned.pop_back();
    for (const bool older : {false, true}) {
      const WithoutDotProducts scope(older);
      for (const int index : tuned) {
        SCOPED_TRACE(Concat("implementation ", index, older ? " without dot products" : ""));
        check(index);
      }
    }
  }

  Random random{0, DType::kFloat32};
};

// The errors are independent, so together they stay far below the worst case.
TEST_P(LowPrecision, StaysWithinItsBound) {
  for (const int64_t depth : kDepths) {
    const int64_t rows = kRowCounts[depth % kRowCounts.size()], outputs = 83;
    const Tensor x = random.Normal({rows, depth}), weight = random.Weight(outputs, depth);
    x.at<float>(0, depth / 2) = 1e30f;  // An outlier, and a row of zeros.
    for (int64_t i = 0; rows > 1 && i < depth; ++i) x.at<float>(1, i) = 0;
    const std::vector<double> a = Values(x), b = Values(weight), exact = Project(x, weight);
    std::vector<double> bounds(exact.size());
    for (int64_t i = 0; i < std::ssize(bounds); ++i)
      bounds[i] = Bound(GetParam(), a, i / outputs, b, i % outputs, depth);
    ForEachMicrokernel([&](int index) {
      const PackedWeight packed(weight, GetParam());
      const std::vector<double> actual = Project(x, packed, index);
      double mean_square = 0;
      for (size_t i = 0; i < exact.size(); ++i) {
        ASSERT_LE(std::abs(actual[i] - exact[i]), bounds[i]) << i << " at depth " << depth;
        if (bounds[i] > 0) mean_square += std::pow((actual[i] - exact[i]) / bounds[i], 2);
      }
      EXPECT_LT(mean_square / double(exact.size()), 0.25 / double(depth)) << depth;
      EXPECT_GT(mean_square, 0) << "nothing was rounded";
    });
  }
}

TEST_P(LowPrecision, ATokenHasTheSameBitsInAnyBatch) {
  for (const int64_t depth : {65, 384, 1601}) {
    const Tensor x = random.Normal({400, depth}), weight = random.Weight(600, depth);
    if (depth != 384) Shared(InUnits(weight, -1));
    ForEachMicrokernel([&](int index) {
      const PackedWeight packed(weight, GetParam());
      const std::vector<double> all = Project(x, packed, index);
      for (const int64_t rows : kRowCounts) {
        const auto first = all.begin() + 7 * int64_t{600};
        ASSERT_EQ(Project(x.Slice(0, 7, rows), packed, index),
                  std::vector(first, first + rows * 600))
            << rows << " x " << depth;
      }
    });
  }
}

TEST_P(LowPrecision, WhatIsNotFiniteStaysSoAndStaysInItsToken) {
  const Tensor x = random.Normal({20, 700});
  const Tensor weight = random.Weight(40, 700);
  for (const float spoiler : {NAN, HUGE_VALF, -HUGE_VALF}) {
    ForEachMicrokernel([&](int index) {
      const PackedWeight packed(weight, GetParam());
      const std::vector<double> clean = Project(x, packed, index);
      for (const int64_t place : {0, 511, 699}) {
        const float kept = std::exchange(x.at<float>(5, place), spoiler);
        const std::vector<double> spoiled = Project(x, packed, index);
        x.at<float>(5, place) = kept;
        for (size_t i = 0; i < clean.size(); ++i)
          ASSERT_TRUE(i / 40 == 5 ? !std::isfinite(spoiled[i]) : spoiled[i] == clean[i]) << i;
      }
    });
  }
}

TEST_P(LowPrecision, TakesEverySliceOfAWeight) {
  const PackedWeight packed(InUnits(random.Weight(70, 600), -1), GetParam());
  const Tensor bias = random.Normal({70});
  const std::vector<double> stored = Values(packed);
  for (const int64_t rows : kRowCounts) {
    const Tensor x = random.Normal({rows, 600});
    const auto whole = Linear::Call({.x = x, .weight = packed, .bias = bias});
    for (const auto& [begin, count] : {std::pair{0, 2}, {1, 0}, {3, 9}, {15, 55}, {16, 54}}) {
      const Tensor slice = SliceOutputs(packed, begin, count);
      const auto first = stored.begin() + begin * int64_t{600};
      ASSERT_EQ(Values(slice), std::vector(first, first + count * int64_t{600}));
      const auto part = Linear::Call(
          {.threads = 2}, {}, {.x = x, .weight = slice, .bias = bias.Slice(0, begin, count)});
      ASSERT_EQ(Values(part.y), Values(whole.y.Slice(1, begin, count))) << begin;
    }
  }
}

TEST_P(LowPrecision, UnpacksToNearlyTheWeight) {
  const Tensor weight = random.Normal({35, 777});
  const PackedWeight packed(weight, GetParam());
  const double share = RelativeError(Values(packed), Values(weight));
  EXPECT_LT(share, GetParam() == Precision::kInt8 ? 0x1p-7 : 0x1p-9);
  EXPECT_GT(share, 0);
}

TEST_P(LowPrecision, RefusesWhatCannotBeRounded) {
  const Tensor wide = random.Normal({4, 4}, 1, DType::kFloat64), weight = random.Normal({4, 4});
  ExpectError([&] { const PackedWeight refused(wide, GetParam()); },
              "a float64 weight is always exact");
  const PackedWeight packed(weight, GetParam());
  ExpectError([&] { const PackedWeight refused(packed, GetParam()); }, "packed already");
  Tensor forged = weight;
  forged.format.precision = GetParam();
  ExpectError([&] { Project(weight, forged); }, "has a format that no packed weight");
}

TEST_P(LowPrecision, ANarrowWeightStaysExact) {
  for (const auto& [outputs, inputs] : {std::pair{200, 4}, {200, 63}, {1, 600}, {16, 600}}) {
    const Tensor x = random.Normal({20, inputs}), weight = random.Weight(outputs, inputs);
    const PackedWeight packed(weight, GetParam());
    EXPECT_EQ(packed.format.precision, Precision::kExact);
    EXPECT_EQ(Project(x, packed), Project(x, weight));
  }
  EXPECT_EQ(PackedWeight(random.Weight(17, 64), GetParam()).format.precision, GetParam());
}

// The recurrent weight is zero, so that only the input's product shows.
TEST_P(LowPrecision, ANarrowWeightStaysExactBesideARoundedOne) {
  const std::array plain = {random.Weight(256, 4)}, zeros = {random.Normal({256, 64}, 0)};
  const std::array narrow = {PackedWeight(plain[0], GetParam())},
                   wide = {PackedWeight(zeros[0], GetParam())};
  for (const auto& [steps, batch] : {std::pair{1, 1}, {1, 40}, {30, 1}, {30, 40}}) {
    const Tensor x = random.Normal({steps, batch, 4});
    const auto run = [&](const TensorList& weight_ih, const TensorList& weight_hh) {
      const auto result =
          Lstm::Call({.threads = 2}, {}, {.x = x, .weight_ih = weight_ih, .weight_hh = weight_hh},
                     {.state_size = 64});
      return Values(result.y);
    };
    const std::vector<double> exact = run(plain, zeros);
    EXPECT_LT(RelativeError(run(narrow, wide), exact), 1e-6) << steps << " x " << batch;
    EXPECT_EQ(run(plain, wide), run(narrow, wide));
  }
}

TEST_P(LowPrecision, InputsMayHaveAnyUnits) {
  for (const int64_t depth : kDepths) {
    for (const int64_t outputs : {17, 300}) {
      const Tensor x = InUnits(random.Normal({20, depth}), 1);
      const Tensor weight = InUnits(random.Weight(outputs, depth), -1);
      const PackedWeight packed(weight, GetParam());
      EXPECT_LT(RelativeError(Project(x, packed), Project(x, weight)), 0.015) << depth;
      EXPECT_LT(RelativeError(Values(packed), Values(weight)), 0.015) << depth;
    }
  }
}

TEST_P(LowPrecision, OutputsMayHaveAnyUnits) {
  for (const int power : {0, 1}) {
    const Tensor x = InUnits(random.Normal({200, 128}), power);
    const Tensor weight = InUnits(random.Weight(40, 128), -power);
    for (int64_t i = 0; i < 128; ++i) weight.at<float>(0, i) *= 1e6f;
    const PackedWeight packed(weight, GetParam());
    EXPECT_LT(
        RelativeError(Project(x, SliceOutputs(packed, 1, 39)), Project(x, weight.Slice(0, 1, 39))),
        0.015);
  }
}

// In bfloat16, keys near 300 would be 2 apart.
TEST_P(LowPrecision, AnOffsetOfAllKeysStillCancels) {
  const PackedWeight weight(random.Weight(64, 64), GetParam());
  const Array offset = FromValues({64}, std::vector<double>(64, 300));
  for (const int64_t tokens : {3, 40}) {
    MultiHeadAttentionTensors t = {.query = random.Normal({tokens, 64})};
    t.query_weight = t.key_weight = t.value_weight = t.output_weight = weight;
    const auto plain = MultiHeadAttention::Call(t, {.d_model = 64, .n_heads = 2});
    t.key_bias = offset;
    const auto shifted = MultiHeadAttention::Call(t, {.d_model = 64, .n_heads = 2});
    EXPECT_LT(RelativeError(Values(shifted.y), Values(plain.y)), 0x1p-7) << tokens;
  }
}

// Whether it is alone, padded or packed among others, on any number of threads.
TEST_P(LowPrecision, AnEncodersSampleAlwaysHasTheSameBits) {
  constexpr int64_t kWidth = 96, kLongest = 300;
  const std::vector<PackedWeight> square(2,
                                         PackedWeight(random.Weight(kWidth, kWidth), GetParam())),
      up(2, PackedWeight(random.Weight(700, kWidth), GetParam())),
      down(2, PackedWeight(Shared(random.Weight(kWidth, 700)), GetParam()));
  const std::array tables = {random.Normal({50, kWidth})};
  const auto encode = [&](const Tensor& ids, const Tensor& hidden, const Tensor& offsets,
                          int threads) {
    EncoderTensors t = {
        .ids = {&ids, 1}, .tables = tables, .token_offsets = offsets, .hide_keys = hidden};
    t.query_weight = t.key_weight = t.value_weight = t.output_weight = square;
    t.weight1 = up, t.weight2 = down;
    return Encoder::Call({.threads = threads}, {}, t,
                         {.num_layers = 2, .d_model = kWidth, .n_heads = 3});
  };
  const Tensor ids = random.Integers({2, kLongest}, 0, 49);
  for (const int64_t length : {1, 3, 15, 41, 259}) {
    const auto alone = encode(ids.Slice(0, 0, 1).Slice(1, 0, length), {}, {}, 2);
    const Tensor hidden = random.With(
        {2, kLongest}, DType::kBool,
        [&, place = int64_t{0}]() mutable { return Range{length, kLongest}.contains(place++); });
    const auto padded = encode(ids, hidden, {}, 3);
    EXPECT_EQ(Values(padded.y.Select(0, 0).Slice(0, 0, length)), Values(alone.y)) << length;
    const Array offsets = FromValues({3}, {0, double(length), kLongest}, DType::kInt64);
    const auto packed = encode(ids.Select(0, 0), {}, offsets, 1);
    EXPECT_EQ(Values(packed.y.Slice(0, 0, length)), Values(alone.y)) << length;
  }
}

INSTANTIATE_TEST_SUITE_P(, LowPrecision, testing::Values(Precision::kBFloat16, Precision::kInt8),
                         testing::PrintToStringParamName());

class Int4 : public LowPrecision {};

// Each row count takes another way to decode, and the columns leave a part of a panel.
TEST_F(Int4, HasTheSameBitsInAnyBatchAndOnEveryMicrokernel) {
  for (const int64_t depth : {128, 576, 1601}) {
    const Tensor x = random.Normal({210, depth}), weight = random.Weight(600, depth);
    if (depth != 576) Shared(InUnits(weight, -1));
    const PackedWeight packed(weight, Precision::kInt4);
    ASSERT_EQ(packed.format.precision, Precision::kInt4);
    const std::vector<double> all = Project(x, packed);
    ForEachMicrokernel([&](int index) {
      for (const int64_t rows : {1, 2, 3, 8, 9, 110, 200}) {
        const auto first = all.begin() + 7 * int64_t{600};
        ASSERT_EQ(Project(x.Slice(0, 7, rows), packed, index),
                  std::vector(first, first + rows * 600))
            << rows << " x " << depth;
      }
    });
  }
}

TEST_F(Int4, MultipliesByWhatItUnpacksTo) {
  const Tensor x = random.Normal({5, 1100}), weight = random.Weight(70, 1100);
  const PackedWeight packed(weight, Precision::kInt4);
  const Array unpacked(DType::kFloat32, weight.shape);
  Copy(packed, unpacked);
  // The least that 16 levels can lose of a Gaussian is 9.7%.
  EXPECT_NEAR(RelativeError(Values(unpacked), Values(weight)), 0.097, 0.003);
  EXPECT_LT(RelativeError(Project(x, packed), Project(x, unpacked)), 0x1p-7);
  EXPECT_LT(RelativeError(Project(x, SliceOutputs(packed, 19, 40)),
                          Project(x, unpacked.Slice(0, 19, 40))),
            0x1p-7);
}

TEST_F(Int4, TakesAtMostFourAndAHalfBitsOrElseEight) {
  for (int64_t depth = 64; depth < 1200; depth += 8) {
    const Tensor packed =
        PackedLike(Tensor(nullptr, DType::kFloat32, {4096, depth}), Precision::kInt4);
    const double bits =
        8 * double(PackedBytes(packed) - BalanceBytes(depth)) / double(packed.size());
    EXPECT_TRUE(packed.format.precision == Precision::kInt4
                    ? bits <= 4.5
                    : depth == 64 || (depth % 64 != 0 && depth < 660))
        << depth;
  }
}

TEST_F(Int4, LosesLessIfItKnowsTheSizesOfItsInputs) {
  const Tensor x = random.Normal({40, 512}), weight = random.Weight(64, 512);
  std::vector<float> sizes(512, 1);
  for (int64_t input = 0; input < 512; input += 50) {
    sizes[input] = 30;
    for (int64_t row = 0; row < 40; ++row) x.at<float>(row, input) *= 30;
  }
  const std::vector<double> exact = Project(x, weight);
  const PackedWeight plain(weight, Precision::kInt4), told(weight, Precision::kInt4, sizes);
  EXPECT_LT(RelativeError(Project(x, told), exact), 0.5 * RelativeError(Project(x, plain), exact));
  sizes.pop_back();
  ExpectError([&] { const PackedWeight refused(weight, Precision::kInt4, sizes); },
              "must have 512 entries");
}

TEST_F(Int4, ZerosStayZeroAndWhatIsNotFiniteStaysInItsOutput) {
  const Tensor x = random.Normal({3, 256}), weight = random.Weight(40, 256);
  for (int64_t i = 0; i < 256; ++i) weight.at<float>(0, i) = 0;
  weight.at<float>(1, 7) = NAN, weight.at<float>(2, 200) = HUGE_VALF;
  const PackedWeight packed(weight, Precision::kInt4);
  const std::vector<double> y = Project(x, packed);
  for (size_t i = 0; i < y.size(); ++i)
    EXPECT_TRUE(i % 40 == 0 ? y[i] == 0 : std::isfinite(y[i]) == (i % 40 > 2)) << i;
}

class Int8 : public LowPrecision {};

TEST_F(Int8, EveryMicrokernelGivesTheSameBits) {
  for (const int64_t depth : kDepths) {
    const Tensor weight = random.Weight(150, depth);
    const PackedWeight packed(depth % 2 == 0 ? weight : Shared(InUnits(weight, -1)),
                              Precision::kInt8);
    for (const int64_t rows : kRowCounts) {
      const Tensor x = random.Normal({rows, depth});
      const std::vector<double> expected = Project(x, packed);
      ForEachMicrokernel([&](int index) { ASSERT_EQ(Project(x, packed, index), expected); });
    }
  }
}

// Every microkernel gives the same queries, keys and values, but without dot products the attention
// between them is exact. The longest samples have several blocks of keys and several tasks a head.
TEST_F(Int8, AnEncodersAttentionIsNearlyExactWithEveryMask) {
  constexpr int64_t kWidth = 64, kHeads = 4;
  for (int64_t trial = 0; trial < 36; ++trial) {
    const int64_t tokens = trial < 9 ? 1100 : random.Pick({1, 7, 16, 33, 112, 513});
    MultiHeadAttentionOptions options = {.d_model = kWidth,
                                         .n_heads = kHeads,
                                         .n_key_heads = random.Pick({1, 4}),
                                         .head_dim = random.Pick({20, 32, 48, 88}),
                                         .value_dim = random.Pick({20, 32, 48}),
                                         .scale = random.Maybe(-0.4, 0.2),
                                         .quiet_softmax = random.Chance(0.2)};
    const auto packed = [&](int64_t outputs) {
      return PackedWeight(random.Weight(outputs, kWidth), Precision::kInt8);
    };
    const PackedWeight queries = packed(kHeads * *options.head_dim),
                       keys = packed(*options.n_key_heads * *options.head_dim),
                       values = packed(*options.n_key_heads * *options.value_dim);
    MultiHeadAttentionTensors t = {
        .query = random.Normal({2, tokens, kWidth}),
        .query_weight = queries,
        .key_weight = keys,
        .value_weight = values,
        .output_weight = random.Weight(kWidth, kHeads * *options.value_dim)};
    const int64_t mask = trial % 9;
    if (mask == 1) t.hide_keys = random.Flags({2, tokens}, 0.9);
    if (mask == 2) t.key_score_bias = random.Normal({2, tokens}, 3);
    if (mask == 3) t.keep_pairs = random.Flags({2, 1, tokens, tokens}, 0.01);
    if (mask == 4) t.score_bias = random.Normal({1, 1, tokens, tokens}, 3);
    if (mask == 5 || mask == 6) t.query_lengths = random.Integers({2}, 0, tokens);
    if (mask == 6 || mask == 7) options.window_left = 70, options.window_right = 3;
    if (mask == 8) t.query = t.query.Slice(0, 0, 1), t.query_offsets = random.Offsets(5, tokens);
    const auto run = [&](int threads) {
      return Values(MultiHeadAttention::Call({.threads = threads}, {}, t, options).y);
    };
    const std::vector<double> actual = run(1);
    ASSERT_EQ(run(3), actual) << trial;
    const WithoutDotProducts older;
    const std::vector<double> exact = run(2);
    std::vector<double> errors = actual;
    std::ranges::transform(errors, exact, errors.begin(), std::minus());
    for (int64_t row = 0; row < std::ssize(exact) / kWidth; ++row) {
      ASSERT_LE(Length(errors, row, kWidth, {0, kWidth}),
                0x1p-7 * Length(exact, row, kWidth, {0, kWidth}))
          << "row " << row << " of trial " << trial;
    }
  }
}

// A softmax sees only how the outputs differ, which is far less than what they share.
TEST_F(Int8, WhatAllOutputsShareIsNotRounded) {
  const Tensor x = random.Normal({1, 700}), weight = Shared(random.Weight(300, 700));
  x.at<float>(0, 1) = 900, x.at<float>(0, 699) = 500;
  const PackedWeight packed(weight, Precision::kInt8);
  std::vector<double> actual = Project(x, packed), exact = Project(x, weight);
  for (std::vector<double>* logits : {&actual, &exact}) {
    for (double& logit : *logits) logit -= 140;
  }
  EXPECT_LT(RelativeError(actual, exact), 0.015);
}

// A weight with a few outsize entries, as language models have. They lie in the first run, in the
// third twice, and at the very end.
constexpr std::array<int64_t, 4> kPeakedInputs = {3, 1030, 1100, 1600};
Tensor Peaked(const Tensor& weight) {
  for (const int64_t input : kPeakedInputs) weight.at<float>(input % 50, input) = 0.7f;
  return weight;
}

TEST_F(Int8, AMassiveActivationIsMultipliedExactly) {
  const Tensor weight = Peaked(random.Weight(70, 1601));
  const PackedWeight packed(weight, Precision::kInt8);
  EXPECT_LT(RelativeError(Values(packed), Values(weight)), 0.01);
  for (const int64_t rows : kRowCounts) {
    const Tensor x = random.Normal({rows, 1601});
    for (int64_t row = 0; row < rows; ++row) x.at<float>(row, kPeakedInputs[row % 4]) = 3000;
    const std::vector<double> y = Project(x, packed);
    EXPECT_LT(RelativeError(y, Project(x, weight)), 1e-4) << rows;
    ForEachMicrokernel([&](int index) { ASSERT_EQ(Project(x, packed, index), y); });
    const auto whole = Linear::Call({.x = x, .weight = packed});
    EXPECT_EQ(Project(x, SliceOutputs(packed, 19, 30)), Values(whole.y.Slice(1, 19, 30)));
  }
}

// The block cuts the depth in one way or another, and narrows the hidden values itself.
TEST_F(Int8, AFeedForwardBlockKeepsExactInputsAsALinearLayerDoes) {
  const PackedWeight up(random.Weight(1601, 70), Precision::kInt8),
      down(Peaked(random.Weight(70, 1601)), Precision::kInt8);
  FeedForwardOptions options;
  options.activation = Activation::kNone, options.norm = Norm::kNone, options.add_residual = false;
  for (const int64_t rows : kRowCounts) {
    FeedForwardTensors t = {.x = random.Normal({rows, 70})};
    t.weight1 = up, t.weight2 = down;
    const auto hidden = Linear::Call({.x = t.x, .weight = up});
    for (const int threads : {1, 3}) {
      const auto block = FeedForward::Call({.threads = threads}, {}, t, options);
      ASSERT_EQ(Values(block.y), Project(hidden.y, down)) << rows << " on " << threads;
    }
  }
}

// The column has one outsize entry, or is small.
TEST_F(Int8, AnInputThatItsColumnGivesAwayHidesLessOfTheRest) {
  for (const bool peaked : {false, true}) {
    const Tensor x = random.Normal({50, 512}), weight = random.Weight(1024, 512);
    for (int64_t row = 0; row < 50; ++row) x.at<float>(row, 7) = float(100 + row);
    const auto error = [&] {
      const PackedWeight packed(weight, Precision::kInt8);
      std::vector<double> y = Project(x, packed);
      std::ranges::transform(y, Project(x, weight), y.begin(), std::minus());
      return Length(y, 0, 0, {0, std::ssize(y)});
    };
    const double before = error();
    for (int64_t row = 0; !peaked && row < 1024; ++row) weight.at<float>(row, 7) /= 6;
    if (peaked) weight.at<float>(0, 7) = 0.5f;
    EXPECT_LT(error(), before / 2) << peaked;
  }
}

// Each is balanced in its own way, or not at all.
TEST_F(Int8, WeightsShareARoundedInputOnlyIfTheyRoundItAlike) {
  const std::array weights = {PackedWeight(random.Weight(96, 96), Precision::kInt8),
                              PackedWeight(Shared(random.Weight(96, 96)), Precision::kInt8),
                              PackedWeight(InUnits(random.Weight(96, 96), 1), Precision::kInt8)};
  for (const int64_t rows : kRowCounts) {
    const Tensor x = random.Normal({rows, 96}), other = random.Normal({rows, 96});
    Copy(x, other);
    for (size_t i = 0; i < 9; ++i) {
      const PackedWeight &first = weights[i / 3], &second = weights[i % 3];
      MultiHeadAttentionTensors t = {.query = x};
      t.query_weight = first, t.key_weight = t.value_weight = t.output_weight = second;
      // Causal, so that neither rounds its scores.
      const MultiHeadAttentionOptions causal = {.d_model = 96, .n_heads = 2, .causal = true};
      const auto self = MultiHeadAttention::Call(t, causal);
      t.key = other;
      const auto cross = MultiHeadAttention::Call(t, causal);
      ASSERT_EQ(Values(self.y), Values(cross.y)) << i;

      FeedForwardTensors f = {.x = x};
      f.weight1 = first, f.gate_weight = second, f.weight2 = weights[0];
      FeedForwardOptions options;
      options.activation = Activation::kNone, options.norm = Norm::kNone,
      options.add_residual = false;
      const auto gated = FeedForward::Call({.threads = 2}, {}, f, options);
      std::swap(f.weight1, f.gate_weight);
      const auto swapped = FeedForward::Call({.threads = 1}, {}, f, options);
      ASSERT_EQ(Values(gated.y), Values(swapped.y)) << i;
    }
  }
}

// A block with one value rotates to 64 of one size, so every integer is 127 or -127, and every
// product has the same sign. In one sum these would pass 2^31.
TEST_F(Int8, NothingSaturatesOrOverflows) {
  constexpr int64_t kDepth = 140'032, kRows = kRotatedBlock;
  for (const double sign : {1, -1}) {
    std::vector<double> spikes(kRows * kDepth);
    for (int64_t i = 0; i < std::ssize(spikes); i += kRotatedBlock) spikes[i + i / kDepth] = 1;
    const Array weight = FromValues({kRows, kDepth}, spikes);
    spikes.resize(6 * kDepth);
    for (double& spike : spikes) spike *= sign;
    const Array x = FromValues({6, kDepth}, spikes);
    const PackedWeight packed(weight, Precision::kInt8);
    ForEachMicrokernel([&](int index) {
      const std::vector<double> y = Project(x, packed, index);
      for (size_t i = 0; i < y.size(); ++i)
        ASSERT_NEAR(y[i], i % (kRows + 1) == 0 ? sign * double(kDepth) / kRotatedBlock : 0, 0.02)
            << i;
    });
  }
}

}  // namespace
}  // namespace seqfuse::test
