#include <gtest/gtest.h>

#include "c_api/support.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

#define ASSERT_OK(call) ASSERT_EQ(call, seqfuse_success) << seqfuse_last_error()

void ExpectRefused(seqfuse_status_t status, const char* message) {
  EXPECT_EQ(status, seqfuse_invalid_arguments);
  EXPECT_NE(std::string(seqfuse_last_error()).find(message), std::string::npos)
      << seqfuse_last_error();
}

// Self attention and then cross attention, in C and in C++.
class StackInC : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(seqfuse_op_desc_create(&desc, "multi_head_attention", seqfuse_forward_inference));
    ASSERT_OK(seqfuse_op_desc_set_number(desc, "d_model", 8));
    ASSERT_OK(seqfuse_op_desc_set_number(desc, "n_heads", 2));
    ASSERT_OK(seqfuse_op_desc_set_tensor(desc, "qkv_weight", Named("", qkv).desc));
    ASSERT_OK(seqfuse_op_desc_set_tensor(desc, "output_weight", Named("", output).desc));
    const seqfuse_taken_t memory = {"key", "memory"};
    const std::array<seqfuse_block_t, 2> blocks = {
        {{desc, 2, args.data()}, {desc, 2, args.data(), 1, &memory}}};
    ASSERT_OK(seqfuse_stack_create(&stack, 2, blocks.data()));
    ASSERT_OK(seqfuse_cache_create(&cache, stack, 1, 3, seqfuse_f32));
  }
  void TearDown() override {
    seqfuse_op_desc_destroy(desc);
    seqfuse_stack_destroy(stack);
    seqfuse_cache_destroy(cache);
  }

  seqfuse_tensor_t Named(const char* name, const Tensor& tensor) {
    return {name, &layouts.emplace_back(c_api::ToC(tensor)), tensor.data};
  }

  Random random{0, DType::kFloat32};
  Tensor qkv = random.Weight(24, 8), output = random.Weight(8, 8);
  std::array<seqfuse_arg_t, 2> args = {{{"qkv_weight", qkv.data}, {"output_weight", output.data}}};
  StackBlock block = StackBlock::Of<MultiHeadAttention>(
      {.qkv_weight = qkv, .output_weight = output}, {.d_model = 8, .n_heads = 2});
  Stack twin{{block, block.Takes("key", "memory")}};
  std::list<seqfuse_memory_desc_t> layouts;
  seqfuse_op_desc_t desc = nullptr;
  seqfuse_stack_t stack = nullptr;
  seqfuse_cache_t cache = nullptr;
};

TEST_F(StackInC, DecodesBeamsAsCxxDoes) {
  const Tensor prompt = random.Normal({3, 8}), memory = random.Normal({4, 8}),
               x = random.Normal({2, 1, 8});
  const Array y(DType::kFloat32, {3, 8}), next(DType::kFloat32, x.shape);
  const std::array first = {Named("x", prompt), Named("memory", memory), Named("y", y)};
  ASSERT_OK(seqfuse_stack_run(stack, nullptr, cache, 3, first.data()));
  StackCache of_twin(twin, {.capacity = 8});
  EXPECT_EQ(Values(y), Values(twin.Call({.x = prompt, .memory = memory, .cache = &of_twin})));

  seqfuse_cache_t beams = nullptr;
  ASSERT_OK(seqfuse_cache_fork(&beams, cache, 2));
  seqfuse_cache_destroy(std::exchange(cache, beams));
  of_twin = of_twin.Fork(2);
  const std::array later = {Named("x", x), Named("y", next), seqfuse_tensor_t{"memory"}};
  EXPECT_EQ(seqfuse_stack_run(stack, nullptr, cache, 3, later.data()), seqfuse_out_of_range);
  ASSERT_OK(seqfuse_cache_reserve(cache, 8));
  seqfuse_handle_t handle = {.threads = 2};
  ASSERT_OK(seqfuse_stack_workspace_size(stack, cache, 3, later.data(), 2,
                                         &handle.workspace_size_in_bytes));
  const Array workspace(DType::kBool, {int64_t(handle.workspace_size_in_bytes)});
  handle.workspace = workspace.data;
  const std::array<int64_t, 2> lengths = {2, 8}, parents = {1, 0};
  for (int round = 0; round < 2; ++round) {
    ASSERT_OK(seqfuse_stack_run(stack, &handle, cache, 3, later.data()));
    EXPECT_EQ(Values(next), Values(twin.Call({.x = x, .cache = &of_twin})));
    ASSERT_OK(seqfuse_cache_crop(cache, 2, lengths.data()));
    ASSERT_OK(seqfuse_cache_reorder(cache, 2, parents.data()));
    of_twin.Crop(lengths);
    of_twin.Reorder(parents);
  }
  seqfuse_cache_sizes_t sizes;
  ASSERT_OK(seqfuse_cache_sizes(cache, &sizes));
  EXPECT_EQ(sizes.capacity, 8);
  EXPECT_EQ(std::vector(sizes.lengths, sizes.lengths + sizes.samples),
            (std::vector<int64_t>{3, 2}));
}

TEST_F(StackInC, RefusesBadInput) {
  const auto create = [](seqfuse_block_t block) {
    seqfuse_stack_t made = nullptr;
    return seqfuse_stack_create(&made, 1, &block);
  };
  const seqfuse_arg_t unknown = {"query_bias", qkv.data};
  const seqfuse_tensor_t x = Named("x", output);
  seqfuse_cache_t other = nullptr;
  ExpectRefused(create({}), "stack: block 0: desc is null");
  ExpectRefused(create({desc, 1, args.data()}), "output_weight has no data");
  ExpectRefused(create({desc, 1, &unknown}), "query_bias has data, but is not described");
  ExpectRefused(create({desc, 2, args.data(), 1, nullptr}), "taken is null");
  ExpectRefused(create({desc, -1}), "the count of args must be at least 0");
  ExpectRefused(seqfuse_stack_run(nullptr, nullptr, nullptr, 0, nullptr), "stack is null");
  ExpectRefused(seqfuse_stack_run(stack, nullptr, cache, 1, &x), "stack: y is required");
  ExpectRefused(seqfuse_cache_create(&other, stack, 1, 1, 99), "there is no data type 99");
  ExpectRefused(seqfuse_cache_reorder(cache, 1, nullptr), "parents is null");
  ExpectRefused(seqfuse_cache_crop(nullptr, 0, nullptr), "cache is null");
}

}  // namespace
}  // namespace seqfuse::test
