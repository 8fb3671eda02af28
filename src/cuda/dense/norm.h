// Layer norm with the steps that come before it in a Transformer block.
#pragma once

#include "base/dropout.h"
#include "cuda/runtime/view.h"
#include "seqfuse/layer_norm.h"

namespace seqfuse::cuda {

// LayerNorm of residual + dropout(x).
void Normalize(Queue queue, const LayerNormTensors& t, const LayerNormOptions& options,
               const Dropout& dropout = {});

// Its backward pass. With dropout, forward.x is the whole sum, and only grad.x gets the mask.
void NormalizeBackward(Context& context, const Backward<LayerNormTensors>& t,
                       const LayerNormOptions& options, const Dropout& dropout = {});

}  // namespace seqfuse::cuda
