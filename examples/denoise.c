/* Raw frames in, each band's gain out: sigmoid(last(gru(tanh(first(x))))), from a state_dict. */
#include <seqfuse/c_api.h>
#include <stdio.h>

int main(int argc, char** argv) {
  const char* path = argc > 1 ? argv[1] : "denoiser.safetensors";
  float x[32], u[48], h[48], gain[32];
  seqfuse_checkpoint_t file;
  seqfuse_plan_t first, last;
  seqfuse_recurrent_t gru;
  seqfuse_recurrent_sizes_t sizes;
  seqfuse_stream_t stream;
  int failed = seqfuse_checkpoint_open(&file, path) || seqfuse_recurrent_load(&gru, path, NULL) ||
               seqfuse_recurrent_sizes(gru, &sizes) || seqfuse_stream_create(&stream, gru, 1, 1) ||
               seqfuse_checkpoint_plan_linear(&first, file, "first", 1, 32, 48, "tanh", NULL) ||
               seqfuse_checkpoint_plan_linear(&last, file, "last", 1, 48, 32, "sigmoid", NULL);
  if (!failed && (sizes.input_size != 48 || sizes.output_size != 48))
    return fputs("the GRU must be 48 wide\n", stderr), 1;
  while (!failed && fread(x, sizeof x, 1, stdin) == 1) { /* Nothing here allocates. */
    failed = seqfuse_execute(first, NULL, 2, (seqfuse_arg_t[]){{"x", x}, {"y", u}}) ||
             seqfuse_stream_run(stream, 1, u, h) ||
             seqfuse_execute(last, NULL, 2, (seqfuse_arg_t[]){{"x", h}, {"y", gain}});
    if (!failed) fwrite(gain, sizeof gain, 1, stdout);
  }
  return failed ? (fprintf(stderr, "%s\n", seqfuse_last_error()), 1) : 0;
}
