// The properties that every operator has, on every implementation that this machine has.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "support/answer.h"
#include "support/dot_products.h"
#include "support/expect_error.h"
#include "support/gpu.h"

namespace seqfuse::test {
namespace {

void ExpectSameBits(const Results& actual, const Results& expected, const char* change) {
  for (const auto& [name, values] : actual) {
    EXPECT_TRUE(Same(values, expected.at(name))) << name << " changes with " << change;
  }
}

double Dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// Tensor cores take 16-bit operands, as a CPU's bfloat16 dot product does, so there each rounding
// between products is one more stage. It can carry a value across a kink, where the gradient jumps,
// so ReLU and clipping are left to float32, which runs the same code.
void AllowForRoundedOperands(ErasedProblem& problem) {
  const std::string& name = problem.forward->name;
  const auto smooth = [](Activation& activation) {
    if (activation == Activation::kRelu) activation = Activation::kGelu;
  };
  if (detail::Mentions("attention conv1d linear lstm gru rnn", name))
    problem.conditioning.stages += 1;
  if (name == "rnn")
    static_cast<RnnOptions*>(problem.options.get())->nonlinearity = Nonlinearity::kTanh;
  if (name == "linear") smooth(static_cast<LinearOptions*>(problem.options.get())->activation);
  if (name == "feed_forward") {
    problem.conditioning.stages += 2;
    smooth(static_cast<FeedForwardOptions*>(problem.options.get())->activation);
  }
  if (name == "conv1d") smooth(static_cast<Conv1dOptions*>(problem.options.get())->activation);
  if (name == "experts") {
    problem.conditioning.stages += 2;
    smooth(static_cast<ExpertsOptions*>(problem.options.get())->activation);
  }
  if (name == "lstm") {
    auto& options = *static_cast<LstmOptions*>(problem.options.get());
    options.lstm_state_clip_min = options.lstm_state_clip_max = std::nullopt;
  }
}

std::string_view CpuOnlyArgument(const ErasedProblem& problem) {
  return problem.forward->CpuOnlyArgument(problem.tensors.get(), problem.options.get());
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
  };

  // Calls check(trial, its answer, an implementation) on a share of a round.
  void ForEachProblem(double share, bool hostile,
                      const std::function<void(const Trial&, Answer&, int)>& check) const {
    for (const int seed : Seeds(share * GetParam().problems)) {
      if (tuned.empty()) return;                  // The GPU has no kernel for this operator.
      if (HasFailure() && Rounds() <= 1) return;  // A longer run lists them all.
      Random random(hostile ? ~seed : seed, DTypeFor(seed));
      ErasedProblem problem = GetParam().draw(random);
      while (on_gpu && !CpuOnlyArgument(problem).empty()) problem = GetParam().draw(random);
      if (on_gpu ? SizeOf(random.data()) == 2 : random.data() == DType::kBFloat16)
        AllowForRoundedOperands(problem);
      if (hostile) problem.hostility = Hostility::Inflict(problem, random);
      // The reference flushes subnormals to zero. A GPU keeps them, so it is no oracle for those.
      if (on_gpu && std::fpclassify(float(problem.hostility.value)) == FP_SUBNORMAL) continue;
      SCOPED_TRACE(Summary(problem, seed));
      const Trial trial = {problem, random, seed};
      Answer answer(problem, random.data(), seed);
      for (const int index : tuned) {
        SCOPED_TRACE(detail::ImplementationName(*problem.forward, index));
        check(trial, answer, index);
      }
      EXPECT_TRUE(random.GuardsIntact());
    }
  }

  void UseGpu() {
    Random random(0, DType::kFloat32);
    const detail::Description& forward = *GetParam().draw(random).forward;
    on_gpu = !forward.slots.front().has(detail::kCpuOnly);  // Else no call of it runs there.
    tuned = on_gpu ? detail::ActiveImplementations(forward, DeviceType::kCuda) : std::vector<int>();
  }

