#include "seqfuse/c_api.h"

#include <gtest/gtest.h>

#include <map>

#include "c_api/support.h"
#include "plan/loose_tensors.h"
#include "support/allocations.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

#define ASSERT_OK(call) ASSERT_EQ(call, seqfuse_success) << seqfuse_last_error()

struct Case {
  const char* op;
  std::map<std::string, Shape> floats;
  std::map<std::string, Shape> indices;
  std::map<std::string, double> options;
  const char* data;       // A gradient that every backward kind has, if there is one,
  const char* parameter;  // and one that backward_data lacks.
};
void PrintTo(const Case& problem, std::ostream* out) { *out << problem.op; }

// Buffers by name, made when a plan first asks for them.
class CApi : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    const Case& problem = GetParam();
    ASSERT_OK(seqfuse_op_desc_create(&desc, problem.op, seqfuse_forward_training));
    for (const auto& [name, shape] : problem.floats) buffers[name] = random.Normal(shape, 0.5);
    for (const auto& [name, shape] : problem.indices) buffers[name] = random.Integers(shape, 0, 3);
    if (problem.options.contains("dropout") || problem.options.contains("dropout_rate"))
      buffers["seed"] = random.Seed();
    for (const auto& [name, tensor] : buffers) {
      const seqfuse_memory_desc_t memory = c_api::ToC(tensor);
      ASSERT_OK(seqfuse_op_desc_set_tensor(desc, name.c_str(), &memory));
    }
    for (const auto& [name, value] : problem.options)
      ASSERT_OK(seqfuse_op_desc_set_number(desc, name.c_str(), value));
  }
  void TearDown() override { seqfuse_op_desc_destroy(desc); }

  // Runs the kind through C, and then through C++ on the same tensors. Returns the plan's tensors.
  std::vector<std::string> RunBothWays(seqfuse_prop_kind_t kind) {
    seqfuse_op_desc_t clone = nullptr;
    seqfuse_plan_t plan = nullptr;
    EXPECT_EQ(seqfuse_op_desc_clone(&clone, desc, kind), seqfuse_success);
    EXPECT_EQ(seqfuse_plan_create(&plan, clone, -1), seqfuse_success) << seqfuse_last_error();
    std::vector<std::string> names;
    std::vector<seqfuse_arg_t> args;
    while (const char* name = seqfuse_plan_tensor_name(plan, static_cast<int>(names.size()))) {
      seqfuse_memory_desc_t memory;
      EXPECT_EQ(seqfuse_plan_query_tensor(plan, name, &memory), seqfuse_success);
      if (!buffers.contains(name)) {
        Tensor& layout = buffers[name] = c_api::FromC(memory);
        layout.data = arrays.emplace_back(layout.dtype, layout.shape).data;
        Copy(random.Normal(layout.shape), layout);
      }
      names.emplace_back(name);
      args.push_back({name, buffers[name].data});
    }
    EXPECT_EQ(seqfuse_execute(plan, nullptr, static_cast<int>(args.size()), args.data()),
              seqfuse_success)
        << seqfuse_last_error();
    ExpectSameFromCpp(*clone, names);
    seqfuse_plan_destroy(plan);
    seqfuse_op_desc_destroy(clone);
    return names;
  }

  void ExpectSameFromCpp(const seqfuse_op_desc& from, const std::vector<std::string>& names) {
    const detail::Description& description = from.is_backward() ? *from.backward : *from.forward;
    for (const detail::Option& option : description.options) {
      if (option.is_training)
        option.set(from.options.get(), from.prop_kind != seqfuse_forward_inference);
    }
    std::vector<detail::Place> places;
    places.reserve(names.size());
    for (const std::string& name : names) places.push_back(description.FindEntry(name));
    detail::LooseTensors tensors(description);
    tensors.MakeRoom(places);
    for (size_t i = 0; i < names.size(); ++i) {
      const Tensor& given = buffers[names[i]];
      const bool output = description.slots[places[i].slot].role == detail::Role::kOutput;
      tensors[places[i]] = output ? random.Poisoned(given.shape, given.dtype) : given;
    }
    detail::RunPlan(*detail::MakePlan(description, {}, tensors.get(), from.options.get()), {},
                    tensors.get());
    for (size_t i = 0; i < names.size(); ++i)
      EXPECT_EQ(Values(tensors[places[i]]), Values(buffers[names[i]])) << names[i];
  }

  Random random{0, DType::kFloat32};
  seqfuse_op_desc_t desc = nullptr;
  std::map<std::string, Tensor> buffers;
  std::list<Array> arrays;
};

