// Plans, the cache, workspaces, implementations and errors.
#include <gtest/gtest.h>

#include <cmath>

#include "plan/plan_cache.h"
#include "support/expect_error.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

class Framework : public testing::Test {
 protected:
  Array x = FromValues({2, 2}, {1, 3, 8, 4});
  Array y = FromValues({2, 2}, {7, 7, 7, 7});
  std::vector<double> untouched = {7, 7, 7, 7}, normalized = {-1, 1, 1, -1};
  LayerNormOptions exact = {.epsilon = 0};
};

TEST_F(Framework, ADescriptionRefusesAMisspeltSlot) {
  const auto expect_refused = [](const auto& misspell) {
    detail::Description description = LayerNorm::description();
    misspell(description.implementations[0].abilities, description.slots.back());
    ExpectError([&] { description.Finish(); }, "layer_norm has no slot named residue");
  };
  expect_refused([](Abilities& can, auto&) { can.any_dtype = "x residue"; });
  expect_refused([](Abilities& can, auto&) { can.any_strides = "residue"; });
  expect_refused([](Abilities& can, auto&) { can.adds_to = "residue y"; });
  expect_refused([](auto&, detail::Slot& slot) { slot.like_name = "residue"; });
  expect_refused([](auto&, detail::Slot& slot) { slot.in_place = "x residue"; });
}

TEST_F(Framework, APlanIsMadeFromLayoutsAndRunsOnAnyMemory) {
  const Tensor layout(nullptr, DType::kFloat32, {2, 2});
  const LayerNorm plan = LayerNorm::Make({.x = layout, .y = layout}, exact);
  plan({.x = x, .y = y});
  EXPECT_EQ(Values(y), normalized);
  ExpectError([&] { plan({.x = x.Transposed(), .y = y}); },
              "layer_norm: x does not match the plan");
  ExpectError([&] { plan({.x = x, .residual = x, .y = y}); }, "residual does not match the plan");
  ExpectError([&] { plan({.x = x}); }, "y does not match the plan");
  ExpectError([&] { plan({.x = layout, .y = y}); }, "x has no data");
}

TEST_F(Framework, CallAllocatesWhatIsRequiredOrAskedFor) {
  const auto result = LayerNorm::Call({.x = x, .variance = kAllocate}, exact);
  EXPECT_EQ(Values(result.y), normalized);
  EXPECT_EQ(Values(result.variance), (std::vector<double>{1, 4}));
  EXPECT_FALSE(result.mean);
  ExpectError([&] { LayerNorm::Make({.x = x}); }, "y is required");
}

TEST_F(Framework, AllocatedStatisticsFollowTheDatasOrderOfAxes) {
  const Array batch_first = FromValues({3, 5, 4}, std::vector<double>(60));
  const auto result = LayerNorm::Call({.x = batch_first.Transposed(0, 1), .mean = kAllocate});
  EXPECT_EQ(result.mean.shape, (Shape{5, 3}));
  EXPECT_EQ(result.mean.strides, (Shape{1, 5}));
}

TEST_F(Framework, TheCacheHasExactKeysAndABound) {
  clear_cache();
  for (const double epsilon : {1e-5, 1e-5, std::nextafter(1e-5, 1)}) {
    LayerNorm::Call({.x = x, .y = y}, {.epsilon = epsilon});
  }
  LayerNorm::Call({.x = y, .y = x});
  EXPECT_EQ(cached_plan_count(), 2);
  for (int i = 0; i < 5000; ++i) LayerNorm::Call({.x = x, .y = y}, {.epsilon = double(i)});
  EXPECT_EQ(cached_plan_count(), detail::kPlanCacheCapacity);
  clear_cache();
  EXPECT_EQ(cached_plan_count(), 0);
}

