#include "interrupts.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>

namespace seqfuse::python {
namespace {

namespace nb = nanobind;

// Python runs signal handlers on this thread alone, so no other has a reason to take the GIL.
std::atomic<pthread_t> main_thread;

int BecomeMain(void* /*unused*/ = nullptr) {
  main_thread.store(pthread_self(), std::memory_order_relaxed);
  return 0;
}

// It runs pending calls there too, whichever thread imports us. A child of fork() has only one.
int FindMain() noexcept {
  return Py_AddPendingCall(BecomeMain, nullptr) |
         pthread_atfork(nullptr, nullptr, [] { BecomeMain(); });
}
[[maybe_unused]] const int kFindsMain = FindMain();

}  // namespace

Interruptible::Interruptible(int threads) : handle_{.threads = threads} {
  if (main_thread.load(std::memory_order_relaxed) != pthread_self()) return;
  handle_.poll = [](void* self) { static_cast<Interruptible*>(self)->Poll(); };
  handle_.poll_state = this;
}

// A call shorter than kInterval never takes the GIL. A busy Python thread hands it over only after
// 5 ms, so a longer call looks less often the longer it had to wait, to lose only 2%.
void Interruptible::Poll() {
  constexpr Clock::duration kInterval = std::chrono::milliseconds(20);
  constexpr Clock::duration kLongestInterval = std::chrono::milliseconds(500);
  const Clock::time_point now = Clock::now();
  if (next_look_ == Clock::time_point()) next_look_ = now + kInterval;
  if (now < next_look_) return;
  const nb::gil_scoped_acquire locked;
  const Clock::duration waited = Clock::now() - now;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  next_look_ = Clock::now() + std::clamp(50 * waited, kInterval, kLongestInterval);
}

}  // namespace seqfuse::python
