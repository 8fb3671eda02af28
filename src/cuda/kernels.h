// The operators of the CUDA back end. Each one's file specialises these, and gpu.cu lists them.
#pragma once

#include "ops/token_movement/operators.h"
#include "plan/implementation.h"
#include "seqfuse/seqfuse.h"

namespace seqfuse::cuda {

template <class Tensors, class Options>
void Run(Context& context, const Tensors& t, const Options& options);

// The other GpuVariants.
template <class Tensors, class Options>
void RunPersistent(Context& context, const Tensors& t, const Options& options);
template <class Tensors, class Options>
void RunCudnn(Context& context, const Tensors& t, const Options& options);

}  // namespace seqfuse::cuda
