// Memory on 2 MB pages. In a virtual machine, a miss in the TLB costs as much as the read itself.
#pragma once

#include <cstdint>
#include <memory>

namespace seqfuse {

inline constexpr int64_t kHugePage = int64_t{2} << 20;

// For memory that we have just allocated. Large blocks come fresh from the kernel, and faulting
// them in 4 KB at a time takes longer than most operators do. It is only advice, so it may fail.
void AskForHugePages(void* data, int64_t bytes);

// For memory that goes back to the system a little at a time. Both act on the whole pages within
// it. Those that are released take no room, and read as zeros.
void AvoidHugePages(void* data, int64_t bytes);
void ReleasePages(void* data, int64_t bytes);

// Asks malloc to give the system what it holds free.
void ReturnFreedMemory();

// For packed weights. Most are smaller than a huge page, so those that one thread makes in turn lie
// end to end. Each goes back to the system by itself, when it is released.
//
// Threads that fill a small block all wait for the same page to be cleared, which can take longer
// than packing it. For a run of blocks, give `threads`, and each faults in a page of its own.
std::shared_ptr<void> AllocateOnHugePages(int64_t bytes, int threads = 1);

}  // namespace seqfuse
