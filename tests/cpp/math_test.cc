// The vector functions, swept over the whole float range through the operators that use them.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "random_tensors.h"

namespace seqfuse::test {
namespace {

// Every 4099th normal float, of both signs.
Array Sweep() {
  std::vector<double> values;
  for (uint32_t bits = 0x00800000; bits < 0x7F800000; bits += 4099) {
    values.insert(values.end(), {std::bit_cast<float>(bits), -std::bit_cast<float>(bits)});
  }
  return FromValues({std::ssize(values), 1}, values);
}

// |error| <= relative * |value| + absolute. Results below the smallest normal float are flushed.
template <class Function>
void ExpectWithin(double relative, double absolute, const Function& function) {
  const Array x = Sweep();
  const std::vector<int> active = Linear::active_implementation_indices();
  const std::vector<double> exact = function(Config{.implementation_index = active.back()}, x);
  for (const int index : std::span(active).first(active.size() - 1)) {
    const std::vector<double> actual = function(Config{.implementation_index = index}, x);
    for (size_t i = 0; i < exact.size(); ++i) {
      ASSERT_NEAR(actual[i], exact[i], relative * std::abs(exact[i]) + absolute + 0x1p-119)
          << Linear::implementation_name(index) << " at " << x.pointer<float>()[i];
    }
  }
}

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
  ExpectWithin(2 * kUlp, 0,
               [](const Config& config, const Tensor& x) { return CellState(config, x, false); });
}

TEST(Math, TanhIsWithinTwoUlps) {
  ExpectWithin(2 * kUlp, 0,
               [](const Config& config, const Tensor& x) { return CellState(config, x, true); });
}

// Two keys with the biases x and 0, and the values 1 and 0, give e^x / (e^x + 1).
TEST(Math, SoftmaxIsWithinTwoUlpsAndASixteenthOfAnUlpOfOne) {
  ExpectWithin(2 * kUlp, kUlp / 16, [](const Config& config, const Tensor& x) {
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

TEST(Math, ActivationsAndTheirSlopesAreWithinTwoUlpsAndOneUlpOfOne) {
  using enum Activation;
  const Array one = FromValues({1, 1}, {1});
  for (const Activation activation : {kRelu, kGelu, kGeluTanh, kSilu}) {
    for (const bool slope : {false, true}) {
      SCOPED_TRACE(testing::Message() << "activation " << int(activation) << ", slope " << slope);
      ExpectWithin(2 * kUlp, kUlp, [&](Config config, const Tensor& x) {
        config.save_for_backward = true;
        const auto result =
            Linear::Call({}, config, {.x = x, .weight = one}, {.activation = activation});
        if (!slope) return Values(result.y);
        const Tensor ones(one.pointer<float>(), x.shape, {0, 0});
        const auto gradients = LinearBackward::Call(
            {}, config, {result, {.x = kAllocate, .y = ones}}, {.activation = activation});
        return Values(gradients.grad.x);
      });
    }
  }
}

}  // namespace
}  // namespace seqfuse::test
