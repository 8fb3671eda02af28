// The part of huge_pages.h that needs no threads, which the CUDA back end links too.
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "platform/huge_pages.h"

namespace seqfuse {
namespace {

void AdviseWholePages(void* data, int64_t bytes, int64_t page, int advice) {
  const auto address = reinterpret_cast<intptr_t>(data);
  const Range whole = {RoundUp(address, page), RoundDown(address + bytes, page)};
  if (!whole.empty()) madvise(reinterpret_cast<void*>(whole.begin), whole.size(), advice);
}

}  // namespace

void AskForHugePages(void* data, int64_t bytes) {
  if (bytes >= 2 * kHugePage) AdviseWholePages(data, bytes, kHugePage, MADV_HUGEPAGE);
}

void AvoidHugePages(void* data, int64_t bytes) {
  AdviseWholePages(data, bytes, getpagesize(), MADV_NOHUGEPAGE);
}

void ReleasePages(void* data, int64_t bytes) {
  AdviseWholePages(data, bytes, getpagesize(), MADV_DONTNEED);
}

void ReturnFreedMemory() {
#ifdef __GLIBC__  // Other allocators do so by themselves.
  malloc_trim(0);
#endif
}

}  // namespace seqfuse
