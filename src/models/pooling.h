// From a sample's hidden states to one vector, as sentence-transformers does it.
#pragma once

#include "seqfuse/models.h"

namespace seqfuse::models {

// sentence-transformers' name of a mode, or "pooler". Any other is an error that lists these.
Pooling PoolingNamed(std::string_view name);
const char* NameOf(Pooling mode);

// `states` has a row for each token that the mode reads, and `places` are where those
// tokens were before any padding was taken out. There is at least one. `origin` is the place of the
// sample's first token, which a prompt puts before them.
void Pool(Pooling mode, const float* states, std::span<const int64_t> places, int64_t origin,
          std::span<float> pooled);
void Normalize(std::span<float> embedding);

}  // namespace seqfuse::models
