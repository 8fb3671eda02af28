// A GPU in software, for testing the CUDA back end where there is none. It is strict where hardware
// is lucky, and aborts on whatever it finds:
// - Device memory is closed to the host, starts as NaN, and ends at a page that is closed to all.
// - Work runs only when the host waits for it, so nothing can count on having run already.
// - Each warp runs ahead of the others as far as barriers allow, in an order that keeps changing.
// - Shared memory starts as NaN, and so is the target of a copy until its thread waits for it.
// It knows nothing of time, registers or the memory model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace seqfuse::emulator {

inline constexpr int kPoison = 0xFF;

void Expect(bool condition, const char* rule);

// The stream, of which there is one.

void Enqueue(std::function<void()> work);
void ExpectOnDevice(const void* start, size_t bytes);

// Kernels.

struct Kernel {
  size_t body_bytes;
  int max_threads;
  void (*run)(const void* body, int64_t first_block);
  int64_t max_shared_bytes = 48 << 10;
};

struct Grid {
  int blocks, threads;
  size_t shared_bytes;
  bool together;  // Its blocks may wait for each other.
};
void RunGrid(const Grid& grid, const std::function<void()>& thread);

// For the calling thread of a kernel.

int ThreadNumber();
int BlockNumber();
char* SharedBytes();
void ExpectShared(const void* start, size_t bytes);

// Returns whether any thread of the block voted.
bool MeetBlock(bool vote);
// Once all the members have come, `resolve` gets what each brought, by lane; null for other lanes.
void MeetWarp(uint32_t members, void* brought, void (*resolve)(void* const* lanes));
// Lets every other thread of the grid run first.
void Yield();

void StartCopy(void* shared, const void* global, int bytes);
void FinishCopies();

}  // namespace seqfuse::emulator
