#include "properties.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <string>

#include "core/scalar.h"
#include "core/signature.h"

namespace seqfuse::test {
namespace {

using detail::Description;
using detail::Role;
using detail::Slot;
using Results = std::map<std::string, std::vector<double>>;

double Rounds() {
  const char* setting = std::getenv("SEQFUSE_TEST_ROUNDS");
  return setting != nullptr ? std::stod(setting) : 1;
}

// Replaces each entry of a slot by what `change` makes of it.
void Rewrite(Random& owner, const Slot& slot, void* tensors, TensorList from,
             const std::function<Tensor(const Tensor&, size_t)>& change) {
  const std::span<Tensor> changed =
      owner.List(std::ssize(from), [&](int64_t entry) { return change(from[entry], entry); });
  std::ranges::copy(changed, slot.Writable(tensors, changed).begin());
}

struct Setup {
  int implementation;
  int threads = 1;
  bool in_float64 = false;
  bool inference = false;  // Forward only, with packed weights and nothing saved.
  bool every_gradient = false;
};

// One forward and backward pass. Its own random choices (layouts, incoming gradients, what is added
// to) depend on the seed alone, so that passes with other setups can be compared with it.
class Pass {
 public:
  Pass(const ErasedProblem& problem, DType data, uint64_t seed, const Setup& setup)
      : problem_(problem),
        setup_(setup),
        data_(data),
        seed_(seed),
        random_(seed, data),
        tensors_(problem.backward->new_tensors(nullptr)) {
    // The backward struct starts with the forward one.
    for (const Slot& slot : problem.forward->slots) {
      Rewrite(random_, slot, tensors_.get(), slot.In(problem.tensors.get()),
              [&](const Tensor& given, size_t) { return Input(slot, given); });
    }
    Run(*problem.forward);
    if (!setup.inference) RunBackward();
    EXPECT_TRUE(random_.GuardsIntact());
  }

  Results results;   // Outputs, gradients, and inputs that were updated.
  Results incoming;  // The gradients given to backward.

 private:
  DType Widened(DType dtype) const {
    return setup_.in_float64 && IsFloat(dtype) ? DType::kFloat64 : dtype;
  }

  Tensor Input(const Slot& slot, const Tensor& given) {
    if (!given) return given;
    if (setup_.inference && slot.has(detail::kWeight))
      return packed_.emplace_back(PackedWeight(given));
    if (Widened(given.dtype) == given.dtype && !slot.has(detail::kUpdated)) return given;
    const Tensor copy = random_.Poisoned(given.shape, Widened(given.dtype));
    Copy(given, copy);
    return copy;
  }

  // Choices about one entry, which are the same in every setup.
  Random About(const std::string& name) const {
    return {seed_ ^ std::hash<std::string>()(name), data_};
  }

  void Allocate(const Description& description) {
    for (const detail::Allocation& wanted : detail::MissingOutputs(
             description, tensors_.get(), problem_.options.get(), !setup_.inference)) {
      Tensor output = random_.Poisoned(wanted.shape, wanted.dtype);
      Random about = About(wanted.slot->EntryName(wanted.entry));
      if (wanted.slot->is_gradient && !setup_.every_gradient && about.Chance(0.2)) {
        Copy(about.Normal(wanted.shape), output);
        output.accumulate = true;
      }
      Rewrite(
          random_, *wanted.slot, tensors_.get(), wanted.slot->In(tensors_.get()),
          [&](const Tensor& old, size_t entry) { return entry == wanted.entry ? output : old; });
    }
  }

  void Run(const Description& description) {
    Allocate(description);
    const auto plan = detail::MakePlan(description, {.implementation_index = setup_.implementation},
                                       tensors_.get(), problem_.options.get());
    const size_t bytes = detail::WorkspaceSize(*plan, setup_.threads);
    constexpr size_t kGuard = 4 * kWorkspaceAlignment;
    const Array workspace(DType::kBool, {static_cast<int64_t>(bytes + 2 * kGuard)});
    auto* start = workspace.pointer<uint8_t>();
    std::memset(start, 0xFF, workspace.size());
    detail::RunPlan(
        *plan,
        {.threads = setup_.threads, .workspace = start + kGuard, .workspace_size_in_bytes = bytes},
        tensors_.get());
    EXPECT_EQ(std::count(start, start + kGuard, 0xFF), kGuard);
    EXPECT_EQ(std::count(start + kGuard + bytes, start + 2 * kGuard + bytes, 0xFF), kGuard);

    for (const Slot& slot : description.slots) {
      if (slot.role == Role::kSaved || !Writes(description, slot, problem_.options.get())) continue;
      const TensorList entries = slot.In(tensors_.get());
      for (size_t entry = 0; entry < entries.size(); ++entry) {
        if (entries[entry]) results[slot.EntryName(entry)] = Values(entries[entry]);
      }
    }
  }

