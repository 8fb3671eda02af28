// Choices that several operators share.
#pragma once

#include <cstdint>

namespace seqfuse {

enum class Activation : uint8_t {
  kNone,
  kRelu,
  kGelu,      // The erf form.
  kGeluTanh,  // The tanh approximation.
  kSilu,
  kQuickGelu,  // x * sigmoid(1.702 x), as in CLIP.
  kSigmoid,
  kTanh,
};

enum class Norm : uint8_t { kNone, kLayer, kRms };

// Which key lies on query 0's diagonal, for causal masks and windows.
enum class Alignment : uint8_t {
  kStart,  // Key 0, as with PyTorch's is_causal.
  kEnd,    // The one that puts the last query on the last key, as with a cache.
};

}  // namespace seqfuse