TEST_P(CApi, EveryPropagationKindMatchesCpp) {
  const auto has = [](const std::vector<std::string>& names, const char* name) {
    return name == nullptr || std::ranges::count(names, name) == 1;
  };
  for (const std::string& name : RunBothWays(seqfuse_forward_inference))
    EXPECT_FALSE(name.starts_with("saved_"));
  RunBothWays(seqfuse_forward_training);
  const std::vector<std::string> all = RunBothWays(seqfuse_backward);
  EXPECT_TRUE(has(all, GetParam().data) && has(all, GetParam().parameter));
  if (GetParam().data == nullptr) return;
  const std::vector<std::string> data = RunBothWays(seqfuse_backward_data);
  EXPECT_TRUE(has(data, GetParam().data) && !has(data, GetParam().parameter));
}

INSTANTIATE_TEST_SUITE_P(
    , CApi,
    testing::Values(Case{"embedding",
                         {{"weight", {4, 6}}},
                         {{"indices", {2, 5}}},
                         {{"padding_idx", 1}},
                         nullptr,
                         "grad.weight"},
                    Case{"layer_norm",
                         {{"x", {3, 6}}, {"scale", {6}}},
                         {},
                         {{"rms", 1}},
                         "grad.x",
                         "grad.scale"},
                    Case{"linear",
                         {{"x", {3, 6}}, {"weight", {2, 6}}},
                         {},
                         {{"dropout", 0.5}},
                         "grad.x",
                         "grad.weight"},
                    Case{"feed_forward",
                         {{"x", {3, 6}}, {"weight1", {9, 6}}, {"weight2", {6, 9}}},
                         {},
                         {{"dropout_rate", 0.2}},
                         "grad.x",
                         "grad.weight2"},
                    Case{"attention",
                         {{"query", {1, 2, 3, 4}},
                          {"key", {1, 2, 5, 4}},
                          {"value", {1, 2, 5, 4}},
                          {"bias", {1, 1, 3, 5}}},
                         {},
                         {{"causal", 1}},
                         "grad.key",
                         "grad.bias"},
                    Case{"multi_head_attention",
                         {{"query", {2, 3, 4}}, {"qkv_weight", {12, 4}}, {"output_weight", {4, 4}}},
                         {},
                         {{"d_model", 4}, {"n_heads", 2}, {"dropout", 0.1}},
                         "grad.query",
                         "grad.qkv_weight"},
                    Case{"lstm",
                         {{"x", {3, 2, 5}}, {"weight_ih[0]", {8, 5}}, {"weight_hh[0]", {8, 2}}},
                         {},
                         {{"state_size", 2}},
                         "grad.x",
                         "grad.weight_hh[0]"},
                    Case{"gru",
                         {{"x", {3, 2, 5}}, {"weight_ih[0]", {6, 5}}, {"weight_hh[0]", {6, 2}}},
                         {},
                         {{"state_size", 2}, {"reset_before", 1}},
                         "grad.x",
                         "grad.weight_hh[0]"},
                    Case{"rnn",
                         {{"x", {3, 2, 5}}, {"weight_ih[0]", {2, 5}}, {"weight_hh[0]", {2, 2}}},
                         {},
                         {{"state_size", 2}},
                         "grad.x",
                         "grad.weight_ih[0]"},
                    Case{"encoder",
                         {{"tables[0]", {4, 4}},
                          {"query_weight[0]", {4, 4}},
                          {"key_weight[0]", {4, 4}},
                          {"value_weight[0]", {4, 4}},
                          {"output_weight[0]", {4, 4}},
                          {"weight1[0]", {6, 4}},
                          {"weight2[0]", {4, 6}}},
                         {{"ids[0]", {2, 3}}},
                         {{"num_layers", 1}, {"d_model", 4}, {"n_heads", 2}},
                         nullptr,
                         "grad.tables[0]"}));

