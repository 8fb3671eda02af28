#include "platform/team.h"

#include <linux/futex.h>
#include <omp.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <exception>
#include <span>
#include <thread>
#include <utility>

#include "platform/crowding.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace seqfuse {
namespace {

#if defined(__x86_64__)
using FloatControl = uint32_t;
constexpr FloatControl kFlushSubnormals = 0x9FC0;  // Also: no traps, and round to nearest.
FloatControl ReadFloatControl() { return _mm_getcsr(); }
void WriteFloatControl(FloatControl control) { _mm_setcsr(control); }
void Pause() { _mm_pause(); }
void FinishStreaming() { _mm_sfence(); }
#elif defined(__aarch64__)
using FloatControl = uint64_t;
constexpr FloatControl kFlushSubnormals = 1 << 24;  // Also: no traps, and round to nearest.
FloatControl ReadFloatControl() {
  FloatControl control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  return control;
}
void WriteFloatControl(FloatControl control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
void Pause() { asm volatile("isb"); }
void FinishStreaming() {}
#else
#error "seqfuse supports x86-64 and AArch64"
#endif

// How long this thread has waited at its subteam's barriers in this region.
struct Lockstep {
  int size = 0;
  Clock::duration stalled{};
};
thread_local Lockstep lockstep;

void RunMember(const Team& team, FunctionRef<void(const Team&)> body) {
  const FloatControl callers = ReadFloatControl();
  const Clock::time_point start = team.size() > 1 ? Clock::now() : Clock::time_point();
  WriteFloatControl(kFlushSubnormals);
  body(team);
  FinishStreaming();  // Stores that go around the caches are not ordered with the others.
  WriteFloatControl(callers);
  if (team.size() == 1 || lockstep.size == 0) return;
  ReportLockstep(lockstep.size, lockstep.stalled, Clock::now() - start);
  lockstep = {};
}

// In a word that threads wait on, this bit says that one of them sleeps.
constexpr int kAsleep = 1 << 30;

int Read(const std::atomic<int>& word) { return word.load(std::memory_order_acquire) & ~kAsleep; }

void Announce(std::atomic<int>& word, int value) {
  if ((word.exchange(value, std::memory_order_release) & kAsleep) != 0)
    syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

// It spins for a few microseconds, since a time step of an LSTM may be no longer than that. Then it
// yields, since the thread it waits for may need this core. Once it has waited ten times as long
// as waking takes, it sleeps. Returns the time after the spinning.
Clock::duration WaitWhile(std::atomic<int>& word, int value) {
  constexpr std::chrono::microseconds kAwake(500);
  for (int spins = 0; spins < 300; ++spins) {
    if (Read(word) != value) return {};
    Pause();
  }
  const Clock::time_point start = Clock::now();
  while (Read(word) == value) {
    if (Clock::now() - start < kAwake) {
      std::this_thread::yield();
      continue;
    }
    int expected = value;
    word.compare_exchange_strong(expected, value | kAsleep, std::memory_order_relaxed);
    syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value | kAsleep, nullptr, nullptr, 0);
  }
  return Clock::now() - start;
}

// The threads that one thread leads. Between regions all are idle and no rendezvous has an arrival,
// so nothing needs clearing.
class Pool {
 public:
  void Run(int threads, FunctionRef<void(const Team&)> body) {
    if (threads <= 1) return RunMember(Team(0, 1, rendezvous_.data()), body);
    if (held_ > 0) return RunOnHeld(std::min(threads, held_), body);
    const Caller caller(threads);
    if (caller.threads() == 1) return Run(1, body);
    RunInRegion(caller.threads(), body);
  }

  void Hold(int threads, FunctionRef<void()> work) {
    const Caller caller(threads);
    std::exception_ptr failure;
#pragma omp parallel num_threads(caller.threads())
    if (omp_get_thread_num() > 0) {
      StandBy(omp_get_thread_num());
    } else {
      held_ = omp_get_num_threads();
      try {
        work();
      } catch (...) {
        failure = std::current_exception();
      }
      Tell(std::exchange(held_, 0), kLeave);
    }
    if (failure) std::rethrow_exception(failure);
  }

 private:
  enum Order : uint8_t { kIdle, kRun, kLeave };
  struct alignas(64) Mailbox {
    std::atomic<int> order;
    int size;
    FunctionRef<void(const Team&)> body;
  };

  // Clang registers the thread with OpenMP at the start of any function that has a region, which
  // locks and allocates. A call on one thread must do neither, so this is a function apart.
  [[gnu::noinline]] void RunInRegion(int threads, FunctionRef<void(const Team&)> body) {
    // OpenMP may grant fewer threads than we ask for: one, inside another region.
#pragma omp parallel num_threads(threads)
    RunMember(Team(omp_get_thread_num(), omp_get_num_threads(), rendezvous_.data()), body);
  }

  void Tell(int size, Order order, FunctionRef<void(const Team&)> body = {}) {
    for (Mailbox& mailbox : std::span(mailboxes_).subspan(1, size - 1)) {
      mailbox.size = size;
      mailbox.body = body;
      Announce(mailbox.order, order);
    }
  }

  void StandBy(int thread) {
    Mailbox& mailbox = mailboxes_[thread];
    for (int order = kIdle; order != kLeave;) {
      WaitWhile(mailbox.order, kIdle);
      order = Read(mailbox.order);
      if (order == kRun) RunMember(Team(thread, mailbox.size, rendezvous_.data()), mailbox.body);
      Announce(mailbox.order, kIdle);
    }
  }

  void RunOnHeld(int size, FunctionRef<void(const Team&)> body) {
    Tell(size, kRun, body);
    RunMember(Team(0, size, rendezvous_.data()), body);
    for (Mailbox& mailbox : std::span(mailboxes_).subspan(1, size - 1))
      WaitWhile(mailbox.order, kRun);
  }

  int held_ = 0;  // The leader included.
  std::array<Team::Rendezvous, kMaxThreads + 1> rendezvous_{};
  std::array<Mailbox, kMaxThreads> mailboxes_{};
};

thread_local Pool pool;

// A child of fork() has none of its parent's threads, and libgomp would wait for them for ever.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace

void Team::Wait() const {
  const int round = Read(rendezvous_->round);
  if (rendezvous_->arrived.fetch_add(1, std::memory_order_acq_rel) == size_ - 1) {
    rendezvous_->arrived.store(0, std::memory_order_relaxed);
    return Announce(rendezvous_->round, round ^ 1);
  }
  const Clock::duration stalled = WaitWhile(rendezvous_->round, round);
  if (stalled.count() > 0 && rendezvous_ != table_) lockstep = {size_, lockstep.stalled + stalled};
}

int ResolveThreads(int requested) {
  Require(requested >= 0, "threads must be at least 0, got ", requested);
  return std::min(requested > 0 ? requested : omp_get_max_threads(), kMaxThreads);
}

void Parallel(int threads, FunctionRef<void(const Team&)> body) { pool.Run(threads, body); }

void HoldThreads(int threads, FunctionRef<void()> work) { pool.Hold(threads, work); }

}  // namespace seqfuse
