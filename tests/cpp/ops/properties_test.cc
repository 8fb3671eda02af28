// The properties that every operator has, on every implementation that this machine has.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "support/gpu.h"
#include "support/pass.h"

namespace seqfuse::test {
namespace {

double RoundingOf(DType data) {
  return data == DType::kBFloat16 ? 0x1p-8 : data == DType::kFloat16 ? 0x1p-11 : 0;
}

// Relative to the largest value in a tensor, or to the size of the terms that go into it. A float32
// sum of n terms drifts by about sqrt(n) roundings, and each stage rounds its results to the dtype
// once. The 16-bit part grows with the sums only where stages feed rounded terms to them.
double Tolerance(const Conditioning& conditioning, DType data) {
  const double drift = std::sqrt(double(conditioning.longest_sum));
  return conditioning.stages *
         (0x1p-24 * (32 + 8 * drift) + RoundingOf(data) * (conditioning.stages > 1 ? 4 : 1));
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

// How far the reference's result moves when each input is off by one of the roundings that the
// kernels make. It excuses nothing, but tells a fault from a problem that has no steady answer.
double Sensitivity(const ErasedProblem& problem, DType data, int seed, const std::string& result) {
  const int reference = detail::ActiveImplementations(*problem.forward, DeviceType::kCpu).back();
  const double rounding = std::max(0x1p-24, problem.conditioning.stages > 1 ? RoundingOf(data) : 0);
  const auto run = [&](double nudge, int draw) {
    const Setup setup = {
        .implementation = reference, .in_float64 = true, .nudge = nudge, .nudge_seed = draw};
    return Pass(problem, data, seed, setup).results[result];
  };
  const std::vector<double> centre = run(0, 0);
  double farthest = 0;
  for (int draw = 0; draw < 16; ++draw) {
    const std::vector<double> moved = run(rounding, draw);
    for (size_t i = 0; i < centre.size(); ++i) {
      if (std::isfinite(moved[i]) != std::isfinite(centre[i])) return HUGE_VAL;
      if (std::isfinite(moved[i])) farthest = std::max(farthest, std::abs(moved[i] - centre[i]));
    }
  }
  return farthest;
}

// A result is finite where the reference's is, and nowhere else.
void ExpectNear(const Results& actual, const Results& expected, const ErasedProblem& problem,
                DType data, int seed) {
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
                         << " within " << tolerance << ". Rounding the inputs moves that result by "
                         << Sensitivity(problem, data, seed, name);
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

// Tensor cores take 16-bit operands, so on a GPU each rounding between products is one more stage.
// It can carry a value across a kink, where the gradient jumps, so ReLU and clipping are left to
// float32, which runs the same code.
void AllowForRoundedOperands(ErasedProblem& problem) {
  const std::string& name = problem.forward->name;
  const auto smooth = [](Activation& activation) {
    if (activation == Activation::kRelu) activation = Activation::kGelu;
  };
  if (name == "attention" || name == "linear" || name == "lstm") problem.conditioning.stages += 1;
  if (name == "linear") smooth(static_cast<LinearOptions*>(problem.options.get())->activation);
  if (name == "feed_forward") {
    problem.conditioning.stages += 2;
    smooth(static_cast<FeedForwardOptions*>(problem.options.get())->activation);
  }
  if (name == "lstm") {
    auto& options = *static_cast<LstmOptions*>(problem.options.get());
    options.lstm_state_clip_min = options.lstm_state_clip_max = std::nullopt;
  }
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
      ExpectNear(actual, expected, problem, random.data(), seed);
    }
  };

  // Calls check(trial, the float64 reference's results, an implementation) on a share of a round.
  void ForEachProblem(double share, bool hostile,
                      const std::function<void(const Trial&, const Results&, int)>& check) const {
    for (const int seed : Seeds(share * GetParam().problems)) {
      if (HasFailure() && Rounds() <= 1) return;  // A longer run lists them all.
      Random random(hostile ? ~seed : seed, DTypeFor(seed));
      ErasedProblem problem = GetParam().draw(random);
      if (on_gpu && SizeOf(random.data()) == 2) AllowForRoundedOperands(problem);
      if (hostile) problem.hostility = Hostility::Inflict(problem, random);
      // The reference flushes subnormals to zero. A GPU keeps them, so it is no oracle for those.
      if (on_gpu && std::fpclassify(float(problem.hostility.value)) == FP_SUBNORMAL) continue;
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

  void UseGpu() {
    Random random(0, DType::kFloat32);
    tuned = detail::ActiveImplementations(*GetParam().draw(random).forward, DeviceType::kCuda);
    on_gpu = true;
  }

  std::vector<int> tuned;
  bool on_gpu = false;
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

TEST_P(Properties, GpuMatchesReference) {
  SEQFUSE_SKIP_WITHOUT_GPU();
  UseGpu();
  ForEachProblem(1, false, [&](const Trial& trial, const Results& expected, int index) {
    const size_t gpu = index - tuned[0];
    const Results actual = trial.Run({.gpu = gpu});
    trial.Expect(actual, expected);
    if (trial.seed % 5 == 1) ExpectSameBits(trial.Run({.gpu = gpu}), actual, "each run");
    const Results inferred = trial.Run({.gpu = gpu, .inference = true});
    Results forward;
    for (const auto& [name, _] : inferred) forward[name] = expected.at(name);
    trial.Expect(inferred, forward);
  });
}

TEST_P(Properties, GpuMatchesReferenceOnHostileValues) {
  SEQFUSE_SKIP_WITHOUT_GPU();
  UseGpu();
  ForEachProblem(0.5, true, [&](const Trial& trial, const Results& expected, int index) {
    trial.Expect(trial.Run({.gpu = index - tuned[0]}), expected);
  });
}

// A GPU has kernels of their own for aligned rows, whole tiles and plain options, which random
// problems seldom have all at once.
template <class Op>
void ExpectGpuMatches(Random& random, const typename Op::Tensors& tensors,
                      const typename Op::Options& options, Conditioning conditioning) {
  const detail::Description& forward = Op::description();
  ErasedProblem problem = {&forward, &detail::Describe<Backward<typename Op::Tensors>>(),
                           forward.new_tensors(&tensors), forward.new_options(&options),
                           conditioning};
  if (SizeOf(random.data()) == 2) AllowForRoundedOperands(problem);
  SCOPED_TRACE(Summary(problem, 1));
  const auto run = [&](Setup setup) {
    setup.every_gradient = true;
    return Pass(problem, random.data(), 1, setup).results;
  };
  const Results expected =
      run({.implementation = Op::active_implementation_indices().back(), .in_float64 = true});
  for (size_t gpu = 0; gpu < Op::active_implementation_indices(DeviceType::kCuda).size(); ++gpu) {
    SCOPED_TRACE(gpu);
    ExpectNear(run({.gpu = gpu}), expected, problem, random.data(), 1);
  }
}

class GpuAtRoundSizes : public testing::TestWithParam<DType> {
 protected:
  void SetUp() override { SEQFUSE_SKIP_WITHOUT_GPU(); }
  Random random{0, GetParam()};
};

TEST_P(GpuAtRoundSizes, LayerNorm) {
  for (const int64_t width : {64, 72, 768, 4096, 8192}) {
    const Shape shape = {200'000 / width, width};
    ExpectGpuMatches<LayerNorm>(random,
                                {.x = random.Normal(shape),
                                 .residual = random.Maybe(random.Normal(shape)),
                                 .scale = random.Parameter({width}),
                                 .shift = random.Parameter({width}),
                                 .variance = kAllocate},
                                {.rms = random.Chance()}, {width + shape[0]});
  }
}

TEST_P(GpuAtRoundSizes, FeedForward) {
  for (const bool before : {false, true}) {
    ExpectGpuMatches<FeedForward>(
        random,
        {.x = random.Normal({200, 72}),
         .weight1 = random.Weight(264, 72),
         .bias1 = random.Normal({264}),
         .gate_weight = before ? random.Weight(264, 72) : Tensor(),
         .weight2 = random.Weight(72, 264),
         .bias2 = random.Normal({72}),
         .norm_scale = random.Normal({72}),
         .seed = random.Seed()},
        {.activation = Activation::kGelu, .normalize_before = before, .training = true}, {264});
  }
}

TEST_P(GpuAtRoundSizes, Attention) {
  for (const int64_t depth : {32, 64, 128}) {
    for (const bool causal : {false, true}) {
      if (GetParam() == DType::kFloat32 && depth != 64) continue;  // One kernel takes them all.
      const Shape shape = {1, 1, causal ? 200 : 130, depth};
      ExpectGpuMatches<Attention>(random,
                                  {.query = random.Normal(shape),
                                   .key = random.Normal(shape),
                                   .value = random.Normal(shape)},
                                  {.causal = causal}, {.longest_sum = 200, .stages = 2});
    }
  }
}

void ExpectGpuLstmMatches(Random& random, int64_t steps, int64_t batch, int64_t hidden) {
  const auto weights = [&](int64_t in) {
    return random.List(2, [&](int64_t) { return random.Weight(4 * hidden, in); });
  };
  ExpectGpuMatches<Lstm>(
      random,
      {.x = random.Normal({steps, batch, 8}),
       .hx = random.Normal({2, batch, hidden}),
       .weight_ih = weights(8),
       .weight_hh = weights(hidden),
       .lengths = random.Integers({batch}, 0, steps),
       .resets = random.Flags({steps, batch}, 0.2),
       .seed = random.Seed(),
       .cy = kAllocate},
      {.state_size = hidden, .bidirectional = true, .recurrent_dropout = 0.2, .training = true},
      {4 * hidden});
}

TEST_P(GpuAtRoundSizes, Lstm) {
  for (const int64_t hidden : {24, 96, 160}) ExpectGpuLstmMatches(random, 6, 19, hidden);
}

// On an H100 the persistent kernel takes these, with most of its blocks and shared memory.
TEST_P(GpuAtRoundSizes, WideLstm) {
  for (const auto& [batch, hidden] : {std::pair{64, 384}, {20, 650}, {20, 800}, {3, 1400}})
    ExpectGpuLstmMatches(random, 3, batch, hidden);
}

INSTANTIATE_TEST_SUITE_P(, GpuAtRoundSizes,
                         testing::Values(DType::kFloat32, DType::kBFloat16, DType::kFloat16));

// The gradient of each input matches a central difference in a random direction.
TEST_P(Properties, ReferenceMatchesFiniteDifferences) {
  constexpr double kStep = 1e-7;
  for (const int seed : Seeds(60)) {
    if (HasFailure()) return;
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
