#include "platform/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

#include "base/arithmetic.h"
#include "platform/team.h"

namespace seqfuse {
namespace {

void Unmap(Range addresses) {
  if (!addresses.empty()) munmap(reinterpret_cast<void*>(addresses.begin), addresses.size());
}

// Addresses that are mapped but not yet given out. Only the first few huge pages are resident.
class Reserve {
 public:
  Reserve() = default;
  Reserve(const Reserve&) = delete;
  ~Reserve() { Unmap(free_); }

  Range Take(int64_t bytes, int threads) {
    if (free_.size() < bytes) Refill(std::max(RoundUp(bytes, kHugePage), 8 * kHugePage));
    if (threads > 1) FaultIn(free_.begin + bytes, threads);
    free_.begin += bytes;
    return {free_.begin - bytes, free_.begin};
  }

 private:
  // Up to `end`, and as much further as makes the threads' shares equal.
  void FaultIn(int64_t end, int threads) {
    const int64_t first = std::max(faulted_, RoundUp(free_.begin, kHugePage));
    if (end <= first) return;
    faulted_ = std::min(free_.end, first + RoundUp(end - first, threads * kHugePage));
    Parallel(threads, [&](const Team& team) {
      const Range mine = team.Share(faulted_ - first, kHugePage) + first;
      for (int64_t page = mine.begin; page < mine.end; page += kHugePage)
        *reinterpret_cast<volatile char*>(page) = 0;
    });
  }

  void Refill(int64_t bytes) {
    void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    const Range whole = Range{0, bytes + kHugePage} + reinterpret_cast<intptr_t>(mapped);
    Unmap(free_);
    free_ = Range{0, bytes} + RoundUp(whole.begin, kHugePage);
    faulted_ = free_.begin;
    Unmap({whole.begin, free_.begin});
    Unmap({free_.end, whole.end});
    AskForHugePages(reinterpret_cast<void*>(free_.begin), bytes);
  }

  Range free_;
  int64_t faulted_ = 0;
};

}  // namespace

std::shared_ptr<void> AllocateOnHugePages(int64_t bytes, int threads) {
  thread_local Reserve reserve;
  const Range block = reserve.Take(RoundUp(std::max<int64_t>(bytes, 1), getpagesize()), threads);
  return {reinterpret_cast<void*>(block.begin), [block](void*) { Unmap(block); }};
}

}  // namespace seqfuse
