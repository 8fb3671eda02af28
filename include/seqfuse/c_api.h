/* The C ABI, for C99 and for other languages.
 *
 * Describe a problem, make a plan from the description, and execute the plan on pointers.
 * Operators, tensors and options have the names of the C++ headers: "lstm", "x", "weight_ih[1]",
 * "grad.x", "state_size". Every function returns a status and lets no exception out. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "seqfuse/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming) */

typedef int32_t seqfuse_status_t;
enum {
  seqfuse_success,
  seqfuse_invalid_arguments,
  seqfuse_out_of_range, /* An index, length or offset held in a tensor. */
  seqfuse_unimplemented,
  seqfuse_out_of_memory,
  seqfuse_runtime_error,
};

/* What the calling thread's last failed call had to say. Valid until its next failure. */
SEQFUSE_API const char* seqfuse_last_error(void);

/* Memory descriptors. */

typedef int32_t seqfuse_data_type_t;
enum {
  seqfuse_bool = 1,
  seqfuse_s32,
  seqfuse_s64,
  seqfuse_f16,
  seqfuse_bf16,
  seqfuse_f32,
  seqfuse_f64
};

enum {
  seqfuse_memory_add = 1 << 0,    /* An output that is added to, not overwritten. */
  seqfuse_memory_packed = 1 << 1, /* Set by seqfuse_pack_weight(), */
  seqfuse_memory_format = 7 << 2, /* which also says in these bits how it packed. */
};

enum { seqfuse_max_ndims = 8 };

typedef struct {
  int32_t ndims;
  seqfuse_data_type_t data_type;
  uint32_t flags;
  int64_t dims[seqfuse_max_ndims];
  int64_t strides[seqfuse_max_ndims]; /* In elements. */
} seqfuse_memory_desc_t;

/* Null strides mean dense and row-major. */
SEQFUSE_API seqfuse_status_t seqfuse_memory_desc_init(seqfuse_memory_desc_t* desc, int32_t ndims,
                                                      const int64_t* dims,
                                                      seqfuse_data_type_t data_type,
                                                      const int64_t* strides);

/* Packs an [out, in] weight for inference into `packed`, which has `bytes` bytes, and describes it.
 * If `packed` is null, only sets `bytes`. */
SEQFUSE_API seqfuse_status_t seqfuse_pack_weight(const seqfuse_memory_desc_t* desc,
                                                 const void* weight,
                                                 seqfuse_memory_desc_t* packed_desc, void* packed,
                                                 size_t* bytes);

/* The same at a precision: "exact", "bfloat16", "int8" or "int4". A plan that takes the packed
 * weight multiplies at that precision. Its tensors keep their data types. */
SEQFUSE_API seqfuse_status_t seqfuse_pack_weight_as(const char* precision,
                                                    const seqfuse_memory_desc_t* desc,
                                                    const void* weight,
                                                    seqfuse_memory_desc_t* packed_desc,
                                                    void* packed, size_t* bytes);

/* Operation descriptors. */

typedef int32_t seqfuse_prop_kind_t;
enum {
  seqfuse_forward_training, /* Dropout is on, and the state for backward is saved. */
  seqfuse_forward_inference,
  seqfuse_backward,      /* The gradients of the data and of the parameters. */
  seqfuse_backward_data, /* Those of the data alone. */
};

typedef struct seqfuse_op_desc* seqfuse_op_desc_t;

/* Describe the inputs, and the optional outputs that you want. For backward, describe the same
 * ones again. The plan gives a dense layout to every other tensor that the kind needs. */
SEQFUSE_API seqfuse_status_t seqfuse_op_desc_create(seqfuse_op_desc_t* desc, const char* op,
                                                    seqfuse_prop_kind_t prop_kind);
/* A copy with another propagation kind. */
SEQFUSE_API seqfuse_status_t seqfuse_op_desc_clone(seqfuse_op_desc_t* desc, seqfuse_op_desc_t from,
                                                   seqfuse_prop_kind_t prop_kind);
SEQFUSE_API void seqfuse_op_desc_destroy(seqfuse_op_desc_t desc);

/* A null memory descriptor leaves the tensor out, even a gradient that the kind implies. */
SEQFUSE_API seqfuse_status_t seqfuse_op_desc_set_tensor(seqfuse_op_desc_t desc, const char* name,
                                                        const seqfuse_memory_desc_t* memory);
