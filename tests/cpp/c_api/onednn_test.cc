// Layer norm through the C ABI, against oneDNN itself, in every propagation kind.
#include <gtest/gtest.h>

#include <dnnl.hpp>
#include <map>

#include "c_api/support.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

// [steps, batch, width], stored batch first, so the derived statistics are too.
constexpr int64_t kSteps = 5, kBatch = 3, kWidth = 37;
constexpr float kEpsilon = 1e-3f;
using Buffers = std::map<std::string, std::vector<float>>;

void RunOneDnn(seqfuse_prop_kind_t kind, uint32_t flags, Buffers& buffers) {
  using dnnl::memory;
  using Flags = dnnl::normalization_flags;
  using Forward = dnnl::layer_normalization_forward;
  using Gradient = dnnl::layer_normalization_backward;
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  dnnl::stream stream(engine);
  const memory::desc data({kSteps, kBatch, kWidth}, memory::data_type::f32,
                          memory::format_tag::ntc);
  const memory::desc row({kWidth}, memory::data_type::f32, memory::format_tag::a);
  const Flags theirs =
      ((flags & seqfuse_use_global_stats) != 0 ? Flags::use_global_stats : Flags::none) |
      ((flags & seqfuse_use_scale) != 0 ? Flags::use_scale : Flags::none) |
      ((flags & seqfuse_use_shift) != 0 ? Flags::use_shift : Flags::none);
  const auto forward_kind = kind == seqfuse_forward_inference ? dnnl::prop_kind::forward_inference
                                                              : dnnl::prop_kind::forward_training;
  // oneDNN 2 has backward_data only without parameters. We then discard their gradients.
  const bool data_only = kind == seqfuse_backward_data;
  const auto backward_kind = data_only && flags <= seqfuse_use_global_stats
                                 ? dnnl::prop_kind::backward_data
                                 : dnnl::prop_kind::backward;
#if DNNL_VERSION_MAJOR >= 3
  const Forward::primitive_desc forward(engine, forward_kind, data, data, kEpsilon, theirs);
  const auto backward = [&] {
    return Gradient({engine, backward_kind, data, data, data, kEpsilon, theirs, forward});
  };
#else
  const Forward::primitive_desc forward({forward_kind, data, kEpsilon, theirs}, engine);
  const auto backward = [&] {
    return Gradient({{backward_kind, data, data, kEpsilon, theirs}, engine, forward});
  };
#endif
  const auto wrap = [&](const memory::desc& layout, const char* name) {
    return memory(layout, engine, buffers[name].data());
  };
  const std::unordered_map<int, memory> arguments = {
      {DNNL_ARG_SRC, wrap(data, "x")},
      {DNNL_ARG_DST, wrap(data, "y")},
      {DNNL_ARG_SCALE, wrap(row, "scale")},
      {DNNL_ARG_SHIFT, wrap(row, "shift")},
      {DNNL_ARG_MEAN, wrap(forward.mean_desc(), "mean")},
      {DNNL_ARG_VARIANCE, wrap(forward.variance_desc(), "variance")},
      {DNNL_ARG_DIFF_DST, wrap(data, "grad.y")},
      {DNNL_ARG_DIFF_SRC, wrap(data, "grad.x")},
      {DNNL_ARG_DIFF_SCALE, data_only ? memory(row, engine) : wrap(row, "grad.scale")},
      {DNNL_ARG_DIFF_SHIFT, data_only ? memory(row, engine) : wrap(row, "grad.shift")}};
  Forward(forward).execute(stream, arguments);
  if (kind >= seqfuse_backward) backward().execute(stream, arguments);
  stream.wait();
}

void RunOurs(seqfuse_prop_kind_t kind, uint32_t flags, Buffers& buffers) {
  const seqfuse_memory_desc_t data =
      c_api::ToC(Tensor(nullptr, DType::kFloat32, {kBatch, kSteps, kWidth}).Transposed(0, 1));
  std::vector<seqfuse_arg_t> args = {{"given_mean", buffers["mean"].data()},
                                     {"given_variance", buffers["variance"].data()}};
  for (auto& [name, values] : buffers) args.push_back({name.c_str(), values.data()});
  for (int pass = 0; pass < (kind >= seqfuse_backward ? 2 : 1); ++pass) {
    seqfuse_op_desc_t desc = nullptr;
    seqfuse_plan_t plan = nullptr;
    const seqfuse_prop_kind_t forward =
        kind == seqfuse_forward_inference ? kind : seqfuse_forward_training;
    const bool failed = (pass == 0 ? seqfuse_layer_norm_forward_desc_init(&desc, forward, &data,
                                                                          nullptr, kEpsilon, flags)
                                   : seqfuse_layer_norm_backward_desc_init(
                                         &desc, kind, &data, &data, nullptr, kEpsilon, flags)) ||
                        seqfuse_plan_create(&plan, desc, -1) ||
                        seqfuse_execute(plan, nullptr, static_cast<int>(args.size()), args.data());
    EXPECT_FALSE(failed) << seqfuse_last_error();
    seqfuse_plan_destroy(plan);
    seqfuse_op_desc_destroy(desc);
  }
}

TEST(OneDnn, LayerNormAgreesInEveryKindAndWithEveryFlag) {
  Random random(0, DType::kFloat32);
  Buffers start;
  for (const char* name : {"x", "y", "scale", "shift", "mean", "variance", "grad.y", "grad.x",
                           "grad.scale", "grad.shift"}) {
    for (const double value : Values(random.Normal({kSteps * kBatch * kWidth}))) {
      start[name].push_back(
          static_cast<float>(name == std::string("variance") ? 0.5 + value * value : value));
    }
  }
  for (seqfuse_prop_kind_t kind = 0; kind <= seqfuse_backward_data; ++kind) {
    for (uint32_t flags = 0; flags < seqfuse_rms_norm; ++flags) {
      Buffers ours = start, theirs = start;  // What either leaves alone is compared too.
      RunOurs(kind, flags, ours);
      RunOneDnn(kind, flags, theirs);
      for (const auto& [name, values] : theirs) {
        for (size_t i = 0; i < values.size(); ++i) {
          ASSERT_NEAR(ours[name][i], values[i], 0x1p-24 * 64 * (1 + std::abs(values[i])))
              << name << " at " << i << ", kind " << kind << ", flags " << flags;
        }
      }
    }
  }
}

}  // namespace
}  // namespace seqfuse::test
