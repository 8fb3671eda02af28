#include "plan/scratch.h"

#include <pthread.h>

#include <algorithm>
#include <ctime>

#include "platform/huge_pages.h"
#include "seqfuse/tensor.h"

namespace seqfuse::detail {
namespace {

thread_local std::shared_ptr<Array> thread_scratch;

// So that a sequence that grows by a token at each call seldom needs a new block.
int64_t WithHeadroom(int64_t bytes, int64_t limit) {
  return bytes > limit ? bytes : std::min(bytes + bytes / 4, limit);
}

// The coarse clock is a read of memory, where std::chrono's asks the hardware.
ScratchPool::Time Now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return ScratchPool::Time(now.tv_sec);
}

}  // namespace

std::shared_ptr<void> ScratchPool::Lend(int64_t bytes, Time now) {
  Blocks lent = TakeBestFit(bytes);
  if (lent.empty() || lent.front().bytes < bytes) {
    lent.clear();
    const int64_t size = WithHeadroom(bytes, kMaxIdleBytes);
    lent.push_back({AllocateOnHugePages(size), size, now});
  }
  Block& block = lent.front();
  // A call that would do with a far smaller block is no reason to keep this one.
  if (bytes >= block.bytes / 4) block.expiry = now + kPatience;
  void* memory = block.memory.get();
  return {memory, [this, lent = std::move(lent)](void*) mutable { TakeBack(lent); }};
}

// The smallest block that is large enough, or else the largest, for the caller to replace.
ScratchPool::Blocks ScratchPool::TakeBestFit(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto best = std::ranges::min_element(idle_, {}, [&](const Block& block) {
    return std::pair(block.bytes < bytes, std::abs(block.bytes - bytes));
  });
  Blocks taken;
  if (best != idle_.end()) taken.splice(taken.end(), idle_, best);
  return taken;
}

void ScratchPool::TakeBack(Blocks& lent) {
  Blocks freed = std::move(lent);
  const Block& block = freed.front();
  if (block.bytes > kMaxIdleBytes) return;
  const std::scoped_lock lock(mutex_);
  if (block.expiry < first_expiry_.load()) first_expiry_ = block.expiry;
  idle_.splice(idle_.begin(), freed);
  int64_t total = 0;
  const auto excess = std::ranges::find_if(
      idle_, [&](const Block& kept) { return (total += kept.bytes) > kMaxIdleBytes; });
  freed.splice(freed.end(), idle_, excess, idle_.end());
}

void ScratchPool::Shrink(Time now) {
  if (now < first_expiry_.load()) return;
  Blocks freed;
  const std::scoped_lock lock(mutex_);
  Time first = kNever;
  for (auto next = idle_.begin(); next != idle_.end();) {
    const auto block = next++;
    if (block->expiry <= now) {
      freed.splice(freed.end(), idle_, block);
    } else {
      first = std::min(first, block->expiry);
    }
  }
  first_expiry_ = first;
}

int64_t ScratchPool::idle_bytes() {
  const std::scoped_lock lock(mutex_);
  int64_t total = 0;
  for (const Block& block : idle_) total += block.bytes;
  return total;
}

ScratchPool& ScratchPool::Instance() {
  static ScratchPool& pool = []() -> ScratchPool& {
    auto* made = new ScratchPool;
    const auto unlock = [] { Instance().mutex_.unlock(); };
    pthread_atfork([] { Instance().mutex_.lock(); }, unlock, unlock);
    return *made;
  }();
  return pool;
}

std::shared_ptr<void> BorrowScratch(int64_t bytes, int threads) {
  ScratchPool& pool = ScratchPool::Instance();
  const ScratchPool::Time now = Now();
  const int64_t own_limit = std::min(threads * kMaxThreadScratch, ScratchPool::kMaxIdleBytes);
  // A call that a Handle's poll makes finds the thread's own block in use.
  if (bytes > own_limit || thread_scratch.use_count() > 1) {
    std::shared_ptr<void> lent = pool.Lend(bytes, now);
    pool.Shrink(now);  // Second, so that it spares the block that this call needs.
    return lent;
  }
  pool.Shrink(now);
  if (thread_scratch == nullptr || thread_scratch->size() < bytes) {
    thread_scratch = std::make_shared<Array>(DType::kBool, Shape{WithHeadroom(bytes, own_limit)});
  }
  return {thread_scratch, thread_scratch->data};
}

void ReleaseScratch() {
  thread_scratch = nullptr;
  ScratchPool::Instance().Clear();
}

}  // namespace seqfuse::detail
