// The descriptors that oneDNN's initialisers complete.
#include <gtest/gtest.h>

#include "c_api/support.h"

namespace seqfuse::test {
namespace {

// [steps, batch, width], stored batch first.
const seqfuse_memory_desc_t kData = {
    .ndims = 3, .data_type = seqfuse_f32, .dims = {5, 3, 4}, .strides = {4, 20, 1}};

seqfuse_memory_desc_t WithUndefinedFormat(const Shape& shape) {
  seqfuse_memory_desc_t desc = c_api::ToC(Tensor(nullptr, DType::kFloat32, shape));
  desc.flags |= seqfuse_memory_format_undef;
  return desc;
}

// The strides that a plan gives to a tensor. It destroys the descriptor.
Shape PlannedStrides(seqfuse_op_desc_t desc, const char* name) {
  seqfuse_plan_t plan = nullptr;
  seqfuse_memory_desc_t layout = kData;
  EXPECT_FALSE(seqfuse_plan_create(&plan, desc, -1) ||
               seqfuse_plan_query_tensor(plan, name, &layout))
      << seqfuse_last_error();
  seqfuse_plan_destroy(plan);
  seqfuse_op_desc_destroy(desc);
  return c_api::FromC(layout).strides;
}

Shape StridesOfStatistics(seqfuse_prop_kind_t kind, uint32_t flags,
                          const seqfuse_memory_desc_t* statistics) {
  seqfuse_op_desc_t desc = nullptr;
  if (kind >= seqfuse_backward) {
    seqfuse_layer_norm_backward_desc_init(&desc, kind, nullptr, &kData, statistics, 0, flags);
  } else {
    seqfuse_layer_norm_forward_desc_init(&desc, kind, &kData, statistics, 0, flags);
  }
  return PlannedStrides(desc, flags == seqfuse_use_global_stats ? "given_variance" : "variance");
}

TEST(LayerNormInitialisers, DeriveStatisticsThatAreNullZeroedOrOfUndefinedFormat) {
  const seqfuse_memory_desc_t zeroed = {}, undefined = WithUndefinedFormat({5, 3}),
                              dense = c_api::ToC(Tensor(nullptr, DType::kFloat32, {5, 3}));
  for (seqfuse_prop_kind_t kind = 0; kind <= seqfuse_backward_data; ++kind) {
    for (const uint32_t flags : {0U, uint32_t{seqfuse_use_global_stats}}) {
      if (kind == seqfuse_forward_inference && flags == 0) continue;  // It has no statistics.
      EXPECT_EQ(StridesOfStatistics(kind, flags, nullptr), (Shape{1, 5}));
      EXPECT_EQ(StridesOfStatistics(kind, flags, &zeroed), (Shape{1, 5}));
      EXPECT_EQ(StridesOfStatistics(kind, flags, &undefined), (Shape{1, 5}));
      EXPECT_EQ(StridesOfStatistics(kind, flags, &dense), (Shape{3, 1}));
    }
  }
}

TEST(LayerNormInitialisers, DeriveGradientsLikewise) {
  for (const auto& gradients : {seqfuse_memory_desc_t{}, WithUndefinedFormat({5, 3, 4})}) {
    seqfuse_op_desc_t desc = nullptr;
    seqfuse_layer_norm_backward_desc_init(&desc, seqfuse_backward, &gradients, &kData, nullptr, 0,
                                          0);
    EXPECT_EQ(PlannedStrides(desc, "grad.x"), (Shape{4, 20, 1}));
  }
}

TEST(LayerNormInitialisers, KeepZeroStridesAsABroadcast) {
  const seqfuse_memory_desc_t one_for_all = {.ndims = 2, .data_type = seqfuse_f32, .dims = {5, 3}};
  EXPECT_EQ(StridesOfStatistics(seqfuse_forward_inference, seqfuse_use_global_stats, &one_for_all),
            (Shape{0, 0}));
}

TEST(LayerNormInitialisers, CheckTheShapeOfAnUndefinedFormat) {
  const seqfuse_memory_desc_t wrong = WithUndefinedFormat({3, 5});
  seqfuse_op_desc_t desc = nullptr;
  EXPECT_EQ(
      seqfuse_layer_norm_forward_desc_init(&desc, seqfuse_forward_training, &kData, &wrong, 0, 0),
      seqfuse_invalid_arguments);
  EXPECT_STREQ(seqfuse_last_error(),
               "layer_norm: the statistics must have shape [5, 3], got [3, 5]");
}

}  // namespace
}  // namespace seqfuse::test
