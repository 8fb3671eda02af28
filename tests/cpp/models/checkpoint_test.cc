// A model that the caller assembles from a checkpoint's tensors.
#include "seqfuse/checkpoint.h"

#include <cstring>

#include "seqfuse/c_api.h"
#include "seqfuse/linear.h"
#include "support/allocations.h"
#include "support/checkpoints.h"
#include "support/expect_error.h"

namespace seqfuse::test {
namespace {

class StateDict : public testing::Test {
 protected:
  StateDict() {
    std::string bytes = Safetensors({{"a.weight", {5, 3}}, {"a.bias", {5}}, {"steps", {1}}});
    bytes.replace(bytes.rfind("F32"), 3, "I32");
    const int32_t steps = (1 << 24) + 1;
    std::memcpy(bytes.data() + bytes.size() - sizeof(steps), &steps, sizeof(steps));
    path = folder.Write("model.safetensors", bytes);
  }

  TemporaryFolder folder;
  std::string path;
};

TEST_F(StateDict, GivesCopiesThatOutliveIt) {
  Array weight, packed;
  {
    const Checkpoint file(folder.path());
    EXPECT_EQ(file.names(), (std::vector<std::string>{"a.bias", "a.weight", "steps"}));
    EXPECT_EQ(file.ShapeOf("a.weight"), (Shape{5, 3}));
    EXPECT_EQ(file.Read("steps").at<int32_t>(0), (1 << 24) + 1);
    weight = file.Read("a.weight"), packed = file.ReadPacked("a.weight");
    ExpectError([&] { file.Read("b"); }, "has no tensor named b");
    ExpectError([&] { file.ReadPacked("a.bias"); }, "a.bias must be a matrix");
  }
  std::filesystem::resize_file(path, 0);
  const Array unpacked(DType::kFloat32, {5, 3});
  Copy(packed, unpacked);
  for (int i = 0; i < 15; ++i) EXPECT_EQ(unpacked.pointer<float>()[i], weight.pointer<float>()[i]);
  EXPECT_NE(weight.at<float>(4, 2), 0);
  ExpectError([&] { Checkpoint{path}; }, "truncated");
}

TEST_F(StateDict, IsReadFromC) {
  seqfuse_checkpoint_t file = nullptr;
  seqfuse_memory_desc_t desc;
  void* data = nullptr;
  EXPECT_EQ(seqfuse_checkpoint_open(&file, ""), seqfuse_invalid_arguments);
  ASSERT_EQ(seqfuse_checkpoint_open(&file, path.c_str()), seqfuse_success);
  EXPECT_STREQ(seqfuse_checkpoint_tensor_name(file, 2), "steps");
  EXPECT_EQ(seqfuse_checkpoint_tensor_name(file, 3), nullptr);
  ASSERT_EQ(seqfuse_checkpoint_read(file, "a.bias", nullptr, &desc, &data), seqfuse_success);
  EXPECT_EQ((Shape{desc.ndims, desc.dims[0], desc.data_type}), (Shape{1, 5, seqfuse_f32}));
  EXPECT_EQ(static_cast<float*>(data)[4], Checkpoint(path).Read("a.bias").at<float>(4));
  ASSERT_EQ(seqfuse_checkpoint_read(file, "a.weight", "int8", &desc, &data), seqfuse_success);
  EXPECT_NE(desc.flags & seqfuse_memory_packed, 0u);
  EXPECT_EQ(seqfuse_checkpoint_read(file, "b", nullptr, &desc, &data), seqfuse_invalid_arguments);
  seqfuse_checkpoint_destroy(file);
}

TEST_F(StateDict, GivesCALinearLayerThatAllocatesNothing) {
  float x[2 * 3] = {1, 2, 3, -4, 5, -6}, y[2 * 5];
  const seqfuse_arg_t args[] = {{"x", x}, {"y", y}};
  for (const auto& [name, precision] :
       {std::pair("exact", Precision::kExact), {"int8", Precision::kInt8}}) {
    seqfuse_checkpoint_t file = nullptr;
    seqfuse_plan_t plan = nullptr;
    ASSERT_EQ(seqfuse_checkpoint_open(&file, path.c_str()), seqfuse_success);
    EXPECT_NE(seqfuse_checkpoint_plan_linear(&plan, file, "a", 2, 3, 4, nullptr, name), 0);
    EXPECT_STREQ(seqfuse_last_error(), "a.weight must have shape [4, 3], got [5, 3]");
    EXPECT_NE(seqfuse_checkpoint_plan_linear(&plan, file, "a", 2, 3, 5, "mish", name), 0);
    ASSERT_EQ(seqfuse_checkpoint_plan_linear(&plan, file, "a", 2, 3, 5, "sigmoid", name), 0);
    seqfuse_checkpoint_destroy(file);
    const int64_t allocations = AllocationCount();
    EXPECT_EQ(seqfuse_execute(plan, nullptr, 2, args), seqfuse_success);
    EXPECT_EQ(AllocationCount(), allocations);
    seqfuse_plan_destroy(plan);

    const Checkpoint again(path);
    const Array weight = again.ReadPacked("a.weight", precision), bias = again.Read("a.bias");
    const auto expected = Linear::Call({.x = Tensor(x, {2, 3}), .weight = weight, .bias = bias},
                                       {.activation = Activation::kSigmoid});
    EXPECT_TRUE(std::equal(y, y + 10, expected.y.pointer<float>()));
  }
}

}  // namespace
}  // namespace seqfuse::test
