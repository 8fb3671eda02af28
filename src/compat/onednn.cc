#include "seqfuse/compat/onednn.h"

#include "base/scalar.h"
#include "c_api/support.h"
#include "plan/signature.h"
#include "seqfuse/layer_norm.h"

namespace seqfuse::c_api {
namespace {

// The layout that the caller gave, or `derived` if they left it to us. Strides that are all zero do
// not say that, since they broadcast an input.
Tensor GivenOr(const Tensor& derived, const seqfuse_memory_desc_t* given, const char* name) {
  if (given == nullptr || (given->ndims == 0 && given->data_type == 0)) return derived;
  seqfuse_memory_desc_t plain = *given;
  plain.flags &= ~uint32_t{seqfuse_memory_format_undef};
  Tensor layout = FromC(plain);
  if (plain.flags == given->flags) return layout;
  Require(layout.shape == derived.shape, "layer_norm: ", name, " must have shape ", derived.shape,
          ", got ", layout.shape);
  layout.strides = derived.strides;
  return layout;
}

std::unique_ptr<seqfuse_op_desc> NewLayerNorm(seqfuse_prop_kind_t prop_kind,
                                              const seqfuse_memory_desc_t* data,
                                              const seqfuse_memory_desc_t* statistics,
                                              float epsilon, uint32_t flags) {
  Require(flags < 2 * seqfuse_rms_norm, "layer_norm: there are no flags ", flags);
  const auto has = [&](uint32_t flag) { return (flags & flag) != 0; };
  auto desc = NewDescriptor("layer_norm", prop_kind);
  *static_cast<LayerNormOptions*>(desc->options.get()) = {.epsilon = epsilon,
                                                          .rms = has(seqfuse_rms_norm)};
  const Tensor& x = desc->tensors["x"] = FromC(*NotNull(data, "data"));
  Require(x.ndim() > 0, "layer_norm: the data must have an axis");
  const Tensor row(nullptr, AccumulatorOf(x.dtype), {x.shape[-1]});
  if (has(seqfuse_use_scale)) desc->tensors["scale"] = row;
  if (has(seqfuse_use_shift)) desc->tensors["shift"] = row;
  if (prop_kind == seqfuse_forward_inference && !has(seqfuse_use_global_stats)) return desc;

  Shape rows = x.shape;
  rows.erase(rows.size() - 1);
  const Tensor layout =
      GivenOr(detail::LayoutAfter(x, row.dtype, rows), statistics, "the statistics");
  const std::string prefix = has(seqfuse_use_global_stats) ? "given_" : "";
  desc->tensors[prefix + "variance"] = layout;
  if (!has(seqfuse_rms_norm)) desc->tensors[prefix + "mean"] = layout;
  return desc;
}

}  // namespace
}  // namespace seqfuse::c_api

using namespace seqfuse;
using namespace seqfuse::c_api;

seqfuse_status_t seqfuse_layer_norm_forward_desc_init(seqfuse_op_desc_t* desc,
                                                      seqfuse_prop_kind_t prop_kind,
                                                      const seqfuse_memory_desc_t* data,
                                                      const seqfuse_memory_desc_t* statistics,
                                                      float epsilon, uint32_t flags) {
  return Guarded([&] {
    NotNull(desc, "desc");
    auto made = NewLayerNorm(prop_kind, data, statistics, epsilon, flags);
    Require(!made->is_backward(), "layer_norm: the propagation kind must be a forward one");
    *desc = made.release();
  });
}

seqfuse_status_t seqfuse_layer_norm_backward_desc_init(seqfuse_op_desc_t* desc,
                                                       seqfuse_prop_kind_t prop_kind,
                                                       const seqfuse_memory_desc_t* grad_data,
                                                       const seqfuse_memory_desc_t* data,
                                                       const seqfuse_memory_desc_t* statistics,
                                                       float epsilon, uint32_t flags) {
  return Guarded([&] {
    NotNull(desc, "desc");
    auto made = NewLayerNorm(prop_kind, data, statistics, epsilon, flags);
    Require(made->is_backward(), "layer_norm: the propagation kind must be a backward one");
    if (grad_data != nullptr) {
      const Tensor& x = made->tensors["x"];
      made->tensors["grad.x"] = made->tensors["grad.y"] =
          GivenOr(detail::LayoutAfter(x, x.dtype, x.shape), grad_data, "the gradients");
    }
    *desc = made.release();
  });
}
