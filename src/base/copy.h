// Moving data between views on the CPU.
#pragma once

#include <cstdint>

#include "seqfuse/tensor.h"

namespace seqfuse {

// `count` elements, `stride` apart.
struct Strip {
  void* data;
  DType dtype;
  int64_t stride = 1;
};

// Converts `from` and stores it in `to`, or adds it to `to`.
using StripCopier = void (*)(Strip from, Strip to, int64_t count, bool add);
void CopyStrip(Strip from, Strip to, int64_t count, bool add);

// Copy() without its checks. It honours to.accumulate, and unpacks a packed source.
void CopyView(const Tensor& from, const Tensor& to, int threads = 1, StripCopier copy = CopyStrip);

// Zeroes a view, whatever its accumulate flag says.
void ZeroView(const Tensor& view, int threads = 1);

}  // namespace seqfuse
