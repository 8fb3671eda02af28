// cuDNN's fused attention, through its front end. That header is slow to compile and optional, so
// it stays behind this one.
#pragma once

#include <functional>

#include "seqfuse/tensor.h"

namespace seqfuse::cuda {

struct CudnnTensors {
  Tensor query, key, value, y;
  Tensor log_sum;  // [batch, heads, queries, 1], float32, dense. Optional going forward.
  Tensor grad_y, grad_query, grad_key, grad_value;  // All given for backward, or none.
};

struct CudnnPlan {
  int64_t workspace_bytes = 0;
  // Empty if cuDNN has no kernel for the problem. Every address must be a multiple of 16.
  std::function<void(const CudnnTensors&, void* workspace, void* stream)> run;
};

// A new layout takes cuDNN up to half a second; the latest 256 are kept.
CudnnPlan PlanWithCudnn(const CudnnTensors& t, float scale, bool causal);

}  // namespace seqfuse::cuda
