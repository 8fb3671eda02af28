/* Stack and StackCache of stack.h, which says more, in the C ABI. c_api.h includes this. */
#pragma once

#include "seqfuse/c_api.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming) */

typedef struct seqfuse_stack* seqfuse_stack_t;
typedef struct seqfuse_cache* seqfuse_cache_t;

typedef struct {
  const char* name;
  const seqfuse_memory_desc_t* desc; /* If it is null, the tensor is left out. */
  void* data;
} seqfuse_tensor_t;

/* A block's tensor `entry` is the one that each step calls `name`. */
typedef struct {
  const char* entry;
  const char* name;
} seqfuse_taken_t;

typedef struct {
  seqfuse_op_desc_t desc; /* Its operator, its options, and the layouts of its own tensors, */
  int32_t arg_count;      /* whose data is here, and must outlive the stack. */
  const seqfuse_arg_t* args;
  int32_t taken_count;
  const seqfuse_taken_t* taken;
} seqfuse_block_t;

/* It keeps nothing of the blocks but their data. Any thread may run a stack. */
SEQFUSE_API seqfuse_status_t seqfuse_stack_create(seqfuse_stack_t* stack, int32_t count,
                                                  const seqfuse_block_t* blocks);
SEQFUSE_API void seqfuse_stack_destroy(seqfuse_stack_t stack);

/* The tensors have the names of StackStep's members, or those that blocks take; "x" and "y" are
 * required. The handle and the cache may be null. */
SEQFUSE_API seqfuse_status_t seqfuse_stack_run(seqfuse_stack_t stack,
                                               const seqfuse_handle_t* handle,
                                               seqfuse_cache_t cache, int32_t count,
                                               const seqfuse_tensor_t* tensors);
/* For such a step. It reads no data. */
SEQFUSE_API seqfuse_status_t seqfuse_stack_workspace_size(seqfuse_stack_t stack,
                                                          seqfuse_cache_t cache, int32_t count,
                                                          const seqfuse_tensor_t* tensors,
                                                          int32_t threads, size_t* bytes);

/* A cache may outlive its stack. */
SEQFUSE_API seqfuse_status_t seqfuse_cache_create(seqfuse_cache_t* cache, seqfuse_stack_t stack,
                                                  int64_t samples, int64_t capacity,
                                                  seqfuse_data_type_t data_type);
SEQFUSE_API seqfuse_status_t seqfuse_cache_fork(seqfuse_cache_t* fork, seqfuse_cache_t cache,
                                                int64_t beams);
SEQFUSE_API void seqfuse_cache_destroy(seqfuse_cache_t cache);

typedef struct {
  int64_t samples, capacity;
  const int64_t* lengths; /* [samples]. Valid until the capacity changes. */
} seqfuse_cache_sizes_t;

SEQFUSE_API seqfuse_status_t seqfuse_cache_sizes(seqfuse_cache_t cache,
                                                 seqfuse_cache_sizes_t* sizes);
SEQFUSE_API seqfuse_status_t seqfuse_cache_reserve(seqfuse_cache_t cache, int64_t capacity);
/* These two take an entry for each sample. */
SEQFUSE_API seqfuse_status_t seqfuse_cache_crop(seqfuse_cache_t cache, int64_t count,
                                                const int64_t* lengths);
SEQFUSE_API seqfuse_status_t seqfuse_cache_reorder(seqfuse_cache_t cache, int64_t count,
                                                   const int64_t* parents);

/* NOLINTEND(readability-identifier-naming) */

#ifdef __cplusplus
}
#endif