/* Asks for an optional output, in whatever layout the plan picks. */
SEQFUSE_API seqfuse_status_t seqfuse_op_desc_want_tensor(seqfuse_op_desc_t desc, const char* name);
/* For integers, reals and flags (0 or 1). */
SEQFUSE_API seqfuse_status_t seqfuse_op_desc_set_number(seqfuse_op_desc_t desc, const char* option,
                                                        double value);
/* For enums, in lower case: "gelu_tanh". */
SEQFUSE_API seqfuse_status_t seqfuse_op_desc_set_choice(seqfuse_op_desc_t desc, const char* option,
                                                        const char* value);

/* Plans. They are immutable, so any thread may execute one. */

typedef struct seqfuse_plan* seqfuse_plan_t;

/* An implementation index of -1 takes the first one that accepts the problem. */
SEQFUSE_API seqfuse_status_t seqfuse_plan_create(seqfuse_plan_t* plan, seqfuse_op_desc_t desc,
                                                 int32_t implementation_index);
SEQFUSE_API void seqfuse_plan_destroy(seqfuse_plan_t plan);

/* The name of each tensor that the plan takes, and null after the last. */
SEQFUSE_API const char* seqfuse_plan_tensor_name(seqfuse_plan_t plan, int32_t index);
SEQFUSE_API seqfuse_status_t seqfuse_plan_query_tensor(seqfuse_plan_t plan, const char* name,
                                                       seqfuse_memory_desc_t* memory);
SEQFUSE_API seqfuse_status_t seqfuse_plan_workspace_size(seqfuse_plan_t plan, int32_t threads,
                                                         size_t* bytes);

typedef struct {
  void* stream;    /* Unused on the CPU. */
  int32_t threads; /* 0 takes OpenMP's maximum. */
  void* workspace; /* Aligned to 64 bytes. If it is null, the library provides one. */
  size_t workspace_size_in_bytes;
} seqfuse_handle_t;

typedef struct {
  const char* name;
  void* data;
} seqfuse_arg_t;

/* The handle may be null. An argument that the operator has but this plan does not use is ignored,
 * so forward and backward can share one array. */
SEQFUSE_API seqfuse_status_t seqfuse_execute(seqfuse_plan_t plan, const seqfuse_handle_t* handle,
                                             int32_t count, const seqfuse_arg_t* args);

/* Models: the classes of models.h, which says more. Arrays
 * are dense and row-major. Options may be null, and a member that is zero has its default. A
 * precision is "exact", "bfloat16", "int8" or "int4". `threads` is as in a handle. */

typedef struct seqfuse_encoder* seqfuse_encoder_t;

typedef struct {
  const char* precision;
  /* "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken" or "pooler". */
  const char* pooling;
  int32_t normalize;     /* 1 for yes, and -1 for no. */
  int32_t prepared_text; /* 1 for yes. */
} seqfuse_encoder_options_t;

typedef struct {
  int64_t hidden_size, vocabulary_size, max_tokens, embedding_size;
} seqfuse_encoder_sizes_t;

typedef struct {
  int64_t samples;
  int64_t tokens;                /* Of each sample, or with token_offsets of them all. */
  const int64_t* input_ids;      /* [samples, tokens], or with token_offsets [tokens] */
  const int64_t* attention_mask; /* Like input_ids, optional */
  const int64_t* token_type_ids; /* Like input_ids, optional */
  const int64_t* token_offsets;  /* [samples + 1], optional */
} seqfuse_token_batch_t;

SEQFUSE_API seqfuse_status_t seqfuse_encoder_load(seqfuse_encoder_t* model, const char* folder,
                                                  const seqfuse_encoder_options_t* options);
SEQFUSE_API void seqfuse_encoder_destroy(seqfuse_encoder_t model);
SEQFUSE_API seqfuse_status_t seqfuse_encoder_sizes(seqfuse_encoder_t model,
                                                   seqfuse_encoder_sizes_t* sizes);
/* y gets hidden_size floats for each entry of input_ids, */
SEQFUSE_API seqfuse_status_t seqfuse_encoder_run(seqfuse_encoder_t model,
                                                 const seqfuse_token_batch_t* batch, float* y,
                                                 int32_t threads);
/* and here embedding_size floats for each sample. */
SEQFUSE_API seqfuse_status_t seqfuse_encoder_embed(seqfuse_encoder_t model,
                                                   const seqfuse_token_batch_t* batch, float* y,
                                                   int32_t threads);
