#pragma once

#include <sys/mman.h>

#include <cstdint>

#include "core/arithmetic.h"

namespace seqfuse {

// For memory that we have just allocated. Large blocks come fresh from the kernel, and faulting
// them in 4 KB at a time takes longer than most operators do. It is only advice, so it may fail.
inline void AskForHugePages(void* data, int64_t bytes) {
  constexpr int64_t kHugePage = int64_t{2} << 20;
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<intptr_t>(data);
  const int64_t start = RoundUp(address, kHugePage);
  madvise(reinterpret_cast<void*>(start), RoundDown(address + bytes, kHugePage) - start,
          MADV_HUGEPAGE);
}

}  // namespace seqfuse
