// The properties that every operator has, on every implementation that this machine has.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "pass.h"

namespace seqfuse::test {
namespace {

// Relative to the largest value in a tensor, or to the size of the terms that go into it. A float32
// sum of n terms drifts by about sqrt(n) roundings, and each stage rounds its results to the dtype
// once. The 16-bit part grows with the sums only where stages feed rounded terms to them.
double Tolerance(const Conditioning& conditioning, DType data) {
  const double drift = std::sqrt(double(conditioning.longest_sum));
  const double rounding = data == DType::kBFloat16 ? 0x1p-8 : data == DType::kFloat16 ? 0x1p-11 : 0;
  return conditioning.stages *
         (0x1p-24 * (32 + 8 * drift) + rounding * (conditioning.stages > 1 ? 4 : 1));
}

// The size of the terms that go into a result, which may cancel there.
double TermSize(const ErasedProblem& problem, const std::string& result) {
  double size = 1;
  if (problem.forward == &Attention::description() && result == "grad.bias") {
    // A score's gradient is the difference of two dot products, which nothing scales down.
    size = std::sqrt(
        1.0 + double(static_cast<const AttentionTensors*>(problem.tensors.get())->value.shape[3]));
  }
  const Hostility& hostility = problem.hostility;
  if (hostility.kind != Hostility::kHuge || !result.starts_with("grad.")) return size;
  return size *
         std::pow(hostility.value, hostility.victim == "grad.y" ? 1 : problem.conditioning.degree);
}

// A result is finite where the reference's is, and nowhere else.
void ExpectNear(const Results& actual, const Results& expected, const ErasedProblem& problem,
                DType data) {
  ASSERT_EQ(actual.size(), expected.size());
  const bool may_spread =
      problem.conditioning.spreads_nan && !std::isfinite(problem.hostility.value);
  for (const auto& [name, values] : expected) {
    double scale = TermSize(problem, name);
    for (const double value : values) {
      if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
    }
    const double tolerance = Tolerance(problem.conditioning, data) * scale;
    const double overflow = data == DType::kFloat16 ? 65504 : 0x1p127;
    const std::vector<double>& ours = actual.at(name);
    for (size_t i = 0; i < values.size(); ++i) {
      const bool right = std::isfinite(ours[i])
                             ? std::abs(ours[i] - values[i]) <= tolerance
                             : !(std::abs(values[i]) + tolerance < overflow) || may_spread;
      ASSERT_TRUE(right) << name << " at " << i << " is " << ours[i] << ", not " << values[i]
                         << " within " << tolerance;
    }
  }
}

void ExpectSameBits(const Results& actual, const Results& expected, const char* change) {
  for (const auto& [name, values] : actual) {
    EXPECT_TRUE(Same(values, expected.at(name))) << name << " changes with " << change;
  }
}

double Dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

class Properties : public testing::TestWithParam<Subject> {
 protected:
  void SetUp() override {
    Random random(0, DType::kFloat32);
    tuned = detail::ActiveImplementations(*GetParam().draw(random).forward, DeviceType::kCpu);
    reference = tuned.back();
    tuned.pop_back();
    ASSERT_FALSE(tuned.empty());
  }

  struct Trial {
    const ErasedProblem& problem;
    Random& random;
    int seed;

    Results Run(const test::Setup& setup) const {
      return Pass(problem, random.data(), seed, setup).results;
    }
    void Expect(const Results& actual, const Results& expected) const {
      ExpectNear(actual, expected, problem, random.data());
    }
  };

