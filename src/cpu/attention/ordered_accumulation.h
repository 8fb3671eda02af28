#pragma once

#include <atomic>
#include <cstdint>

namespace seqfuse::cpu {

// One of several tasks that add to the same pieces of a result. They all go through the pieces in
// one order, each behind the one before it, so the sums have the bits that one thread would give.
class OrderedAccumulation {
 public:
  struct alignas(64) Progress {
    int pieces;
  };

  OrderedAccumulation() = default;  // A task that is alone.
  // `ahead` is null for the first task. It has been started before this one.
  OrderedAccumulation(Progress* ahead, Progress* own) : ahead_(ahead), own_(own) {}

  // Leaves the current piece, if there is one, and waits until the next is free.
  void Enter() {
    Leave();
    ++entered_;
    if (ahead_ == nullptr) return;
    const std::atomic_ref<int> pieces(ahead_->pieces);
    for (int done = 0; (done = pieces.load(std::memory_order_acquire)) < entered_;)
      pieces.wait(done);
  }

  void Leave() const {
    if (own_ == nullptr) return;
    const std::atomic_ref<int> pieces(own_->pieces);
    pieces.store(entered_, std::memory_order_release);
    pieces.notify_one();
  }

 private:
  Progress* ahead_ = nullptr;
  Progress* own_ = nullptr;
  int entered_ = 0;
};

}  // namespace seqfuse::cpu
