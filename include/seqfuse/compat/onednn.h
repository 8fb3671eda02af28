/* Operation descriptors of the C ABI, initialised as in oneDNN. */
#pragma once

#include "seqfuse/c_api.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming) */

/* A memory flag that only these initialisers take. It makes them choose the strides. */
enum { seqfuse_memory_format_undef = 1 << 16 };

/* Layer norm, over the last axis. Its tensors are "x", "y", "scale" and "shift", which are float32,
 * and "mean" and "variance", or "given_mean" and "given_variance" with global statistics. The
 * statistics follow the data's order of axes if their descriptor is null, is zeroed, or has an
 * undefined format. Inference does not output them. */
enum {
  seqfuse_use_global_stats = 1 << 0,
  seqfuse_use_scale = 1 << 1,
  seqfuse_use_shift = 1 << 2,
  seqfuse_rms_norm = 1 << 3, /* There is no mean. */
};
SEQFUSE_API seqfuse_status_t seqfuse_layer_norm_forward_desc_init(
    seqfuse_op_desc_t* desc, seqfuse_prop_kind_t prop_kind, const seqfuse_memory_desc_t* data,
    const seqfuse_memory_desc_t* statistics, float epsilon, uint32_t flags);
/* `grad_data` describes "grad.x" and "grad.y". It may be left to follow the data likewise. */
SEQFUSE_API seqfuse_status_t seqfuse_layer_norm_backward_desc_init(
    seqfuse_op_desc_t* desc, seqfuse_prop_kind_t prop_kind, const seqfuse_memory_desc_t* grad_data,
    const seqfuse_memory_desc_t* data, const seqfuse_memory_desc_t* statistics, float epsilon,
    uint32_t flags);

/* NOLINTEND(readability-identifier-naming) */

#ifdef __cplusplus
}
#endif