  // Calls check(trial, the float64 reference's results, an implementation) on a share of a round.
  void ForEachProblem(double share, bool hostile,
                      const std::function<void(const Trial&, const Results&, int)>& check) const {
    for (int seed = 0; seed < share * GetParam().problems * Rounds() && !HasFailure(); ++seed) {
      Random random(hostile ? ~seed : seed, DTypeFor(seed));
      ErasedProblem problem = GetParam().draw(random);
      if (hostile) problem.hostility = Hostility::Inflict(problem, random);
      SCOPED_TRACE(Summary(problem, seed));
      const Trial trial = {problem, random, seed};
      const Results expected = trial.Run({.implementation = reference, .in_float64 = true});
      for (const int index : tuned) {
        SCOPED_TRACE(detail::ImplementationName(*problem.forward, index));
        check(trial, expected, index);
      }
      EXPECT_TRUE(random.GuardsIntact());
    }
  }

  std::vector<int> tuned;
  int reference = 0;
};

// Outputs and gradients, whether written, added to or left out.
TEST_P(Properties, TunedMatchesReference) {
  ForEachProblem(1, false, [](const Trial& trial, const Results& expected, int index) {
    const Results actual = trial.Run({.implementation = index});
    trial.Expect(actual, expected);
    const int threads = trial.random.Pick({2, 2, 3, 4, 6});
    ExpectSameBits(trial.Run({.implementation = index, .threads = threads}), actual,
                   "the thread count");
    ExpectSameBits(trial.Run({.implementation = index, .threads = 2, .inference = true}), actual,
                   "packing");
  });
}

TEST_P(Properties, TunedMatchesReferenceOnHostileValues) {
  ForEachProblem(0.5, true, [](const Trial& trial, const Results& expected, int index) {
    trial.Expect(trial.Run({.implementation = index}), expected);
  });
}

TEST_P(Properties, BackwardTakesTheStateThatAnotherImplementationSaved) {
  ForEachProblem(0.04, false, [&](const Trial& trial, const Results& expected, int index) {
    trial.Expect(trial.Run({.implementation = reference, .backward_implementation = index}),
                 expected);
  });
}

TEST_P(Properties, OffsetsPast32BitsChangeNothing) {
  ForEachProblem(0.04, false, [](const Trial& trial, const Results& expected, int index) {
    trial.Expect(trial.Run({.implementation = index, .vast = true}), expected);
  });
}

// The gradient of each input matches a central difference in a random direction.
TEST_P(Properties, ReferenceMatchesFiniteDifferences) {
  constexpr double kStep = 1e-7;
  for (int seed = 0; seed < 60 * Rounds() && !HasFailure(); ++seed) {
    Random random(seed, DType::kFloat64);
    const ErasedProblem problem = GetParam().draw(random);
    SCOPED_TRACE(Summary(problem, seed));
    const Pass centre(problem, random.data(), seed,
                      {.implementation = reference, .every_gradient = true});
    for (const detail::Slot& slot : problem.forward->slots) {
      const TensorList entries = slot.In(problem.tensors.get());
      if (slot.role != detail::Role::kInput || !slot.differentiable() || entries.empty()) continue;
      const size_t entry = random.Between(0, std::ssize(entries) - 1);
      const Tensor input = entries[entry];
      if (!input) continue;
      const std::vector<double> direction = Values(random.Normal(input.shape));
      const auto loss = [&](double step) {
        std::vector<double> moved = Values(input);
        for (size_t i = 0; i < moved.size(); ++i) moved[i] += step * direction[i];
        const Array array = FromValues(input.shape, moved, DType::kFloat64);
        ErasedProblem nearby = problem;
        nearby.tensors = problem.forward->new_tensors(problem.tensors.get());
        Replace(random, slot, entry, nearby.tensors.get(), array);
        const Pass pass(nearby, random.data(), seed,
                        {.implementation = reference, .inference = true});
        double total = 0;
        for (const auto& [name, gradient] : centre.incoming)
          total += Dot(gradient, pass.results.at(name));
        return total;
      };
      const double slope = Dot(centre.results.at("grad." + slot.EntryName(entry)), direction);
      EXPECT_NEAR((loss(kStep) - loss(-kStep)) / (2 * kStep), slope, 1e-5 * (1 + std::abs(slope)))
          << slot.EntryName(entry);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Properties, testing::ValuesIn(Subjects()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace seqfuse::test
