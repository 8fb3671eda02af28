#include "support/answer.h"

#include <gtest/gtest.h>

#include <cmath>
#include <iostream>

namespace seqfuse::test {
namespace {

constexpr double kSensitivitiesAllowed = 4;  // On top of the tolerance.
constexpr int64_t kProblemsPerAllowance = 1000;
constexpr int kNudges = 32;
// Only one nudge in hundreds may take a value across a kink, so a long run looks for longer.
constexpr int kMostNudges = 1024;

// Counts the run's problems and those that needed an allowance, and judges their share at its end.
class Tally : public testing::Environment {
 public:
  int64_t AddProblem() { return problems_++; }

  // A problem counts once, however many results and implementations need the allowance.
  void Allow(int64_t problem, bool unanswerable, const std::string& why) {
    const auto [entry, is_new] = allowed_.try_emplace(problem, unanswerable);
    entry->second |= unanswerable;
    if (is_new) std::cout << "Allowed: " << why << '\n';
  }

  void TearDown() override {
    if (problems_ == 0) return;
    const int64_t unanswerable =
        std::ranges::count_if(allowed_, [](const auto& entry) { return entry.second; });
    std::cout << "Of " << problems_ << " problems, " << std::ssize(allowed_) - unanswerable
              << " needed the allowance for sensitivity, and " << unanswerable
              << " had no right answer.\n";
    EXPECT_LE(std::ssize(allowed_) * kProblemsPerAllowance, problems_)
        << "That is more than 1 in " << kProblemsPerAllowance;
  }

 private:
  int64_t problems_ = 0;
  std::map<int64_t, bool> allowed_;  // Whether each has no right answer.
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): GoogleTest's own main needs it by then.
Tally& tally = *static_cast<Tally*>(testing::AddGlobalTestEnvironment(new Tally));

double RoundingOf(DType data) {
  return data == DType::kBFloat16 ? 0x1p-8 : data == DType::kFloat16 ? 0x1p-11 : 0;
}

// What rounding a product's left operand does to the sums, as a share of the largest. In int8 each
// rotated value is off by at most 1/254 of the largest, which is some 4 times their usual size.
double RoundingOf(Precision precision) {
  return precision >= Precision::kInt8 ? 0x1p-6 : precision == Precision::kBFloat16 ? 0x1p-8 : 0;
}

// A float32 sum of n terms drifts by about sqrt(n) roundings, and each stage rounds its results to
// the dtype once. The 16-bit part grows with the sums only where stages feed rounded terms to them.
// A lower precision rounds up to two operands in each stage, and the stages' errors are
// independent.
double RelativeTolerance(const Conditioning& conditioning, DType data, Precision precision) {
  const double drift = std::sqrt(double(conditioning.longest_sum));
  return conditioning.stages * (kFloat32Rounding * (32 + 8 * drift) +
                                RoundingOf(data) * (conditioning.stages > 1 ? 4 : 1)) +
         2 * RoundingOf(precision) * std::sqrt(double(conditioning.stages));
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

}  // namespace

Answer::Answer(const ErasedProblem& problem, DType data, int seed, bool every_gradient)
    : problem_(problem),
      data_(data),
      seed_(seed),
      every_gradient_(every_gradient),
      results_(RunReference()),
      number_(tally.AddProblem()) {}

Answer::Answer(const ErasedProblem& problem, DType data, int seed, Precision precision)
    : problem_(problem),
      data_(data),
      seed_(seed),
      every_gradient_(false),
      precision_(precision),
      results_(RunReference()),
      number_(tally.AddProblem()) {}

void Answer::Expect(const Results& actual) {
  ASSERT_EQ(actual.size(), results_.size());
  ExpectPart(actual);
}

void Answer::ExpectPart(const Results& actual) {
  for (const auto& [name, values] : actual) {
    const double tolerance = Tolerance(name);
    std::optional<size_t> miss = FirstMiss(name, values, tolerance);
    if (!miss) continue;
    const double& sensitivity = sensitivities_[name];
    const auto fault = [&]() -> std::optional<size_t> {
      if (std::isinf(sensitivity)) return std::nullopt;
      return FirstMiss(name, values, tolerance + kSensitivitiesAllowed * sensitivity);
    };
    while (nudges_ < (Rounds() > 1 ? kMostNudges : kNudges) && fault()) MeasureSensitivities();
    const auto describe = [&](size_t i) {
      return Concat(name, " at ", i, " is ", values[i], ", not ", results_.at(name)[i],
                    ", which is off by ", std::abs(values[i] - results_.at(name)[i]),
                    ". The tolerance is ", tolerance, " and the sensitivity ", sensitivity);
    };
    miss = fault().value_or(*miss);
    ASSERT_FALSE(fault()) << describe(*miss);
    tally.Allow(number_, std::isinf(sensitivity),
                Concat(testing::UnitTest::GetInstance()->current_test_info()->name(), ", seed ",
                       seed_, problem_.hostility, ": ", describe(*miss)));
  }
}

Results Answer::RunReference(Nudge nudge) const {
  const Setup setup = {
      .implementation = detail::ActiveImplementations(*problem_.forward, DeviceType::kCpu).back(),
      .in_float64 = true,
      .nudge = nudge,
      .inference = precision_ != Precision::kExact,
      .precision = precision_,
      .every_gradient = every_gradient_};
  return Pass(problem_, data_, seed_, setup).results;
}

// Relative to the largest value in the result, or to the size of the terms that go into it.
double Answer::Tolerance(const std::string& result) const {
  double scale = TermSize(problem_, result);
  for (const double value : results_.at(result)) {
    if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  return RelativeTolerance(problem_.conditioning, problem_.conditioning.rounded_to.value_or(data_),
                           precision_) *
         scale;
}

// A result is finite where the reference's is, and nowhere else.
std::optional<size_t> Answer::FirstMiss(const std::string& result,
                                        const std::vector<double>& actual, double tolerance) const {
  const bool may_spread =
      problem_.conditioning.spreads_nan && !std::isfinite(problem_.hostility.value);
  const double overflow = data_ == DType::kFloat16 ? 65504 : 0x1p127;
  const std::vector<double>& expected = results_.at(result);
  for (size_t i = 0; i < expected.size(); ++i) {
    const bool right = std::isfinite(actual[i])
                           ? std::abs(actual[i] - expected[i]) <= tolerance
                           : !(std::abs(expected[i]) + tolerance < overflow) || may_spread;
    if (!right) return i;
  }
  return std::nullopt;
}

void Answer::MeasureSensitivities() {
  // A kernel of one stage rounds nothing to 16 bits but its results.
  const double rounding =
      std::max({kFloat32Rounding,
                problem_.conditioning.stages > 1
                    ? RoundingOf(problem_.conditioning.rounded_to.value_or(data_))
                    : 0,
                RoundingOf(precision_)});
  for (const int end = nudges_ + kNudges; nudges_ < end; ++nudges_) {
    for (const auto& [name, moved] : RunReference(Nudge{rounding, nudges_})) {
      const std::vector<double>& centre = results_.at(name);
      double& farthest = sensitivities_[name];
      for (size_t i = 0; i < centre.size(); ++i) {
        if (std::isfinite(moved[i]) != std::isfinite(centre[i])) {
          farthest = HUGE_VAL;
        } else if (std::isfinite(moved[i])) {
          farthest = std::max(farthest, std::abs(moved[i] - centre[i]));
        }
      }
    }
  }
}

}  // namespace seqfuse::test
