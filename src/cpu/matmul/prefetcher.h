#pragma once

#include <array>

#include "cpu/matmul/matrix.h"

namespace seqfuse::cpu {

// Brings the rows of some matrices into the second-level cache, one row of each at every Step().
// Stepping it between the stages of one task hides the trip from memory of the next task's data.
class Prefetcher {
 public:
  void Add(const Matrix& matrix) {
    if (matrix.data == nullptr || count_ == kCapacity) return;
    const int64_t bytes = SizeOf(matrix.dtype);
    runs_[count_++] = {static_cast<const char*>(matrix.data), matrix.rows,
                       matrix.row_stride * bytes, std::min(matrix.columns * bytes, kMostRowBytes)};
  }

  [[gnu::always_inline]] void Step() {
    for (int i = 0; i < count_; ++i) {
      const Runs& runs = runs_[i];
      if (row_ >= runs.count) continue;
      for (int64_t at = 0; at < runs.bytes; at += 64)
        __builtin_prefetch(runs.first + row_ * runs.stride + at, 0, 2);
    }
    ++row_;
  }

 private:
  static constexpr int kCapacity = 8;
  static constexpr int64_t kMostRowBytes = 512;  // The hardware follows a longer row by itself.

  struct Runs {
    const char* first;
    int64_t count, stride, bytes;
  };
  std::array<Runs, kCapacity> runs_{};
  int count_ = 0;
  int64_t row_ = 0;
};

}  // namespace seqfuse::cpu
