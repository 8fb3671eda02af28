// Attention's two products for a few rows, as in decoding. Their time is that in which the keys and
// values arrive, so those are read where they lie, once, and not packed first. Each sum has the
// order and the bits that it has in the matrix product.
#if defined(SEQFUSE_CPU_ATTENTION_IN_PLACE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_ATTENTION_IN_PLACE_INL_H_
#undef SEQFUSE_CPU_ATTENTION_IN_PLACE_INL_H_
#else
#define SEQFUSE_CPU_ATTENTION_IN_PLACE_INL_H_
#endif

#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// So many keys or values are read side by side, before any after them.
inline constexpr int64_t kInPlaceKeys = 32;

// Fetches a task's keys, or its values, some way ahead of where they are read, and after their end
// the next task's. The hardware alone gets them at half the speed. It takes them to be dense, as
// they are in a cache; others come from a projection just now.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Matrix& rows, const void* then)
      : next_(reinterpret_cast<uintptr_t>(rows.data)),
        end_(next_ + rows.rows * rows.columns * SizeOf(rows.dtype)),
        then_(reinterpret_cast<uintptr_t>(then)),
        lead_(std::clamp<int64_t>(3 * kInPlaceKeys / 2 * rows.columns * SizeOf(rows.dtype),
                                  kLeastLead, kMostLead)) {}

  // Takes its lead. If no task before this one has fetched those first bytes, it does.
  void Start(bool is_first) {
    const int64_t lead = std::min(lead_, static_cast<int64_t>(end_ - next_));
    is_first ? Fetch(lead) : Skip(lead);
  }

  HWY_INLINE void Fetch(int64_t bytes) {
    for (int64_t byte = 0; byte < bytes; byte += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + byte));
    Skip(bytes);
  }
  HWY_INLINE void Skip(int64_t bytes) {
    next_ += bytes;
    if (HWY_UNLIKELY(next_ >= end_)) next_ += then_ - std::exchange(end_, UINTPTR_MAX);
  }
  Lookahead After(int64_t bytes) const {
    Lookahead later = *this;
    later.Skip(bytes);
    return later;
  }

 private:
  // On Zen 5 a shorter lead comes too late, and a longer one overflows the first-level cache.
  static constexpr int64_t kLeastLead = 10 << 10, kMostLead = 24 << 10;

  uintptr_t next_ = 0, end_ = UINTPTR_MAX, then_ = 0;
  int64_t lead_ = 0;
};

// Both products take a row for each key, of any float dtype, and fetch as many bytes as they read.

inline bool ScoresTakeInPlace(const Matrix& keys) {
  return keys.columns % 8 == 0 && keys.columns <= kDepthBlock && keys.row_stride % 2 == 0;
}
// scores = queries · keys'. It may write to the end of a vector.
void ScoreInPlace(const Matrix& queries, const Matrix& keys, const Matrix& scores,
                  const Lookahead& ahead);

inline bool SumsTakeInPlace(const Matrix& values) { return values.columns % kLanes == 0; }
// sums = weights · values, for at most kDepthBlock keys. Zeros pad the weights to a whole panel.
void SumInPlace(const Matrix& weights, const Matrix& values, const Matrix& sums, bool in_bfloat16,
                const Lookahead& ahead);

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
