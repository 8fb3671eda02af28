// Ctrl-C during a long call.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>

#include "seqfuse/operator.h"

namespace seqfuse::python {

// Releases the GIL for as long as it lives. A call that is given its handle runs Python's signal
// handlers between blocks, and ends with whatever one of them raises.
class Interruptible {
 public:
  explicit Interruptible(int threads);

  const Handle& handle() const { return handle_; }

 private:
  using Clock = std::chrono::steady_clock;

  void Poll();

  Handle handle_;
  Clock::time_point next_look_;  // Unset until the first poll.
  nanobind::gil_scoped_release unlocked_;
};

}  // namespace seqfuse::python
