// Each kind of mistake, made on each tensor and option of every operator, forward and backward.
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "base/overlap.h"
#include "base/scalar.h"
#include "plan/signature.h"
#include "plan/stamp.h"
#include "support/allocations.h"
#include "support/expect_error.h"
#include "support/pass.h"

namespace seqfuse::test {
namespace {

using detail::Description;
using detail::Option;
using detail::OptionValue;

// A right call, to make wrong ones from.
struct RightCall {
  const Description& description;
  const void* tensors;
  const void* options;
  Random& random;
  std::vector<Argument> arguments = Arguments(description, tensors);

  std::shared_ptr<void> With(const Argument& argument, const Tensor& replacement) const {
    std::shared_ptr<void> edited = description.new_tensors(tensors);
    Replace(random, *argument.slot, argument.entry, edited.get(), replacement);
    return edited;
  }
  std::shared_ptr<const detail::Plan> Plan() const {
    return detail::MakePlan(description, {}, tensors, options);
  }
  void Run(const void* other_tensors, const void* other_options) const {
    detail::AllocateAndCall(description, {}, {}, description.new_tensors(other_tensors).get(),
                            other_options);
  }
  void Run(const Argument& argument, const Tensor& replacement) const {
    Run(With(argument, replacement).get(), options);
  }
  void Run(const Option& option, OptionValue value) const {
    const std::shared_ptr<void> edited = description.new_options(options);
    option.set(edited.get(), value);
    Run(tensors, edited.get());
  }

  Results Snapshot() const {
    Results values;
    for (const Argument& argument : arguments) values[argument.name] = Values(argument.tensor);
    return values;
  }
  void ExpectUntouchedSince(const Results& snapshot) const {
    for (const auto& [name, values] : Snapshot()) {
      EXPECT_TRUE(Same(values, snapshot.at(name))) << name << " was written to";
    }
  }
};

class BadInput : public testing::TestWithParam<Subject> {
 protected:
  static void ForEachCall(int problems, const std::function<void(const RightCall&)>& body) {
    for (int seed = 0; seed < problems * Rounds() && !HasFailure(); ++seed) {
      Random random(seed, DTypeFor(seed));
      const ErasedProblem problem = GetParam().draw(random);
      SCOPED_TRACE(Summary(problem, seed));
      const int first = detail::ActiveImplementations(*problem.forward, DeviceType::kCpu)[0];
      const Pass pass(problem, random.data(), seed,
                      {.implementation = first,
                       .before_each_run = [&](const Description& description, const void* tensors) {
                         SCOPED_TRACE(description.name);
                         body({description, tensors, problem.options.get(), random});
                       }});
    }
  }

