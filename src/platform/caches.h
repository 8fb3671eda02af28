// The sizes that follow from this machine's caches. No result depends on them.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace seqfuse::cpu {

struct CacheBudget {
  // Half of it holds a block of a product's right operand. The C library reports 0 on AArch64,
  // whose servers have at least 512 KB.
  int64_t second_level;
  // Half of the last level. An output of this size is gone from there when it is next read, and
  // weights of a smaller one are not.
  int64_t streamed;
};

inline const CacheBudget& Caches() {
  static const CacheBudget budget = [] {
    const int64_t second = sysconf(_SC_LEVEL2_CACHE_SIZE), last = sysconf(_SC_LEVEL3_CACHE_SIZE);
    return CacheBudget{second > 0 ? second : 512 << 10,
                       std::clamp<int64_t>(last / 2, 4 << 20, 16 << 20)};
  }();
  return budget;
}

}  // namespace seqfuse::cpu
