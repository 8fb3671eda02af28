// What the library notices of others that want the same cores, and how it makes room for them.
// No result depends on it, since none depends on the thread count.
#pragma once

#include <chrono>

namespace seqfuse {

using Clock = std::chrono::steady_clock;

// A thread that is running a parallel region. Those that do so at the same time divide the cores
// among themselves, because a team that waits for a member with no core is slower than one thread.
class Caller {
 public:
  explicit Caller(int wanted_threads);
  Caller(const Caller&) = delete;
  ~Caller();

  int threads() const { return threads_; }

 private:
  int threads_;
};

// Threads that meet at every step of a recurrence get on only while all of them have a core. This
// is false for a while after other programs have made them slower than one thread would have been.
bool LockstepPays();
// One of `size` such threads has spent `stalled` of `elapsed` waiting for the others.
void ReportLockstep(int size, Clock::duration stalled, Clock::duration elapsed);
// For tests, whose many threads on few cores would otherwise seldom run in lockstep.
void ResumeLockstep();

}  // namespace seqfuse