  static void ExpectNothingWritten(const std::function<void(const RightCall&)>& mistakes) {
    ForEachCall(12, [&](const RightCall& call) {
      const Results before = call.Snapshot();
      mistakes(call);
      call.ExpectUntouchedSince(before);
    });
  }
};

TEST_P(BadInput, AnOutputThatOverlapsAnotherTensor) {
  ExpectNothingWritten([](const RightCall& call) {
    for (const Argument& output : call.arguments) {
      const Argument& other =
          call.arguments[call.random.Between(0, std::ssize(call.arguments) - 1)];
      if (!Writes(call.description, *output.slot, call.options) || &output == &other ||
          output.tensor.size() == 0 || other.tensor.size() == 0) {
        continue;
      }
      Tensor last = other.tensor;
      while (last.ndim() > 0) last = last.Select(0, last.shape[0] - 1);
      Tensor moved = output.tensor;
      moved.data = reinterpret_cast<void*>(
          RoundDown(reinterpret_cast<intptr_t>(last.data), SizeOf(moved.dtype)));
      if (moved.data == other.tensor.data &&
          detail::Mentions(output.slot->in_place, other.slot->name)) {
        continue;
      }
      ExpectError([&] { call.Run(output, moved); }, " overlaps ");
    }
  });
}

TEST_P(BadInput, AShortOrMisalignedWorkspace) {
  ExpectNothingWritten([](const RightCall& call) {
    const auto plan = call.Plan();
    const size_t bytes = detail::WorkspaceSize(*plan, 2);
    const Array memory(DType::kBool, {static_cast<int64_t>(bytes + kWorkspaceAlignment)});
    const auto run_in = [&](void* start, size_t size) {
      detail::RunPlan(*plan, {.threads = 2, .workspace = start, .workspace_size_in_bytes = size},
                      call.tensors);
    };
    ExpectError([&] { run_in(memory.pointer(32), bytes); }, "the workspace must be aligned");
    if (bytes == 0) return;
    ExpectError([&] { run_in(memory.data, bytes - 1); }, "the workspace must have");
    const Tensor& first = call.arguments[0].tensor;
    if (first.size() > 0) ExpectError([&] { run_in(first.data, bytes); }, "overlaps the workspace");
  });
}

TEST_P(BadInput, ATensorThatDoesNotMatchThePlan) {
  ExpectNothingWritten([](const RightCall& call) {
    const auto plan = call.Plan();
    for (const Argument& argument : call.arguments) {
      const Tensor& right = argument.tensor;
      std::vector<Tensor> wrong = {Tensor(), right.Unsqueezed(0), right, right, right, right};
      wrong[2].dtype = DType::kFloat64;
      wrong[3].device = {DeviceType::kCuda, 0};
      wrong[4].accumulate = !right.accumulate;
      wrong[5].format.layout = WeightFormat::Layout::kPanels;
      for (int axis = 0; axis < right.ndim(); ++axis) {
        ++wrong.emplace_back(right).shape[axis];
        if (right.shape[axis] > 1 && right.size() > 0) ++wrong.emplace_back(right).strides[axis];
      }
      for (const Tensor& tensor : wrong) {
        ExpectError([&] { detail::RunPlan(*plan, {}, call.With(argument, tensor).get()); },
                    argument.name + " does not match the plan");
      }
    }
  });
}

TEST_P(BadInput, SizesOrStridesThatOverflow) {
  ExpectNothingWritten([](const RightCall& call) {
    for (const Argument& argument : call.arguments) {
      for (int axis = 0; axis < argument.tensor.ndim(); ++axis) {
        const int64_t vast = call.random.Pick({int64_t{1} << 57, INT64_MAX, INT64_MIN});
        Tensor wrong = argument.tensor;
        wrong.strides[axis] = vast;
        if (wrong.shape[axis] > 1) ExpectError([&] { call.Run(argument, wrong); }, "overflow");
        wrong = argument.tensor;
        wrong.shape[axis] = vast;
        // The first tensor to disagree with this extent may be another.
        ExpectError([&] { call.Run(argument, wrong); }, call.description.name + ": ");
      }
    }
  });
}

TEST_P(BadInput, AnOptionThatIsNanOrOutOfRange) {
  ExpectNothingWritten([](const RightCall& call) {
    for (const Option& option : call.description.options) {
      std::vector<OptionValue> wrong;
      if (std::holds_alternative<int64_t>(option.type)) {
        wrong = {static_cast<int64_t>(option.low) - 1, static_cast<int64_t>(option.high) + 1};
      } else if (std::holds_alternative<double>(option.type)) {
        wrong = {double{NAN}};
        if (std::isfinite(option.low)) wrong.emplace_back(std::nextafter(option.low, -HUGE_VAL));
        if (std::isfinite(option.high)) wrong.emplace_back(std::nextafter(option.high, HUGE_VAL));
      }
      for (const OptionValue& value : wrong) {
        ExpectError([&] { call.Run(option, value); }, Concat(": ", option.name, ' '));
      }
    }
  });
}

TEST_P(BadInput, AnIndexLengthOrOffsetOutOfRange) {
  ExpectNothingWritten([](const RightCall& call) {
    for (const Argument& argument : call.arguments) {
      if (argument.slot->kind != detail::Kind::kIndex || argument.tensor.size() == 0) continue;
      // The dtype stays, or backward would be refused as another plan's.
      const bool narrow = argument.tensor.dtype == DType::kInt32;
      const int64_t most = narrow ? INT32_MAX : INT64_MAX;
      for (const int64_t wrong : {int64_t{-1}, int64_t{1} << (narrow ? 30 : 32), most, ~most}) {
        const Array entries(argument.tensor.dtype, argument.tensor.shape);
        Copy(argument.tensor, entries);
        const int64_t place = call.random.Between(0, entries.size() - 1);
        if (narrow) {
          entries.pointer<int32_t>()[place] = static_cast<int32_t>(wrong);
        } else {
          entries.pointer<int64_t>()[place] = wrong;
        }
        const std::string message =
            ExpectError([&] { call.Run(argument, entries); }, Concat(wrong, " at position"),
                        ErrorCode::kOutOfRange);
        EXPECT_NE(message.find(argument.slot->name), std::string::npos) << message;
      }
    }
  });
}

// Many of these changes are refused for another reason, such as the shape of the saved state.
TEST_P(BadInput, SavedStateFromAnotherPlan) {
  bool saves = false, noticed = false;
  ExpectNothingWritten([&](const RightCall& call) {
    if (!call.description.is_backward()) return;
    const auto expect = [&](FunctionRef<void()> mistake) {
      noticed |= ExpectError(mistake, "").find("from another plan") != std::string::npos;
    };
    saves =
        std::ranges::count(call.description.slots, detail::Role::kSaved, &detail::Slot::role) > 0;
    if (!saves) return;
    for (const Option& option : call.description.options) {
      const OptionValue old = option.get(call.options);
      OptionValue other = option.type;
      if (const auto* flag = std::get_if<bool>(&old)) other = !*flag;
      if (const auto* integer = std::get_if<int64_t>(&old)) other = *integer + 1;
      if (const auto* real = std::get_if<double>(&old)) other = *real + 0.125;
      expect([&] { call.Run(option, other); });
    }
    for (const Argument& input : call.arguments) {
      if (input.slot->role != detail::Role::kInput || input.slot->is_gradient ||
          input.slot->has(detail::kKept) || input.slot->has(detail::kSeed)) {
        continue;
      }
      expect([&] { call.Run(input, Tensor()); });
    }
  });
  EXPECT_EQ(noticed, saves);
}

// Each allocation of a call that has no plan and no workspace yet fails in turn.
TEST_P(BadInput, AFailedAllocation) {
  ForEachCall(2, [](const RightCall& call) {
    const Results before = call.Snapshot();
    const std::shared_ptr<void> tensors = call.description.new_tensors(call.tensors);
    for (int64_t failures = 0;; ++failures) {
      clear_cache();
      try {
        FailAllocationAfter(failures);
        detail::AllocateAndCall(call.description, {.threads = 2}, {}, tensors.get(), call.options);
        FailAllocationAfter(-1);
        EXPECT_GT(failures, 0);
        return;
      } catch (const std::bad_alloc& error) {
        ASSERT_EQ(error.what(), call.description.name + ": out of memory");
        ASSERT_LE(cached_plan_count(), 1);
      }
      // Damage would stay, so we look only now and then until the plan is made.
      if (failures % 64 == 0 || cached_plan_count() == 1) call.ExpectUntouchedSince(before);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, BadInput, testing::ValuesIn(Subjects()),
                         testing::PrintToStringParamName());

std::set<intptr_t> BytesOf(const Tensor& view) {
  std::set<intptr_t> bytes;
  if (view.ndim() == 0) {
    for (int i = 0; i < SizeOf(view.dtype); ++i)
      bytes.insert(reinterpret_cast<intptr_t>(view.data) + i);
  }
  for (int64_t i = 0; view.ndim() > 0 && i < view.shape[0]; ++i)
    bytes.merge(BytesOf(view.Select(0, i)));
  return bytes;
}

TEST(Overlap, IsFoundExactlyWhenAByteIsShared) {
  Random random(0, DType::kFloat32);
  const auto draw = [&] {
    Shape shape, strides;
    for (int64_t axes = random.Between(0, 3); axes > 0; --axes) {
      shape.push_back(random.Between(1, 4));
      strides.push_back(random.Between(-30, 30));
    }
    return Tensor(reinterpret_cast<void*>(4096 + random.Between(0, 80)),
                  random.Pick({DType::kBool, DType::kFloat16, DType::kFloat32, DType::kInt64}),
                  shape, strides);
  };
  for (int i = 0; i < 20000 * Rounds(); ++i) {
    const Tensor a = draw(), b = draw();
    const std::set<intptr_t> of_a = BytesOf(a);
    ASSERT_EQ(detail::SharesMemory(a, b),
              std::ranges::any_of(BytesOf(b), [&](intptr_t byte) { return of_a.contains(byte); }))
        << a << a.strides << " at " << a.data << " and " << b << b.strides << " at " << b.data;
  }
}

TEST(Overlap, IsSettledForLargeSlicesOfOneArray) {
  const auto every = [](Tensor view, int64_t step, int64_t first) {
    view = view.Slice(0, first, (view.shape[0] - first) / step);
    view.strides[0] *= step;
    return view;
  };
  const Tensor array(nullptr, DType::kFloat32, {1 << 24, 1000, 3072});
  EXPECT_FALSE(detail::SharesMemory(array.Slice(2, 0, 1024), array.Slice(2, 1024, 2048)));
  EXPECT_TRUE(detail::SharesMemory(array.Slice(2, 0, 1025), array.Slice(2, 1024, 2048)));
  EXPECT_FALSE(detail::SharesMemory(array.Slice(1, 0, 7), array.Slice(1, 7, 9).Transposed(0, 2)));
  EXPECT_FALSE(detail::SharesMemory(every(array, 4, 0), every(array, 6, 1)));
  EXPECT_TRUE(detail::SharesMemory(every(array, 4, 0), every(array, 7, 1)));
}

}  // namespace
}  // namespace seqfuse::test
