/* Checkpoint of checkpoint.h, which says more, in the C ABI. c_api.h includes this. */
#pragma once

#include "seqfuse/c_api.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming) */

typedef struct seqfuse_checkpoint* seqfuse_checkpoint_t;

SEQFUSE_API seqfuse_status_t seqfuse_checkpoint_open(seqfuse_checkpoint_t* checkpoint,
                                                     const char* path);
SEQFUSE_API void seqfuse_checkpoint_destroy(seqfuse_checkpoint_t checkpoint);

/* The name of each tensor, and null after the last. */
SEQFUSE_API const char* seqfuse_checkpoint_tensor_name(seqfuse_checkpoint_t checkpoint,
                                                       int32_t index);
/* A copy that lasts as long as the checkpoint. It is dense if `precision` is null, and otherwise a
 * weight that is packed at that precision. */
SEQFUSE_API seqfuse_status_t seqfuse_checkpoint_read(seqfuse_checkpoint_t checkpoint,
                                                     const char* name, const char* precision,
                                                     seqfuse_memory_desc_t* desc, void** data);

/* A plan of "linear" that owns the weight and any bias of the torch.nn.Linear at the path `module`.
 * Execute it on "x" and "y" alone, which are dense float32: [rows, in] and [rows, out]. The
 * activation and the precision may be null. It runs once here, so that executing it on this thread
 * allocates nothing. */
SEQFUSE_API seqfuse_status_t seqfuse_checkpoint_plan_linear(
    seqfuse_plan_t* plan, seqfuse_checkpoint_t checkpoint, const char* module, int64_t rows,
    int64_t in, int64_t out, const char* activation, const char* precision);

/* NOLINTEND(readability-identifier-naming) */

#ifdef __cplusplus
}
#endif