TEST_F(Framework, TheFirstImplementationToAcceptRuns) {
  const std::vector<int> active = LayerNorm::active_implementation_indices();
  ASSERT_GE(active.size(), 2);
  EXPECT_EQ(LayerNorm::implementation_name(active.back()), "reference");
  const Array wide(DType::kFloat64, {2, 2});
  EXPECT_EQ(LayerNorm::Make({.x = x, .y = y}).implementation_index(), active.front());
  EXPECT_EQ(LayerNorm::Make({.x = wide, .y = wide}).implementation_index(), active.back());
  LayerNorm::Call({}, {.implementation_index = active.back()}, {.x = x, .y = y}, exact);
  EXPECT_EQ(Values(y), normalized);
  ExpectError([&] { LayerNorm::Make({.implementation_index = active[0]}, {.x = wide, .y = wide}); },
              "refused: it computes in float32", ErrorCode::kUnimplemented);
  ExpectError([&] { LayerNorm::Make({.implementation_index = 99}, {.x = x, .y = y}); },
              "implementation_index must be from 0");
}

TEST_F(Framework, BadBuffersAreRefusedBeforeAnythingIsWritten) {
  const LinearTensors t = {.x = x, .weight = x, .y = y};
  const size_t bytes = Linear::Make(t).workspace_size_in_bytes(1);
  const Array memory(DType::kBool, {static_cast<int64_t>(bytes + 64)});
  const auto run_in = [&](int offset, size_t size) {
    Linear::Call(
        {.threads = 1, .workspace = memory.pointer(offset), .workspace_size_in_bytes = size}, {},
        t);
  };
  ExpectError([&] { run_in(0, bytes - 1); }, "the workspace must have");
  ExpectError([&] { run_in(4, bytes); }, "the workspace must be aligned");
  ExpectError([&] { Linear::Call({.x = y, .weight = x, .y = y}); }, "linear: y overlaps x");
  ExpectError(
      [&] { Linear::Call({.x = x, .weight = x, .y = Tensor(y.pointer<float>(), {2, 2}, {1, 1})}); },
      "y is written to, but its strides [1, 1] overlap");
  ExpectError(
      [&] { Linear::Call({.x = x, .weight = x, .y = Tensor(y.pointer<const float>(), {2, 2})}); },
      "y is written to, but is read-only");
  Tensor remote = x;
  remote.device = {DeviceType::kCuda, 1};
  ExpectError([&] { Linear::Call({.x = x, .weight = remote, .y = y}); },
              "weight must be on cpu like x, got cuda:1");
  ExpectError([&] { Linear::Call(t, {.dropout = 0.5, .training = true}); }, "seed is required");
  ExpectError([&] { Linear::Call(t, {.dropout = NAN}); }, "dropout must be from 0 to 1, got nan");
  EXPECT_EQ(Values(y), untouched);
}

TEST_F(Framework, BackwardNeedsWhatForwardSaves) {
  const LinearOptions relu = {.activation = Activation::kRelu};
  const auto unsaved = Linear::Call({.x = x, .weight = x}, relu);
  ExpectError([&] { LinearBackward::Call({unsaved, {.x = y, .y = x}}, relu); },
              "saved_pre_activation is required");
  ExpectError([&] { LinearBackward::Call({unsaved, {.bias = y.Select(0, 0), .y = x}}); },
              "grad.bias is the gradient of a tensor that is left out");
  const PackedWeight packed(x);
  ExpectError([&] { LinearBackward::Call({{.x = x, .weight = packed}, {.x = y, .y = x}}); },
              "weight cannot be packed");
  EXPECT_EQ(Values(y), untouched);
}