  void RunBackward() {
    const Description& forward = *problem_.forward;
    for (const Slot& slot : problem_.backward->slots) {
      if (!slot.is_gradient) continue;
      const Slot& source = forward.slots[forward.Find(slot.name.substr(std::strlen("grad.")))];
      Rewrite(random_, slot, tensors_.get(), source.In(tensors_.get()),
              [&](const Tensor& of, size_t entry) {
                Random about = About("given " + slot.EntryName(entry));
                if (!of ||
                    (slot.has(detail::kOptional) && !setup_.every_gradient && about.Chance(0.15))) {
                  return Tensor();
                }
                if (slot.role == Role::kOutput) return kAllocate;
                const Tensor gradient = random_.Poisoned(of.shape, of.dtype);
                Copy(about.Normal(of.shape), gradient);
                incoming[source.EntryName(entry)] = Values(gradient);
                return gradient;
              });
    }
    Run(*problem_.backward);
  }

  const ErasedProblem& problem_;
  Setup setup_;
  DType data_;
  uint64_t seed_;
  Random random_;
  std::shared_ptr<void> tensors_;
  std::list<Array> packed_;
};

// Relative to the largest value in a tensor, or to 1, which is the size of the terms that go into
// it. A float32 sum of n terms drifts by about sqrt(n) roundings, and each stage rounds its results
// to the dtype once. The 16-bit part grows with the sums only where stages feed rounded terms to
// them.
double Tolerance(const ErasedProblem& problem, DType data) {
  const double drift = std::sqrt(double(problem.longest_sum));
  const double rounding = data == DType::kBFloat16 ? 0x1p-8 : data == DType::kFloat16 ? 0x1p-11 : 0;
  return problem.stages * (0x1p-24 * (32 + 8 * drift) + rounding * (problem.stages > 1 ? 4 : 1));
}

void ExpectNear(const Results& actual, const Results& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, values] : expected) {
    double scale = 1;
    for (const double value : values) scale = std::max(scale, std::abs(value));
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_NEAR(actual.at(name)[i], values[i], tolerance * scale) << name << " at " << i;
    }
  }
}

void ExpectSameBits(const Results& actual, const Results& expected, const char* change) {
  for (const auto& [name, values] : actual) {
    EXPECT_TRUE(values == expected.at(name)) << name << " changes with " << change;
  }
}

std::string Summary(const ErasedProblem& problem, uint64_t seed) {
  std::string text = Concat("seed ", seed, ":");
  for (const Slot& slot : problem.forward->slots) {
    const TensorList entries = slot.In(problem.tensors.get());
    if (!entries.empty() && entries[0]) text += Concat(' ', slot.name, '=', entries[0]);
  }
  for (const detail::Option& option : problem.forward->options) {
    std::visit(
        [&]<class Value>(Value value) {
          if constexpr (std::is_arithmetic_v<Value>) text += Concat(' ', option.name, '=', value);
        },
        option.get(problem.options.get()));
  }
  return text;
}

double Dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

void ExpectMatchesReference(const Generator& generator, int problems) {
  constexpr std::array kDTypes = {DType::kFloat32, DType::kBFloat16, DType::kFloat32,
                                  DType::kFloat16};
  for (int seed = 0; seed < problems * Rounds() && !testing::Test::HasFailure(); ++seed) {
    Random random(seed, kDTypes[seed % kDTypes.size()]);
    const ErasedProblem problem = generator(random);
    SCOPED_TRACE(Summary(problem, seed));
    std::vector<int> tuned = detail::ActiveImplementations(*problem.forward, DeviceType::kCpu);
    const int reference = tuned.back();
    tuned.pop_back();
    ASSERT_FALSE(tuned.empty());
    const auto run = [&](const Setup& setup) {
      return Pass(problem, random.data(), seed, setup).results;
    };
    const Results expected = run({.implementation = reference, .in_float64 = true});
    for (const int index : tuned) {
      SCOPED_TRACE(detail::ImplementationName(*problem.forward, index));
      const Results actual = run({.implementation = index});
      ExpectNear(actual, expected, Tolerance(problem, random.data()));
      const int threads = random.Pick({2, 2, 3, 4, 6});
      ExpectSameBits(run({.implementation = index, .threads = threads}), actual,
                     "the thread count");
      ExpectSameBits(run({.implementation = index, .threads = 2, .inference = true}), actual,
                     "packing");
    }
    EXPECT_TRUE(random.GuardsIntact());
  }
}

void ExpectMatchesFiniteDifferences(const Generator& generator, int problems) {
  constexpr double kStep = 1e-7;
  for (int seed = 0; seed < problems * Rounds() && !testing::Test::HasFailure(); ++seed) {
    Random random(seed, DType::kFloat64);
    const ErasedProblem problem = generator(random);
    SCOPED_TRACE(Summary(problem, seed));
    const int reference = detail::ActiveImplementations(*problem.forward, DeviceType::kCpu).back();
    const Pass centre(problem, random.data(), seed,
                      {.implementation = reference, .every_gradient = true});
    for (const Slot& slot : problem.forward->slots) {
      const TensorList entries = slot.In(problem.tensors.get());
      if (slot.role != Role::kInput || !slot.differentiable() || entries.empty()) continue;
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
        Rewrite(random, slot, nearby.tensors.get(), entries, [&](const Tensor& old, size_t index) {
          return index == entry ? static_cast<const Tensor&>(array) : old;
        });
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

}  // namespace seqfuse::test