TEST(CApiErrors, AreStatusesWithMessages) {
  const auto expect = [](seqfuse_status_t status, const std::string& part,
                         seqfuse_status_t code = seqfuse_invalid_arguments) {
    EXPECT_EQ(status, code) << part;
    EXPECT_NE(std::string(seqfuse_last_error()).find(part), std::string::npos)
        << seqfuse_last_error();
  };
  seqfuse_op_desc_t desc = nullptr;
  seqfuse_plan_t plan = nullptr;
  seqfuse_memory_desc_t table, indices;
  const std::array<int64_t, 2> dims = {2, 2}, huge = {int64_t{1} << 40, int64_t{1} << 40};
  expect(seqfuse_op_desc_create(&desc, "conv", seqfuse_backward), "no operator named conv");
  expect(seqfuse_op_desc_create(&desc, "lstm", 9), "no propagation kind 9");
  expect(seqfuse_memory_desc_init(&table, -1, dims.data(), 0, nullptr),
         "ndims must be from 0 to 8");
  expect(seqfuse_memory_desc_init(&table, 2, huge.data(), seqfuse_f32, nullptr), "overflows");
  ASSERT_OK(seqfuse_memory_desc_init(&table, 2, dims.data(), seqfuse_f32, nullptr));
  ASSERT_OK(seqfuse_memory_desc_init(&indices, 0, nullptr, seqfuse_s32, nullptr));
  expect(seqfuse_layer_norm_forward_desc_init(&desc, seqfuse_backward, &table, nullptr, 1, 0),
         "must be a forward one");
  expect(seqfuse_layer_norm_forward_desc_init(&desc, 0, &table, nullptr, 1, 64), "no flags 64");

  ASSERT_OK(seqfuse_op_desc_create(&desc, "embedding", seqfuse_forward_inference));
  expect(seqfuse_op_desc_set_tensor(desc, "table", &table),
         "embedding: there is no tensor or option named table");
  expect(seqfuse_op_desc_set_number(desc, "padding_idx", 0.5),
         "padding_idx must be an integer, got 0.5");
  expect(seqfuse_plan_create(&plan, desc, -1), "indices is required");
  ASSERT_OK(seqfuse_op_desc_set_tensor(desc, "indices", &indices));
  ASSERT_OK(seqfuse_op_desc_set_tensor(desc, "weight", &table));
  ASSERT_OK(seqfuse_plan_create(&plan, desc, -1));
  int32_t index = 2;
  std::array<float, 4> weight = {}, y = {};
  const std::array<seqfuse_arg_t, 3> args = {
      {{"indices", &index}, {"weight", weight.data()}, {"y", y.data()}}};
  expect(seqfuse_execute(plan, nullptr, 2, args.data()), "y has no data");
  expect(seqfuse_execute(plan, nullptr, 3, args.data()), "got 2 at position", seqfuse_out_of_range);
  expect(seqfuse_execute(nullptr, nullptr, 3, args.data()), "plan is null");
  seqfuse_plan_destroy(plan);
  seqfuse_op_desc_destroy(desc);
}

// A 1 x 1 linear layer. `stamp` may be null.
seqfuse_status_t RunLinear(seqfuse_prop_kind_t kind, const char* activation, int64_t* stamp) {
  static float x = 2, weight = 3, y = 0, saved = 0, grad_x = 0, grad_y = 1;
  const std::array<seqfuse_arg_t, 7> args = {{{"x", &x},
                                              {"weight", &weight},
                                              {"y", &y},
                                              {"saved_pre_activation", &saved},
                                              {"grad.x", &grad_x},
                                              {"grad.y", &grad_y},
                                              {"saved_plan", stamp}}};
  const seqfuse_memory_desc_t one = {.ndims = 2, .data_type = seqfuse_f32, .dims = {1, 1}};
  seqfuse_op_desc_t desc = nullptr;
  seqfuse_plan_t plan = nullptr;
  seqfuse_status_t status = seqfuse_op_desc_create(&desc, "linear", kind);
  if (status == 0) status = seqfuse_op_desc_set_tensor(desc, "x", &one);
  if (status == 0) status = seqfuse_op_desc_set_tensor(desc, "weight", &one);
  if (status == 0) status = seqfuse_op_desc_set_choice(desc, "activation", activation);
  if (status == 0) status = seqfuse_plan_create(&plan, desc, -1);
  if (status == 0) status = seqfuse_execute(plan, nullptr, stamp ? 7 : 6, args.data());
  seqfuse_plan_destroy(plan);
  seqfuse_op_desc_destroy(desc);
  return status;
}