  std::vector<int> tuned;
  bool on_gpu = false;
  int reference = 0;
};

// Outputs and gradients, whether written, added to or left out.
TEST_P(Properties, TunedMatchesReference) {
  ForEachProblem(1, false, [](const Trial& trial, Answer& answer, int index) {
    const Results actual = trial.Run({.implementation = index});
    answer.Expect(actual);
    const int threads = trial.random.Pick({2, 2, 3, 4, 6});
    ExpectSameBits(trial.Run({.implementation = index, .threads = threads}), actual,
                   "the thread count");
    ExpectSameBits(trial.Run({.implementation = index, .threads = 2, .inference = true}), actual,
                   "packing");
  });
}

TEST_P(Properties, TunedMatchesReferenceOnHostileValues) {
  ForEachProblem(0.5, true, [](const Trial& trial, Answer& answer, int index) {
    answer.Expect(trial.Run({.implementation = index}));
  });
}

// Forward and backward, with the tolerance of bfloat16 tensors.
TEST_P(Properties, AllowingBFloat16MatchesReference) {
  for (const int seed : Seeds(0.1 * GetParam().problems)) {
    if (HasFailure() && Rounds() <= 1) return;
    Random random(seed + 2'000'000, DType::kFloat32);
    ErasedProblem problem = GetParam().draw(random);
    const std::vector<detail::Option>& options = problem.forward->options;
    const auto allow = std::ranges::find(options, true, &detail::Option::allows_bfloat16);
    if (allow == options.end()) return;
    allow->set(problem.options.get(), true);
    AllowForRoundedOperands(problem);
    problem.conditioning.rounded_to = DType::kBFloat16;
    SCOPED_TRACE(Summary(problem, seed));
    const Trial trial = {problem, random, seed};
    const Results actual = trial.Run({.implementation = tuned[0]});
    Answer(problem, random.data(), seed).Expect(actual);
    ExpectSameBits(trial.Run({.implementation = tuned[0], .threads = 3, .inference = true}), actual,
                   "packing or the thread count");
  }
}

// With the CPU's dot products, and without them.
TEST_P(Properties, LowerPrecisionsMatchReference) {
  for (const int seed : Seeds(0.3 * GetParam().problems)) {
    if (HasFailure() && Rounds() <= 1) return;
    Random random(seed + 1'000'000, DTypeFor(seed));
    ErasedProblem problem = GetParam().draw(random);
    const Precision precision =
        random.Pick({Precision::kBFloat16, Precision::kInt8, Precision::kInt4});
    if (!std::ranges::any_of(problem.forward->slots,
                             [](const detail::Slot& slot) { return slot.has(detail::kWeight); })) {
      return;
    }
    if (random.Chance(0.25))
      problem.hostility = Hostility::Inflict(problem, random, /*huge=*/false);
    problem.conditioning.spreads_nan = true;  // A rotation turns an infinity into NaN.
    // No gate damps an RNN's roundings, so each layer is a stage, and the way round through h one.
    if (problem.forward == &Rnn::description())
      problem.conditioning.stages +=
          int(static_cast<RnnOptions*>(problem.options.get())->num_layers);
    SCOPED_TRACE(Concat(Summary(problem, seed), " at ", precision));
    const Trial trial = {problem, random, seed};
    Answer answer(problem, random.data(), seed, precision);
    const WithoutDotProducts older(random.Chance(0.3));
    for (const int index : tuned) {
      SCOPED_TRACE(detail::ImplementationName(*problem.forward, index));
      test::Setup setup = {.implementation = index, .inference = true, .precision = precision};
      const Results actual = trial.Run(setup);
      answer.Expect(actual);
      setup.threads = random.Pick({2, 2, 3, 4, 6});
      ExpectSameBits(trial.Run(setup), actual, "the thread count");
    }
  }
}

TEST_P(Properties, BackwardTakesTheStateThatAnotherImplementationSaved) {
  ForEachProblem(0.04, false, [&](const Trial& trial, Answer& answer, int index) {
    answer.Expect(trial.Run({.implementation = reference, .backward_implementation = index}));
  });
}

TEST_P(Properties, OffsetsPast32BitsChangeNothing) {
  ForEachProblem(0.04, false, [](const Trial& trial, Answer& answer, int index) {
    answer.Expect(trial.Run({.implementation = index, .vast = true}));
  });
}

TEST_P(Properties, GpuMatchesReference) {
  SEQFUSE_SKIP_WITHOUT_GPU();
  UseGpu();
  ForEachProblem(1, false, [&](const Trial& trial, Answer& answer, int index) {
    const size_t gpu = index - tuned[0];
    const Results actual = trial.Run({.gpu = gpu});
    answer.Expect(actual);
    if (trial.seed % 5 == 1) ExpectSameBits(trial.Run({.gpu = gpu}), actual, "each run");
    answer.ExpectPart(trial.Run({.gpu = gpu, .inference = true}));
  });
}

TEST_P(Properties, GpuMatchesReferenceOnHostileValues) {
  SEQFUSE_SKIP_WITHOUT_GPU();
  UseGpu();
  ForEachProblem(0.5, true, [&](const Trial& trial, Answer& answer, int index) {
    answer.Expect(trial.Run({.gpu = index - tuned[0]}));
  });
}

// The plan is refused before any device is looked for.
TEST(CpuOnly, AGpuRefusesWhatItHasNoKernelFor) {
  const auto on_gpu = [](const Shape& shape) {
    return Tensor(nullptr, DType::kFloat32, shape, {}, {DeviceType::kCuda, 0});
  };
  LinearTensors t = {.x = on_gpu({2, 3}), .weight = on_gpu({4, 3}), .y = on_gpu({2, 4})};
  ExpectError([&] { Linear::Make(t, {.activation = Activation::kQuickGelu}); },
              "only the cpu has kernels for this activation", ErrorCode::kUnimplemented);
  t.output_scale = on_gpu({4});
  ExpectError([&] { Linear::Make(t, {}); }, "only the cpu has kernels for this output_scale",
              ErrorCode::kUnimplemented);

  const Tensor x = on_gpu({1, 3, 2}), square = on_gpu({2, 2}), gates = on_gpu({8, 2});
  const RnnTensors rnn = {.x = x, .weight_ih = {&square, 1}, .weight_hh = {&square, 1}, .y = x};
  ExpectError([&] { Rnn::Make(rnn, {.state_size = 2}); },
              "no implementation takes float32 on device cuda", ErrorCode::kUnimplemented);
  const LstmTensors packed = {.x = x,
                              .weight_ih = {&gates, 1},
                              .weight_hh = {&gates, 1},
                              .packed_lengths = Tensor(nullptr, DType::kInt64, {2}, {}, x.device),
                              .y = x};
  ExpectError([&] { Lstm::Make(packed, {.state_size = 2}); },
              "only the cpu has kernels for this packed_lengths", ErrorCode::kUnimplemented);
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
  Answer answer(problem, random.data(), 1, /*every_gradient=*/true);
  for (size_t gpu = 0; gpu < Op::active_implementation_indices(DeviceType::kCuda).size(); ++gpu) {
    SCOPED_TRACE(gpu);
    answer.Expect(Pass(problem, random.data(), 1, {.gpu = gpu, .every_gradient = true}).results);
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
      const Tensor& input = entries[entry];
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
