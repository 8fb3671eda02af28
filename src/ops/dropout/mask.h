#pragma once

#include "base/dropout.h"
#include "seqfuse/dropout.h"

namespace seqfuse {

inline Dropout MaskOf(const DropoutTensors& t, const DropoutOptions& options) {
  return {t.seed, DropoutSite::kLinear, options.dropout_layer, options.dropout, options.training};
}

// The map is its own transpose.
inline DropoutTensors OfGradients(const Backward<DropoutTensors>& t) {
  return {.x = t.grad.y, .seed = t.forward.seed, .y = t.grad.x};
}

}  // namespace seqfuse
