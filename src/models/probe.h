// Which inputs of a language model's matrices are large, found with no data.
//
// That depends far more on the model than on the text, so a few fixed tokens show it.
#pragma once

#include "models/weights.h"

namespace seqfuse::models {

// It runs the layers in float32, and holds one block's weights at a time. It gives nothing unless
// the family is a decoder.
InputSizes Probe(const Family& family, Weights& weights);

}  // namespace seqfuse::models
