#include "support/allocations.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace seqfuse::test {
namespace {

// Relaxed, so that ThreadSanitizer sees no order between threads that merely allocate.
constexpr auto kRelaxed = std::memory_order_relaxed;
std::atomic<int64_t> count = 0, bytes = 0, failing = -1;

void* Allocate(size_t size, size_t alignment = alignof(std::max_align_t)) noexcept {
  void* memory = nullptr;
  if (count.fetch_add(1, kRelaxed) == failing.load(kRelaxed) ||
      posix_memalign(&memory, alignment, std::max<size_t>(size, 1)) != 0) {
    return nullptr;
  }
  bytes.fetch_add(static_cast<int64_t>(malloc_usable_size(memory)), kRelaxed);
  return memory;
}

void* OrThrow(void* memory) { return memory != nullptr ? memory : throw std::bad_alloc(); }

void Free(void* memory) noexcept {
  bytes.fetch_sub(static_cast<int64_t>(malloc_usable_size(memory)), kRelaxed);
  std::free(memory);
}

}  // namespace

int64_t AllocationCount() { return count; }
int64_t AllocatedBytes() { return bytes; }
void FailAllocationAfter(int64_t more) { failing = more < 0 ? -1 : count + more; }

}  // namespace seqfuse::test

using namespace seqfuse::test;

void* operator new(size_t size) { return OrThrow(Allocate(size)); }
void* operator new(size_t size, const std::nothrow_t&) noexcept { return Allocate(size); }
void* operator new(size_t size, std::align_val_t alignment) {
  return OrThrow(Allocate(size, std::max(size_t(alignment), sizeof(void*))));
}
void operator delete(void* memory) noexcept { Free(memory); }
void operator delete(void* memory, size_t) noexcept { Free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { Free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { Free(memory); }

// LLVM's OpenMP loses a block when a team changes its size.
extern "C" [[gnu::visibility("default")]] const char*
__lsan_default_suppressions() {  // NOLINT(bugprone-reserved-identifier)
  return "leak:libomp.so";
}
