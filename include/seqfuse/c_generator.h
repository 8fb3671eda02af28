/* GeneratorModel and Generation of generator.h, which says more, in the C ABI. c_api.h includes
 * this. */
#pragma once

#include "seqfuse/c_api.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming) */

typedef struct seqfuse_generator* seqfuse_generator_t;
typedef struct seqfuse_generation* seqfuse_generation_t;

typedef struct {
  const char* precision;          /* "bfloat16", "int8" or "int4". Null is float32. */
  int32_t no_generation_defaults; /* Takes only the end tokens from the folder's. */
} seqfuse_generator_options_t;

typedef struct {
  int64_t vocabulary_size, max_tokens;
} seqfuse_generator_sizes_t;

/* The options may be null. Any threads may use a model at once. */
SEQFUSE_API seqfuse_status_t seqfuse_generator_load(seqfuse_generator_t* model, const char* folder,
                                                    const seqfuse_generator_options_t* options);
SEQFUSE_API void seqfuse_generator_destroy(seqfuse_generator_t model);
SEQFUSE_API seqfuse_status_t seqfuse_generator_sizes(seqfuse_generator_t model,
                                                     seqfuse_generator_sizes_t* sizes);

/* An option that is null is as the folder says. */
typedef struct {
  int64_t length;
  const int64_t* ids;
  const int64_t* max_new_tokens;
  int64_t end_token_count;
  const int64_t* end_tokens; /* For none, give any pointer and a count of 0. */
  const double *repetition_penalty, *temperature;
  const int64_t* top_k;
  const double *top_p, *min_p;
  const uint64_t* seed;
  int32_t no_draft, no_prefix_reuse;
} seqfuse_prompt_t;

enum { seqfuse_not_ended, seqfuse_ended_by_token, seqfuse_ended_by_length, seqfuse_ended_by_stop };

typedef struct {
  int64_t length;
  const int64_t* tokens; /* All the new ones so far. Valid until the next step. */
  int32_t ending;
} seqfuse_sample_t;

/* It copies the prompts, and may outlive its model. One thread may use it at a time. */
SEQFUSE_API seqfuse_status_t seqfuse_generation_create(seqfuse_generation_t* generation,
                                                       seqfuse_generator_t model, int64_t count,
                                                       const seqfuse_prompt_t* prompts);
SEQFUSE_API void seqfuse_generation_destroy(seqfuse_generation_t generation);
/* Runs the model once, and says whether every sample has ended. */
SEQFUSE_API seqfuse_status_t seqfuse_generation_step(seqfuse_generation_t generation,
                                                     int32_t threads, int32_t* done);
SEQFUSE_API seqfuse_status_t seqfuse_generation_stop(seqfuse_generation_t generation,
                                                     int64_t index);
SEQFUSE_API seqfuse_status_t seqfuse_generation_sample(seqfuse_generation_t generation,
                                                       int64_t index, seqfuse_sample_t* sample);

/* NOLINTEND(readability-identifier-naming) */

#ifdef __cplusplus
}
#endif
