// Putting kernels on a stream.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/runtime/primitives.h"
#include "plan/implementation.h"

namespace seqfuse::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kBlock = 256;  // Threads, unless a kernel has a reason for another number.

// Throws unless the status is a success.
void Check(cudaError_t status, const char* call);

int CurrentDevice();
// Of that device.
int Multiprocessors();
int64_t MaxSharedBytes();

// Where kernels go: nowhere, while a plan is being made. So an operator is written straight
// through, taking scratch and launching, with no separate pass to measure it.
struct Queue {
  Queue(const Context& context)  // NOLINT(google-explicit-constructor)
      : stream(static_cast<cudaStream_t>(context.stream())), discards(context.planning()) {}
  explicit Queue(void* stream) : stream(static_cast<cudaStream_t>(stream)) {}

  cudaStream_t stream;
  bool discards = false;
  bool together = false;  // The blocks of a kernel all run at once, or else it is not launched.
};

// Scratch with the alignment that NVIDIA's libraries want.
inline constexpr int64_t kLibraryAlignment = 256;
inline void* LibraryWorkspace(Context& context, int64_t bytes) {
  const auto start = reinterpret_cast<intptr_t>(context.Shared<char>(bytes + kLibraryAlignment));
  return reinterpret_cast<void*>(RoundUp(start, kLibraryAlignment));
}

void LaunchEntry(Queue queue, const void* entry, const void* body, int64_t blocks, int threads,
                 int64_t shared_bytes);

// Runs body(block) in each thread of any number of blocks. Registers are rationed so that
// kMinBlocks fit in a multiprocessor.
template <int kThreads = kBlock, int kMinBlocks = 1, class Body>
void Launch(Queue queue, int64_t blocks, const Body& body, int64_t shared_bytes = 0) {
  LaunchEntry(queue, EntryOf<kThreads, kMinBlocks, Body>(), &body, blocks, kThreads, shared_bytes);
}

template <class Body>
struct IndexKernel {
  int64_t count;
  Body body;

  SEQFUSE_DEVICE void operator()(int64_t block) const {
    const int64_t index = block * kBlock + Thread();
    if (index < count) body(index);
  }
};

// Runs body(index) in a thread of its own for each index.
template <class Body>
void ForEachIndex(Queue queue, int64_t count, const Body& body) {
  Launch(queue, DivideUp(count, kBlock), IndexKernel<Body>{count, body});
}

SEQFUSE_DEVICE int Lane() { return Thread() % kWarp; }
SEQFUSE_DEVICE int Warp() { return Thread() / kWarp; }

// std::min and std::max take references, which device code cannot have to the host's constants.
template <class T>
constexpr T Min(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}
template <class T>
constexpr T Max(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}
constexpr int Clamp(int64_t value, int low, int high) {
  return static_cast<int>(Min(Max(value, low), high));
}

// The first index in `range` that passes, or its end. All those after it must pass too.
template <class Test>
SEQFUSE_DEVICE int64_t FirstThat(Range range, const Test& passes) {
  while (!range.empty()) {
    const int64_t middle = range.begin + range.size() / 2;
    range = passes(middle) ? Range{range.begin, middle} : Range{middle + 1, range.end};
  }
  return range.begin;
}

}  // namespace seqfuse::cuda
