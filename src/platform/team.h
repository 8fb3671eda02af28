// Threads. Every parallel region of the library is opened here.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/function_ref.h"

namespace seqfuse {

inline constexpr int kMaxThreads = 256;

// One thread's view of a group of threads that run the same code.
class Team {
 public:
  struct alignas(64) Rendezvous {
    std::atomic<int> arrived;
    std::atomic<int> round;
  };

  Team(int thread, int size, Rendezvous* table)
      : thread_(thread), size_(size), table_(table), rendezvous_(table) {}

  int size() const { return size_; }
  int index() const { return thread_ - leader_; }
  // Numbers within the whole region, for per-thread scratch: this thread's, and member 0's.
  int thread() const { return thread_; }
  int leader() const { return leader_; }

  // This member's share of `count` items.
  Range Share(int64_t count, int64_t grain = 1) const {
    return Range{0, count}.Part(index(), size_, grain);
  }

  void Barrier() const {
    if (size_ > 1) Wait();
  }

  // The subteam that this thread is in, when the whole region is cut into runs of `size` threads.
  // `size` divides the region's, and the whole team passes a barrier before it is cut another way.
  Team Subteam(int size) const {
    Team subteam = *this;
    subteam.size_ = size;
    subteam.leader_ = thread_ / size * size;
    subteam.rendezvous_ = table_ + 1 + thread_ / size;
    return subteam;
  }

 private:
  void Wait() const;

  int thread_;
  int leader_ = 0;
  int size_;
  Rendezvous* table_;  // Entry 0 is the region's; the others are its subteams'.
  Rendezvous* rendezvous_;
};

// What a Handle's thread count stands for.
int ResolveThreads(int requested);

// How many of `available` threads a job of about `cycles` repays.
constexpr int ThreadsFor(int available, double cycles) {
  constexpr double kCyclesPerThread = 8000;  // A region costs about 3000 to open and close.
  return static_cast<int>(std::clamp<double>(cycles / kCyclesPerThread, 1, available));
}

// Runs `body`, which must not throw or ask for threads itself, on each thread of a team of at most
// `threads`. Subnormal floats are flushed to zero meanwhile, so that time does not depend on
// values.
void Parallel(int threads, FunctionRef<void(const Team&)> body);

// Runs `work` on this thread, while the others stand by for each Parallel() that it calls.
// libgomp's own put themselves to sleep at once if the process has more of them than cores, as it
// does when a second thread has used OpenMP. Waking them for every small region then doubles the
// time.
void HoldThreads(int threads, FunctionRef<void()> work);

// Hands out the tasks 0 to count - 1 to whichever thread is free.
class TaskQueue {
 public:
  explicit TaskQueue(int64_t count) : count_(count) {}
  bool Take(int64_t& task) {
    task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_;
  }

  // Several in a row while there are plenty left, so that a thread can see what it will do next.
  bool Take(const Team& team, Range& tasks) {
    const int64_t left_over = count_ - next_.load(std::memory_order_relaxed);
    const int64_t many = std::max<int64_t>(1, left_over / (int64_t{6} * team.size()));
    tasks = Range{0, count_}.From(next_.fetch_add(many, std::memory_order_relaxed), many);
    return !tasks.empty();
  }

 private:
  alignas(64) std::atomic<int64_t> next_ = 0;
  int64_t count_;
};

}  // namespace seqfuse
