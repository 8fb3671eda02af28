/* Layer norm forward and backward through the C ABI. */
#include <seqfuse/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static void check(seqfuse_status_t status) {
  if (status == seqfuse_success) return;
  fprintf(stderr, "%s\n", seqfuse_last_error());
  exit(1);
}

static void run(seqfuse_op_desc_t desc, int count, const seqfuse_arg_t* args) {
  seqfuse_plan_t plan;
  check(seqfuse_plan_create(&plan, desc, -1));
  check(seqfuse_execute(plan, NULL, count, args));
  seqfuse_plan_destroy(plan);
  seqfuse_op_desc_destroy(desc);
}

int main(void) {
  float x[2][4] = {{1, 2, 3, 4}, {0, 0, 8, 8}}, scale[4] = {1, 1, 2, 2};
  float grad_y[2][4] = {{1, 0, 0, 0}, {0, 0, 0, 1}};
  float y[2][4], mean[2], variance[2], grad_x[2][4], grad_scale[4];
  const seqfuse_arg_t args[] = {{"x", x},           {"scale", scale},          {"y", y},
                                {"mean", mean},     {"variance", variance},    {"grad.y", grad_y},
                                {"grad.x", grad_x}, {"grad.scale", grad_scale}};
  const int64_t dims[] = {2, 4};
  seqfuse_memory_desc_t data;
  seqfuse_op_desc_t desc;

  check(seqfuse_memory_desc_init(&data, 2, dims, seqfuse_f32, NULL));
  check(seqfuse_layer_norm_forward_desc_init(&desc, seqfuse_forward_training, &data, NULL, 1e-5f,
                                             seqfuse_use_scale));
  run(desc, 8, args);
  check(seqfuse_layer_norm_backward_desc_init(&desc, seqfuse_backward, NULL, &data, NULL, 1e-5f,
                                              seqfuse_use_scale));
  run(desc, 8, args);

  printf("y: %.2f %.2f %.2f %.2f\n", y[0][0], y[0][1], y[0][2], y[0][3]);
  printf("grad x: %.2f, grad scale: %.2f\n", grad_x[0][0], grad_scale[0]);
  return 0;
}
