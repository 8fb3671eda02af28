/* Continues some token ids, and prints each new one as it comes. For GPT-2, "Hello, my name is" is
 * 15496 11 616 1438 318. */
#include <seqfuse/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static void check(seqfuse_status_t status) {
  if (status == seqfuse_success) return;
  fprintf(stderr, "%s\n", seqfuse_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc < 3) return fprintf(stderr, "usage: generate_ids FOLDER ID...\n"), 1;
  int64_t ids[argc - 2];
  for (int i = 2; i < argc; ++i) ids[i - 2] = strtoll(argv[i], NULL, 10);
  const seqfuse_prompt_t prompt = {
      .length = argc - 2, .ids = ids, .max_new_tokens = &(int64_t){20}};

  seqfuse_generator_t model;
  seqfuse_generation_t generation;
  check(seqfuse_generator_load(&model, argv[1], NULL));
  check(seqfuse_generation_create(&generation, model, 1, &prompt));
  for (int32_t done = 0, printed = 0; !done; fflush(stdout)) {
    seqfuse_sample_t sample;
    check(seqfuse_generation_step(generation, 0, &done));
    check(seqfuse_generation_sample(generation, 0, &sample));
    while (printed < sample.length) printf("%lld\n", (long long)sample.tokens[printed++]);
  }
  seqfuse_generation_destroy(generation);
  seqfuse_generator_destroy(model);
}
