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
// What lockstep loses is a debt, which takes this many times as long to pay off. It stops while the
// debt is above the grace. So a busy machine costs 3% at most, and a hiccup suspends nothing.
constexpr int kPatience = 32;
constexpr Clock::duration kGrace = kPatience * 20ms, kLongestPause = 10s;

const int kCores = omp_get_num_procs();

alignas(64) std::atomic<int> callers = 0;
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is constant.
alignas(64) constinit std::atomic<Clock::time_point> debt_paid;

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
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is constant.
constinit thread_local Crowd crowd;

// A child of fork() has none of the others.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { callers = 0; });

}  // namespace

Caller::Caller(int wanted_threads) : threads_(wanted_threads) {
  const int size = crowd.Meet(callers.fetch_add(1, std::memory_order_relaxed) + 1);
  if (size > 1) threads_ = std::clamp(kCores / size, 1, wanted_threads);
}

Caller::~Caller() { crowd.Meet(callers.fetch_sub(1, std::memory_order_relaxed)); }

bool LockstepPays() { return Clock::now() + kGrace >= debt_paid.load(std::memory_order_relaxed); }

void ResumeLockstep() { debt_paid = Clock::time_point(); }

void ReportLockstep(int size, Clock::duration stalled, Clock::duration elapsed) {
  // All who waited for the same thread report it.
  const Clock::duration lost = (elapsed - size * (elapsed - stalled)) / (size - 1);
  if (lost <= 0s) return;
  const Clock::time_point now = Clock::now(), latest = now + kGrace + kLongestPause;
  Clock::time_point before = debt_paid.load(std::memory_order_relaxed);
  while (!debt_paid.compare_exchange_weak(
      before, std::min(std::max(before, now) + kPatience * lost, latest),
      std::memory_order_relaxed)) {
  }
}

}  // namespace seqfuse