TEST_F(Framework, BackwardRefusesTheStateOfAnotherPlan) {
  const LinearOptions gelu = {.activation = Activation::kGelu};
  const auto saved = Linear::Call({}, {.save_for_backward = true}, {.x = x, .weight = x}, gelu);
  ExpectError(
      [&] { LinearBackward::Call({saved, {.x = y, .y = x}}, {.activation = Activation::kSilu}); },
      "linear_backward: the saved state is from another plan");
  EXPECT_EQ(Values(y), untouched);

  // Another layout is the same problem, and the stamp is optional.
  const auto expected = LinearBackward::Call({saved, {.x = kAllocate, .y = x}}, gelu);
  LinearTensors forward = saved;
  const Array transposed = FromValues({2, 2}, Values(x.Transposed()));
  forward.weight = transposed.Transposed();
  for (const Tensor& stamp : {saved.saved_plan, Tensor()}) {
    forward.saved_plan = stamp;
    EXPECT_EQ(Values(LinearBackward::Call({forward, {.x = kAllocate, .y = x}}, gelu).grad.x),
              Values(expected.grad.x));
  }
}

TEST_F(Framework, ViewsWithGapsMayInterleaveButNotShare) {
  const Array both = FromValues({2, 4}, {1, 3, 7, 7, 8, 4, 7, 7});
  ExpectError([&] { LayerNorm::Call({.x = both.Slice(1, 0, 2), .y = both.Slice(1, 1, 2)}); },
              "y overlaps x");
  LayerNorm::Call({.x = both.Slice(1, 0, 2), .y = both.Slice(1, 2, 2)}, exact);
  EXPECT_EQ(Values(both), (std::vector<double>{1, 3, -1, 1, 8, 4, 1, -1}));
}

TEST_F(Framework, LayerNormWorksInPlaceInBothDirections) {
  for (const int index : LayerNorm::active_implementation_indices()) {
    Random random(index, DType::kFloat32);
    const Config config = {.implementation_index = index};
    const LayerNormTensors t = {.x = random.Normal({9, 21}), .residual = random.Normal({9, 21})};
    const Tensor grad_y = random.Normal({9, 21});
    const auto apart = LayerNormBackward::Call({}, config, {t, {.x = kAllocate, .y = grad_y}});
    LayerNormBackward::Call({}, config, {t, {.x = grad_y, .y = grad_y}});
    EXPECT_EQ(Values(grad_y), Values(apart.grad.x));

    const auto expected =
        LayerNorm::Call({}, config, {.x = t.x, .residual = t.residual, .sum = kAllocate});
    LayerNorm::Call({}, config, {.x = t.x, .residual = t.residual, .y = t.x, .sum = t.residual});
    EXPECT_EQ(Values(t.x), Values(expected.y));
    EXPECT_EQ(Values(t.residual), Values(expected.sum));
  }
}

TEST(MhaInput, IsCopyablePrintableAndHidesWhereTrue) {
  const Array values = FromValues({1, 2, 1}, {1, 3}), zero = FromValues({1, 1}, {0}),
              one = FromValues({1, 1}, {1});
  const Array first_key = FromValues({1, 2}, {1, 0}, DType::kBool);
  const Array second_key = FromValues({1, 1, 2}, {0, 1}, DType::kBool);
  const auto attend = [&](const MhaInput& input) {
    const MultiHeadAttentionTensors parameters = {
        .query_weight = zero, .key_weight = zero, .value_weight = one, .output_weight = one};
    return Values(MultiHeadAttention::Call(input.with(parameters), {.d_model = 1, .n_heads = 1}).y);
  };
  const MhaInput plain = MhaInput::self_attn(values);
  const MhaInput padded = plain.mask_pad(first_key);
  EXPECT_EQ(attend(plain), (std::vector<double>{2, 2}));
  EXPECT_EQ(attend(padded), (std::vector<double>{3, 3}));
  EXPECT_EQ(attend(MhaInput(values.Slice(1, 0, 1), values, values).mask_attn(second_key)),
            std::vector<double>{1});
  EXPECT_EQ(Concat(padded),
            "MhaInput(query=float32[1, 2, 1], key=float32[1, 2, 1], value=float32[1, 2, 1], "
            "mask_pad=bool[1, 2], mask_attn=none)");
}

}  // namespace
}  // namespace seqfuse::test
