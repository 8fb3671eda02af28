// The test program has its own operator new, which counts, and fails on request.
#pragma once

#include <cstdint>

namespace seqfuse::test {

// Over all threads.
int64_t AllocationCount();
int64_t AllocatedBytes();  // Those that are not yet freed.

// The allocation after the next `more` throws. A negative number means that none does.
void FailAllocationAfter(int64_t more);

}  // namespace seqfuse::test
