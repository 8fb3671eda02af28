// The vector functions, swept over the whole float range through the operators that use them.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numbers>

#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

constexpr uint32_t kStride = 4099;  // So that as many rounds try every float.

// Every 4099th finite float of both signs, from another start in each round, and the edges.
Array Sweep(uint32_t round) {
  const auto stride = static_cast<uint32_t>(kStride / std::min(Rounds(), 1.0));
  std::vector<uint32_t> patterns = {0, 0x007FFFFF, 0x00800000, 0x7F7FFFFF};
  for (uint32_t bits = round; bits < 0x7F800000; bits += stride) patterns.push_back(bits);
  const Array x(DType::kFloat32, {2 * std::ssize(patterns), 1});
  for (size_t i = 0; i < patterns.size(); ++i) {
    x.at<float>(2 * i) = std::bit_cast<float>(patterns[i]);
    x.at<float>(2 * i + 1) = -std::bit_cast<float>(patterns[i]);
  }
  return x;
}

// |error| <= relative * |value| + absolute. Results below the smallest normal float are flushed.
void ExpectWithin(double relative, double absolute, const std::function<double(double)>& exact,
                  const std::function<std::vector<double>(const Config&, const Tensor&)>& ours) {
  const std::vector<int> active = Linear::active_implementation_indices();
  for (uint32_t round = 0; round < std::min<double>(Rounds(), kStride); ++round) {
    const Array x = Sweep(round);
    std::vector<double> expected = Values(x);
    std::ranges::transform(expected, expected.begin(), exact);
    for (const int index : std::span(active).first(active.size() - 1)) {
      const std::vector<double> actual = ours({.implementation_index = index}, x);
      for (size_t i = 0; i < expected.size(); ++i) {
        const double bound = relative * std::abs(expected[i]) + absolute + 0x1p-119;
        if (std::abs(actual[i] - expected[i]) <= bound) continue;
        FAIL() << Linear::implementation_name(index) << " at " << x.at<float>(i) << " is off by "
               << (actual[i] - expected[i]) / bound << " times the bound";
      }
    }
  }
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double NormalCdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

constexpr double kUlp = 0x1p-23;

// One step from a zero state leaves sigmoid(i) * tanh(g) in the cell. The other gate is saturated.
std::vector<double> CellState(const Config& config, const Tensor& x, bool through_tanh) {
  const double t = through_tanh ? 1 : 0;
  const std::array<Array, 3> arrays = {FromValues({4, 1}, {1 - t, 0, t, 0}),
                                       FromValues({4, 1}, {0, 0, 0, 0}),
                                       FromValues({4}, {100 * t, 0, 100 * (1 - t), 0})};
  const std::array<Tensor, 3> views = {arrays[0], arrays[1], arrays[2]};
  const LstmTensors tensors = {.x = x,
                               .weight_ih = {&views[0], 1},
                               .weight_hh = {&views[1], 1},
                               .bias_ih = {&views[2], 1},
                               .cy = kAllocate};
  return Values(Lstm::Call({}, config, tensors, {.state_size = 1}).cy);
}

TEST(Math, SigmoidIsWithinTwoUlps) {
  ExpectWithin(2 * kUlp, 0, Sigmoid,
               [](const Config& config, const Tensor& x) { return CellState(config, x, false); });
}

TEST(Math, TanhIsWithinTwoUlps) {
  ExpectWithin(
      2 * kUlp, 0, [](double x) { return std::tanh(x); },
      [](const Config& config, const Tensor& x) { return CellState(config, x, true); });
}

// Two keys with the biases x and 0, and the values 1 and 0, give e^x / (e^x + 1).
TEST(Math, SoftmaxIsWithinTwoUlpsAndASixteenthOfAnUlpOfOne) {
  ExpectWithin(2 * kUlp, kUlp / 16, Sigmoid, [](const Config& config, const Tensor& x) {
    const int64_t rows = x.shape[0];
    const Array zeros = FromValues({1, 1, rows, 1}, std::vector<double>(rows));
    const Array bias = FromValues({1, 1, rows, 2}, std::vector<double>(2 * rows));
    const Array values = FromValues({1, 1, 2, 1}, {1, 0});
    Copy(x, bias.Select(0, 0).Select(0, 0).Slice(1, 0, 1));
    return Values(
        Attention::Call({}, config, {.query = zeros, .key = values, .value = values, .bias = bias})
            .y);
  });
}

// An activation is x * gate(x).
void ExpectActivationWithin(Activation activation, double (*gate)(double),
                            double (*gate_slope)(double)) {
  const Array one = FromValues({1, 1}, {1});
  const LinearOptions options = {.activation = activation};
  const auto forward = [&](Config config, const Tensor& x) {
    config.save_for_backward = true;
    return Linear::Call({}, config, {.x = x, .weight = one}, options);
  };
  ExpectWithin(
      2 * kUlp, kUlp, [&](double x) { return x * gate(x); },
      [&](const Config& config, const Tensor& x) { return Values(forward(config, x).y); });
  ExpectWithin(
      2 * kUlp, kUlp, [&](double x) { return gate(x) + x * gate_slope(x); },
      [&](const Config& config, const Tensor& x) {
        const auto result = forward(config, x);
        const auto gradients = LinearBackward::Call(
            {}, config, {result, {.x = kAllocate, .y = Expanded(one, x.shape)}}, options);
        return Values(gradients.grad.x);
      });
}

constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

TEST(Math, GeluAndItsSlopeAreWithinTwoUlpsAndOneUlpOfOne) {
  ExpectActivationWithin(Activation::kGelu, NormalCdf,
                         [](double x) { return kSqrtTwoOverPi / 2 * std::exp(-x * x / 2); });
}

TEST(Math, GeluTanhAndItsSlopeAreWithinTwoUlpsAndOneUlpOfOne) {
  static constexpr auto kGate = [](double x) {
    return Sigmoid(2 * kSqrtTwoOverPi * (x + 0.044715 * x * x * x));
  };
  ExpectActivationWithin(Activation::kGeluTanh, kGate, [](double x) {
    return kGate(x) * kGate(-x) * 2 * kSqrtTwoOverPi * (1 + 3 * 0.044715 * x * x);
  });
}

// The values go in as the bias, which no precision rounds.
TEST(Math, AtLowerPrecisionsEachGeluIsWithin4TenThousandths) {
  for (const Activation activation : {Activation::kGelu, Activation::kGeluTanh}) {
    const auto exact = [=](double x) {
      const double argument = kSqrtTwoOverPi * (x + 0.044715 * x * x * x);
      return x * (activation == Activation::kGelu ? NormalCdf(x) : Sigmoid(2 * argument));
    };
    ExpectWithin(0, 4e-4, exact, [=](const Config& config, const Tensor& x) {
      const Array nothing(DType::kFloat32, {x.size(), 0});
      const PackedWeight weight(nothing, Precision::kInt8);
      const auto result = Linear::Call(
          {}, config, {.x = nothing.Slice(0, 0, 1), .weight = weight, .bias = x.Select(1, 0)},
          {.activation = activation});
      return Values(result.y);
    });
  }
}

TEST(Math, SiluAndItsSlopeAreWithinTwoUlpsAndOneUlpOfOne) {
  ExpectActivationWithin(Activation::kSilu, Sigmoid,
                         [](double x) { return Sigmoid(x) * Sigmoid(-x); });
}

TEST(Math, QuickGeluAndItsSlopeAreWithinTwoUlpsAndOneUlpOfOne) {
  ExpectActivationWithin(
      Activation::kQuickGelu, [](double x) { return Sigmoid(1.702 * x); },
      [](double x) { return 1.702 * Sigmoid(1.702 * x) * Sigmoid(-1.702 * x); });
}

TEST(Math, ReluAndItsSlopeAreWithinTwoUlpsAndOneUlpOfOne) {
  ExpectActivationWithin(
      Activation::kRelu, [](double x) { return x > 0 ? 1.0 : 0.0; }, [](double) { return 0.0; });
}

}  // namespace
}  // namespace seqfuse::test
