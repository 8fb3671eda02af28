#include "platform/crowding.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>

namespace seqfuse {
namespace {

using namespace std::chrono_literals;

// Another caller is counted for this long after it was met: between two of its regions it runs code
// of its own, and needs its core as much.
constexpr Clock::duration kMemory = 20ms;
// Lockstep is tried again after this many times what it lost, so the tries cost 3% at most.
constexpr int kPatience = 32;
constexpr Clock::duration kLongestPause = 10s;

const int kCores = omp_get_num_procs();

alignas(64) std::atomic<int> callers = 0;
alignas(64) std::atomic<Clock::rep> lockstep_resumes = 0;

// The most callers that this thread has lately been one of.
struct Crowd {
  int Meet(int now_calling) {
    if (now_calling == 1 && size == 1) return 1;
    const Clock::time_point now = Clock::now();
    if (now_calling >= size || now > met + kMemory) size = now_calling, met = now;
    return size;
  }

  int size = 1;
  Clock::time_point met;
};
thread_local Crowd crowd;

// A child of fork() has none of the others.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { callers = 0; });

}  // namespace

Caller::Caller(int wanted_threads) : threads_(wanted_threads) {
  const int size = crowd.Meet(callers.fetch_add(1, std::memory_order_relaxed) + 1);
  if (size > 1) threads_ = std::clamp(kCores / size, 1, wanted_threads);
}

Caller::~Caller() { crowd.Meet(callers.fetch_sub(1, std::memory_order_relaxed)); }

bool LockstepPays() {
  Clock::rep resumes = lockstep_resumes.load(std::memory_order_relaxed);
  if (resumes == 0) return true;
  if (Clock::now().time_since_epoch().count() < resumes) return false;
  lockstep_resumes.compare_exchange_strong(resumes, 0, std::memory_order_relaxed);
  return true;
}

void ResumeLockstep() { lockstep_resumes = 0; }

void ReportLockstep(int size, Clock::duration stalled, Clock::duration elapsed) {
  const Clock::duration lost = elapsed - size * (elapsed - stalled);
  if (lost <= 0s) return;
  const Clock::time_point resumes = Clock::now() + std::min(kPatience * lost, kLongestPause);
  lockstep_resumes.store(resumes.time_since_epoch().count(), std::memory_order_relaxed);
}

}  // namespace seqfuse
