#include "core/team.h"

#include <omp.h>
#include <pthread.h>

#include <array>
#include <thread>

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

// A child of fork() has none of its parent's threads, and libgomp would wait for them for ever.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace

// Members spin for a few microseconds, since a time step of an LSTM may be no longer than that,
// and then yield, since the thread they wait for may have no core to run on.
void Team::Wait() const {
  constexpr int kSpins = 300;
  const int round = rendezvous_->round.load(std::memory_order_relaxed);
  if (rendezvous_->arrived.fetch_add(1, std::memory_order_acq_rel) == size_ - 1) {
    rendezvous_->arrived.store(0, std::memory_order_relaxed);
    rendezvous_->round.store(round ^ 1, std::memory_order_release);
    return;
  }
  for (int spins = 0; rendezvous_->round.load(std::memory_order_acquire) == round;) {
    if (spins < kSpins) {
      ++spins;
      Pause();
    } else {
      std::this_thread::yield();
    }
  }
}

int ResolveThreads(int requested) {
  Require(requested >= 0, "threads must be at least 0, got ", requested);
  return std::min(requested > 0 ? requested : omp_get_max_threads(), kMaxThreads);
}

void Parallel(int threads, FunctionRef<void(const Team&)> body) {
  // Between regions every entry has `arrived` at 0, so the table needs no clearing.
  thread_local std::array<Team::Rendezvous, kMaxThreads + 1> rendezvous;
  Team::Rendezvous* table = rendezvous.data();
  if (threads <= 1) {
    RunMember(Team(0, 1, table), body);
    return;
  }
  // OpenMP may grant fewer threads than we ask for: one, inside another region.
#pragma omp parallel num_threads(threads)
  RunMember(Team(omp_get_thread_num(), omp_get_num_threads(), table), body);
}

}  // namespace seqfuse