/* The same, for a model that leaves each sample's prompt out of its pooling. */
SEQFUSE_API seqfuse_status_t seqfuse_encoder_embed_prompted(seqfuse_encoder_t model,
                                                            const seqfuse_token_batch_t* batch,
                                                            int64_t prompt_tokens, float* y,
                                                            int32_t threads);

typedef struct seqfuse_classifier* seqfuse_classifier_t;

typedef struct {
  const char* precision;
  int32_t prepared_text; /* 1 for yes. */
} seqfuse_classifier_options_t;

typedef struct {
  int64_t labels, vocabulary_size, max_tokens;
  int32_t labels_tokens; /* 1 if it labels each token, and 0 if each sample. */
} seqfuse_classifier_sizes_t;

SEQFUSE_API seqfuse_status_t seqfuse_classifier_load(seqfuse_classifier_t* model,
                                                     const char* folder,
                                                     const seqfuse_classifier_options_t* options);
SEQFUSE_API void seqfuse_classifier_destroy(seqfuse_classifier_t model);
SEQFUSE_API seqfuse_status_t seqfuse_classifier_sizes(seqfuse_classifier_t model,
                                                      seqfuse_classifier_sizes_t* sizes);
/* The name of each label, and null after the last. */
SEQFUSE_API const char* seqfuse_classifier_label(seqfuse_classifier_t model, int32_t index);
/* y gets a float for each label of each sample, or of each entry of input_ids. The scores are
 * "logits", "probabilities" or "relevance". */
SEQFUSE_API seqfuse_status_t seqfuse_classifier_run(seqfuse_classifier_t model,
                                                    const seqfuse_token_batch_t* batch,
                                                    const char* scores, float* y, int32_t threads);

typedef struct seqfuse_recurrent* seqfuse_recurrent_t;

typedef struct {
  const char* prefix;
  const char* precision;
  const char* nonlinearity; /* "tanh" or "relu". An RNN has no default. */
} seqfuse_recurrent_options_t;

typedef struct {
  const char* kind; /* "lstm", "gru" or "rnn". */
  int64_t input_size, hidden_size, h_size, output_size, num_layers, directions;
} seqfuse_recurrent_sizes_t;

typedef struct {
  int64_t steps, batch;
  const float* x;         /* [steps, batch, input_size] */
  float* y;               /* [steps, batch, output_size] */
  const int64_t* lengths; /* [batch]. It and the rest are optional. */
  const float *hx, *cx;   /* [num_layers * directions, batch, h_size or hidden_size] */
  float *hy, *cy;         /* Likewise. */
} seqfuse_sequence_batch_t;

SEQFUSE_API seqfuse_status_t seqfuse_recurrent_load(seqfuse_recurrent_t* model, const char* file,
                                                    const seqfuse_recurrent_options_t* options);
SEQFUSE_API void seqfuse_recurrent_destroy(seqfuse_recurrent_t model);
SEQFUSE_API seqfuse_status_t seqfuse_recurrent_sizes(seqfuse_recurrent_t model,
                                                     seqfuse_recurrent_sizes_t* sizes);
SEQFUSE_API seqfuse_status_t seqfuse_recurrent_run(seqfuse_recurrent_t model,
                                                   const seqfuse_sequence_batch_t* batch,
                                                   int32_t threads);

/* A stream may outlive its model. Unless they fail, the last three functions allocate nothing,
 * take no lock and make no system call. */
typedef struct seqfuse_stream* seqfuse_stream_t;

SEQFUSE_API seqfuse_status_t seqfuse_stream_create(seqfuse_stream_t* stream,
                                                   seqfuse_recurrent_t model, int64_t max_steps,
                                                   int64_t batch);
SEQFUSE_API void seqfuse_stream_destroy(seqfuse_stream_t stream);
SEQFUSE_API seqfuse_status_t seqfuse_stream_run(seqfuse_stream_t stream, int64_t steps,
                                                const float* x, float* y);
SEQFUSE_API seqfuse_status_t seqfuse_stream_reset(seqfuse_stream_t stream);
/* Where it keeps its state, which you may read and write. Only an LSTM's c is not null. */
SEQFUSE_API seqfuse_status_t seqfuse_stream_state(seqfuse_stream_t stream, float** h, float** c);

/* NOLINTEND(readability-identifier-naming) */

#ifdef __cplusplus
}
#endif

#include "seqfuse/c_checkpoint.h"
#include "seqfuse/c_generator.h"
#include "seqfuse/c_stack.h"
#include "seqfuse/compat/onednn.h"