TEST(CApiErrors, BackwardRefusesTheStateOfAnotherPlanIfItIsStamped) {
  int64_t stamp = 0;
  ASSERT_OK(RunLinear(seqfuse_forward_training, "gelu", &stamp));
  ASSERT_OK(RunLinear(seqfuse_backward_data, "gelu", &stamp));
  EXPECT_EQ(RunLinear(seqfuse_backward_data, "silu", &stamp), seqfuse_invalid_arguments);
  EXPECT_NE(std::string(seqfuse_last_error()).find("from another plan"), std::string::npos);
  ASSERT_OK(RunLinear(seqfuse_forward_training, "silu", nullptr));
  ASSERT_OK(RunLinear(seqfuse_backward_data, "silu", nullptr));
}

TEST(CApiErrors, AnyFailedAllocationIsAStatus) {
  ASSERT_OK(RunLinear(seqfuse_backward_data, "gelu", nullptr));
  int64_t failures = 0;
  for (;; ++failures) {
    clear_cache();
    FailAllocationAfter(failures);
    const seqfuse_status_t status = RunLinear(seqfuse_backward_data, "gelu", nullptr);
    FailAllocationAfter(-1);
    if (status == seqfuse_success) break;
    ASSERT_EQ(status, seqfuse_out_of_memory) << seqfuse_last_error();
    ASSERT_TRUE(std::string(seqfuse_last_error()).ends_with("out of memory"));
  }
  EXPECT_GT(failures, 10);
}

TEST(CApiPacking, GivesWhatPackedWeightHolds) {
  Random random(0, DType::kFloat32);
  const Tensor weight = random.Normal({19, 5});
  const seqfuse_memory_desc_t plain = c_api::ToC(weight);
  seqfuse_memory_desc_t packed;
  size_t bytes = 0;
  ASSERT_OK(seqfuse_pack_weight(&plain, nullptr, nullptr, nullptr, &bytes));
  std::vector<float> memory(bytes / sizeof(float));
  ASSERT_OK(seqfuse_pack_weight(&plain, weight.data, &packed, memory.data(), &bytes));
  EXPECT_TRUE(std::equal(memory.begin(), memory.end(), PackedWeight(weight).pointer<float>()));
  EXPECT_EQ(c_api::FromC(packed).format, PackedWeight(weight).format);
  EXPECT_EQ(seqfuse_pack_weight(&plain, memory.data(), &packed, memory.data(), &bytes),
            seqfuse_invalid_arguments);
  EXPECT_STREQ(seqfuse_last_error(), "pack: packed overlaps weight");
}

TEST(CApiPacking, TakesAPrecisionByName) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    Random random(0, dtype);
    const Tensor weight = random.Normal({19, 70});
    const seqfuse_memory_desc_t plain = c_api::ToC(weight);
    seqfuse_memory_desc_t desc;
    size_t bytes = 0;
    for (const Precision precision :
         {Precision::kExact, Precision::kBFloat16, Precision::kInt8, Precision::kInt4}) {
      const std::string name = Concat(precision);
      ASSERT_OK(seqfuse_pack_weight_as(name.c_str(), &plain, nullptr, nullptr, nullptr, &bytes));
      std::vector<uint8_t> memory(bytes);
      ASSERT_OK(
          seqfuse_pack_weight_as(name.c_str(), &plain, weight.data, &desc, memory.data(), &bytes));
      const PackedWeight expected(weight, precision);
      EXPECT_TRUE(std::equal(memory.begin(), memory.end(), expected.pointer<uint8_t>()));
      EXPECT_EQ(c_api::FromC(desc).format, expected.format);
    }
    EXPECT_EQ(seqfuse_pack_weight_as("int3", &plain, nullptr, nullptr, nullptr, &bytes),
              seqfuse_invalid_arguments);
    EXPECT_STREQ(seqfuse_last_error(),
                 "precision must be 'exact', 'bfloat16', 'int8' or 'int4', got 'int3'");
  }
}

}  // namespace
}  // namespace seqfuse::test
