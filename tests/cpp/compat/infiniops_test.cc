// The spellings that come from InfiniOps.
#include <gtest/gtest.h>

#include "support/expect_error.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

class InfiniOps : public testing::Test {
 protected:
  std::vector<int64_t> rows = {2, 0, 2};
  Tensor indices = Tensor(rows.data(), {3});
  Array table = FromValues({3, 2}, {1, 2, 3, 4, 5, 6});
  std::vector<double> looked_up = {5, 6, 1, 2, 5, 6};
};

TEST_F(InfiniOps, AnOperatorClearsOnlyItsOwnPlans) {
  clear_cache();
  LayerNorm::Call({.x = table});
  const size_t others = cached_plan_count();
  const auto result = Embedding::Call({.indices = indices, .weight = table});
  Embedding::Call({.indices = indices.Slice(0, 0, 1), .weight = table});
  const Embedding plan = Embedding::Make(result);
  EXPECT_EQ(cached_plan_count(), others + 2);

  Embedding::clear_cache();
  EXPECT_EQ(cached_plan_count(), others);
  plan(result);
  EXPECT_EQ(Values(Embedding::Call(result).y), looked_up);
  EXPECT_EQ(cached_plan_count(), others + 1);
}

TEST_F(InfiniOps, MakeReturnValueAllocatesAndRunsNothing) {
  rows[1] = 3;  // A run would refuse it.
  const auto result = Embedding::MakeReturnValue({.indices = indices, .weight = table});
  EXPECT_EQ(result.y.shape, (Shape{3, 2}));
  rows[1] = 0;
  Embedding::Make(result)(result);
  EXPECT_EQ(Values(result.y), looked_up);

  ExpectError([&] { Linear::MakeReturnValue({.x = table, .weight = table.Transposed()}); },
              "linear: weight must have shape");
}

TEST_F(InfiniOps, MakeReturnValueAllocatesTheSavedState) {
  const LinearOptions options = {.activation = Activation::kRelu};
  const Array x = FromValues({1, 2}, {3, -2}), grad_y = FromValues({1, 3}, {1, 1, 1});
  const auto result =
      Linear::MakeReturnValue({.save_for_backward = true}, {.x = x, .weight = table}, options);
  Linear::Make(result, options)(result);
  const auto gradients =
      LinearBackward::Call({.forward = result, .grad = {.x = kAllocate, .y = grad_y}}, options);
  EXPECT_EQ(Values(result.y), (std::vector<double>{0, 1, 3}));
  EXPECT_EQ(Values(gradients.grad.x), (std::vector<double>{8, 10}));
}

TEST_F(InfiniOps, MakeReturnValueGivesTheCallersOwnType) {
  struct Theirs {
    static Theirs Empty(const Shape& shape, DType dtype, Device device) {
      return {Array(dtype, shape, device)};
    }
    Array array;
  };
  const Theirs y = Embedding::MakeReturnValue<Theirs>({.indices = indices, .weight = table});
  Embedding::Call({.indices = indices, .weight = table, .y = y.array});
  EXPECT_EQ(Values(y.array), looked_up);
  ExpectError([&] { Embedding::MakeReturnValue<Theirs>({.indices = table, .weight = table}); },
              "embedding: indices must");
}

TEST_F(InfiniOps, TheSettersReachTheCall) {
  Config config;
  config.set_implementation_index(Linear::active_implementation_indices().back());
  const auto result = Linear::MakeReturnValue({.x = table, .weight = table});
  const Linear plan = Linear::Make(config, result);
  EXPECT_EQ(Linear::implementation_name(plan.implementation_index()), "reference");

  const size_t bytes = plan.workspace_size_in_bytes();
  const Array workspace(DType::kBool, {static_cast<int64_t>(bytes)});
  Handle handle;
  handle.set_stream(&config);
  handle.set_workspace(workspace.data);
  handle.set_workspace_size_in_bytes(bytes - 1);
  EXPECT_EQ(handle.stream, &config);
  ExpectError([&] { plan(handle, result); }, "workspace");
  handle.set_workspace_size_in_bytes(bytes);
  plan(handle, result);
  EXPECT_EQ(Values(result.y), (std::vector<double>{5, 11, 17, 11, 25, 39, 17, 39, 61}));
}

}  // namespace
}  // namespace seqfuse::test
