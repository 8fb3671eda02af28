/* Streams the numbers on standard input through a recurrent model, and prints a line for each step.
 * examples/train_denoiser.py trains such a model. */
#include <seqfuse/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { max_steps = 64 };

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(seqfuse_status_t status) {
  if (status != seqfuse_success) fail(seqfuse_last_error());
}

int main(int argc, char** argv) {
  seqfuse_recurrent_t model;
  seqfuse_recurrent_sizes_t sizes;
  seqfuse_stream_t stream;
  if (argc != 2) fail("usage: stream_signal MODEL.safetensors < NUMBERS");
  check(seqfuse_recurrent_load(&model, argv[1], NULL));
  check(seqfuse_recurrent_sizes(model, &sizes));
  check(seqfuse_stream_create(&stream, model, max_steps, 1));

  const int64_t room = max_steps * sizes.input_size;
  float* x = malloc(room * sizeof(float));
  float* y = malloc(max_steps * sizes.output_size * sizeof(float));
  if (x == NULL || y == NULL) fail("out of memory");

  for (int64_t count = room; count == room;) {
    for (count = 0; count < room && scanf("%f", &x[count]) == 1;) ++count;
    if ((count < room && !feof(stdin)) || count % sizes.input_size != 0)
      fail("the input must be numbers, as many for each step as the model takes");
    const int64_t steps = count / sizes.input_size;
    check(seqfuse_stream_run(stream, steps, x, y));
    for (int64_t i = 0; i < steps * sizes.output_size; ++i)
      printf("%g%c", y[i], (i + 1) % sizes.output_size == 0 ? '\n' : ' ');
  }

  free(x);
  free(y);
  seqfuse_stream_destroy(stream);
  seqfuse_recurrent_destroy(model);
  return 0;
}
