#include "platform/team.h"

#include <omp.h>
#include <pthread.h>

#include <array>
#include <exception>
#include <span>
#include <thread>
#include <utility>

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

void RunMember(const Team& team, FunctionRef<void(const Team&)> body) {
  const FloatControl callers = ReadFloatControl();
  WriteFloatControl(kFlushSubnormals);
  body(team);
  FinishStreaming();  // Stores that go around the caches are not ordered with the others.
  WriteFloatControl(callers);
}

// It spins for a few microseconds, since a time step of an LSTM may be no longer than that, and
// then yields, since the thread it waits for may have no core to run on.
template <class Condition>
void WaitUntil(const Condition& holds) {
  for (int spins = 0; spins < 300; ++spins) {
    if (holds()) return;
    Pause();
  }
  while (!holds()) std::this_thread::yield();
}

// The threads that one thread leads. Between regions all are idle and no rendezvous has an arrival,
// so nothing needs clearing.
class Pool {
 public:
  void Run(int threads, FunctionRef<void(const Team&)> body) {
    if (threads <= 1) return RunMember(Team(0, 1, rendezvous_.data()), body);
    if (held_ > 0) return RunOnHeld(std::min(threads, held_), body);
    // OpenMP may grant fewer threads than we ask for: one, inside another region.
#pragma omp parallel num_threads(threads)
    RunMember(Team(omp_get_thread_num(), omp_get_num_threads(), rendezvous_.data()), body);
  }

  void Hold(int threads, FunctionRef<void()> work) {
    std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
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
    std::atomic<Order> order;
    int size;
    FunctionRef<void(const Team&)> body;
  };

  void Tell(int size, Order order, FunctionRef<void(const Team&)> body = {}) {
    for (Mailbox& mailbox : std::span(mailboxes_).subspan(1, size - 1)) {
      mailbox.size = size;
      mailbox.body = body;
      mailbox.order.store(order, std::memory_order_release);
    }
  }

  void StandBy(int thread) {
    Mailbox& mailbox = mailboxes_[thread];
    for (Order order = kIdle; order != kLeave;) {
      WaitUntil([&] { return (order = mailbox.order.load(std::memory_order_acquire)) != kIdle; });
      if (order == kRun) RunMember(Team(thread, mailbox.size, rendezvous_.data()), mailbox.body);
      mailbox.order.store(kIdle, std::memory_order_release);
    }
  }

  void RunOnHeld(int size, FunctionRef<void(const Team&)> body) {
    Tell(size, kRun, body);
    RunMember(Team(0, size, rendezvous_.data()), body);
    for (const Mailbox& mailbox : std::span(mailboxes_).subspan(1, size - 1))
      WaitUntil([&] { return mailbox.order.load(std::memory_order_acquire) == kIdle; });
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
  const int round = rendezvous_->round.load(std::memory_order_relaxed);
  if (rendezvous_->arrived.fetch_add(1, std::memory_order_acq_rel) == size_ - 1) {
    rendezvous_->arrived.store(0, std::memory_order_relaxed);
    rendezvous_->round.store(round ^ 1, std::memory_order_release);
    return;
  }
  WaitUntil([&] { return rendezvous_->round.load(std::memory_order_acquire) != round; });
}

int ResolveThreads(int requested) {
  Require(requested >= 0, "threads must be at least 0, got ", requested);
  return std::min(requested > 0 ? requested : omp_get_max_threads(), kMaxThreads);
}

void Parallel(int threads, FunctionRef<void(const Team&)> body) { pool.Run(threads, body); }

void HoldThreads(int threads, FunctionRef<void()> work) { pool.Hold(threads, work); }

}  // namespace seqfuse
