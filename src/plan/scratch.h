// The scratch of calls that bring no workspace. Fresh pages cost more than most operators do, so it
// is kept between calls: a little by each thread, and the large blocks in one pool.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

namespace seqfuse::detail {

// Lends each block to one call at a time, and bounds those that wait for the next.
class ScratchPool {
 public:
  using Time = std::chrono::seconds;

  static constexpr int64_t kMaxIdleBytes = int64_t{256} << 20;
  // Faulting all of that in again takes about a hundredth of this time.
  static constexpr Time kPatience{10};

  // The block comes back when the pointer is dropped.
  std::shared_ptr<void> Lend(int64_t bytes, Time now);
  // Frees the idle blocks that no call has needed for kPatience. It locks only if there are any.
  void Shrink(Time now);
  void Clear() { Shrink(kNever - Time(1)); }
  int64_t idle_bytes();

  // Never destroyed, since other threads may still be calling while the process exits.
  static ScratchPool& Instance();

 private:
  static constexpr Time kNever = Time::max();

  struct Block {
    std::shared_ptr<void> memory;
    int64_t bytes;
    Time expiry;
  };
  using Blocks = std::list<Block>;  // Splicing cannot fail, and lets blocks be freed unlocked.

  Blocks TakeBestFit(int64_t bytes);
  void TakeBack(Blocks& lent);

  std::mutex mutex_;
  Blocks idle_;  // The last to come back is first.
  // No later than any idle block's. Every small call reads it, so it has a cache line of its own.
  alignas(64) std::atomic<Time> first_expiry_ = kNever;
};

// Up to this much for each thread of a call is the caller's own, so that small calls take no lock.
// Even a product of one row sets half a second-level cache aside for each thread.
inline constexpr int64_t kMaxThreadScratch = int64_t{2} << 20;

// Aligned to kWorkspaceAlignment, and the caller's until it drops the pointer.
std::shared_ptr<void> BorrowScratch(int64_t bytes, int threads);

// Frees the pool's idle blocks and the calling thread's own.
void ReleaseScratch();

}  // namespace seqfuse::detail
