// The threads of a kernel, as fibers.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "machine.h"

namespace seqfuse::emulator {
namespace {

constexpr int kWarp = 32;
constexpr size_t kChunk = 16;
constexpr size_t kSharedGuard = 1024;

struct Block;

struct Fiber {
  struct Copy {
    void* to;
    std::array<char, kChunk> bytes;
  };

  std::array<void*, 5> registers{};
  Block* block = nullptr;
  int number = 0;
  std::vector<Copy> copies;
};

struct Meeting {
  uint32_t members = 0, present = 0;
  void (*resolve)(void* const*) = nullptr;
  std::array<void*, kWarp> brought{};
};

struct Block {
  int number = 0;
  std::vector<Fiber*> fibers;
  std::vector<unsigned char> shared;
  // For each warp: by its first lane for each part of it, and last for the whole.
  std::vector<std::array<Meeting, kWarp + 1>> meetings;
  size_t at_barrier = 0;
  bool votes = false, verdict = false;
};

// NOLINTBEGIN(bugprone-throwing-static-initialization, bugprone-random-generator-seed)
Fiber host;
Fiber* current = &host;
std::deque<Fiber*> ready;  // The last runs next.
int unfinished = 0;
const std::function<void()>* thread_body = nullptr;
std::minstd_rand shuffler;  // Unseeded, so that failures repeat.
// NOLINTEND(bugprone-throwing-static-initialization, bugprone-random-generator-seed)

// swapcontext() makes a system call, so it only starts a fiber. These two builtins may not share a
// function.
[[noreturn, gnu::noinline]] void Resume(Fiber* fiber) {
  current = fiber;
  __builtin_longjmp(fiber->registers.data(), 1);
}
[[gnu::noinline]] void SwitchTo(Fiber* fiber) {
  if (__builtin_setjmp(current->registers.data()) == 0) Resume(fiber);
}

void RunAnother() {
  Expect(!ready.empty() || unfinished == 0, "threads wait at a barrier that others never reach");
  if (ready.empty()) return SwitchTo(&host);
  Fiber* next = ready.back();
  ready.pop_back();
  SwitchTo(next);
}

void FiberMain() {
  SwitchTo(&host);
  for (;;) {
    (*thread_body)();
    Expect(current->copies.empty(), "a thread ended with copies under way");
    --unfinished;
    RunAnother();
  }
}

[[gnu::noinline]] void StartFiber(Fiber* fiber) {
  constexpr size_t kStackBytes = (256 << 10) + 64 * 5;  // Odd, to spread them over the cache.
  static auto* stacks =
      static_cast<char*>(mmap(nullptr, kStackBytes << 16, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::exchange(stacks, stacks + kStackBytes), 0, kStackBytes};
  makecontext(&context, FiberMain, 0);
  current = fiber;
  if (__builtin_setjmp(host.registers.data()) == 0) setcontext(&context);
}

Fiber* FiberAt(size_t index) {
  static std::deque<Fiber> fibers;
  while (fibers.size() <= index) StartFiber(&fibers.emplace_back());
  return &fibers[index];
}

// The warps in any order, and the lanes of each from either end.
void Release(const Block& block) {
  std::vector<int> warps(block.fibers.size() / kWarp);
  std::iota(warps.begin(), warps.end(), 0);
  std::ranges::shuffle(warps, shuffler);
  for (const int warp : warps) {
    const int flip = shuffler() % 2 == 0 ? 0 : kWarp - 1;
    for (int lane = 0; lane < kWarp; ++lane) {
      ready.push_back(block.fibers[warp * kWarp + (lane ^ flip)]);
    }
  }
}

}  // namespace

void Expect(bool condition, const char* rule) {
  if (condition) return;
  static_cast<void>(std::fprintf(stderr, "emulated GPU: %s\n", rule));
  std::abort();
}

void RunGrid(const Grid& grid, const std::function<void()>& thread) {
  thread_body = &thread;
  std::vector<int> order(grid.blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, shuffler);
  std::vector<Block> blocks(grid.together ? grid.blocks : 1);
  while (!order.empty()) {
    for (Block& block : blocks) {
      block.number = order.back();
      order.pop_back();
      block.shared.assign(grid.shared_bytes + kSharedGuard, kPoison);
      block.meetings.resize(grid.threads / kWarp);
      block.fibers.clear();
      for (int number = 0; number < grid.threads; ++number) {
        Fiber* fiber = block.fibers.emplace_back(FiberAt(unfinished++));
        fiber->block = &block, fiber->number = number;
      }
      Release(block);
    }
    RunAnother();
    for (const Block& block : blocks) {
      Expect(std::count(block.shared.end() - kSharedGuard, block.shared.end(), kPoison) ==
                 kSharedGuard,
             "a kernel wrote past its shared memory");
    }
  }
}

int ThreadNumber() { return current->number; }
int BlockNumber() { return current->block->number; }
char* SharedBytes() { return reinterpret_cast<char*>(current->block->shared.data()); }

void ExpectShared(const void* start, size_t bytes) {
  const size_t offset = static_cast<const char*>(start) - SharedBytes();
  const size_t size = current->block->shared.size() - kSharedGuard;
  Expect(offset < size && offset + bytes <= size && offset % bytes == 0,
         "an address in shared memory is out of bounds or misaligned");
}

bool MeetBlock(bool vote) {
  Block& block = *current->block;
  block.votes |= vote;
  if (++block.at_barrier == block.fibers.size()) {
    block.at_barrier = 0;
    block.verdict = std::exchange(block.votes, false);
    Release(block);
  }
  RunAnother();
  return block.verdict;
}

void MeetWarp(uint32_t members, void* brought, void (*resolve)(void* const* lanes)) {
  const int warp = current->number / kWarp, lane = current->number % kWarp;
  Meeting& meeting =
      current->block->meetings[warp][members == ~0U ? kWarp : std::countr_zero(members)];
  if (meeting.present == 0) meeting = {.members = members, .resolve = resolve};
  Expect((members >> lane & 1) != 0 && meeting.members == members && meeting.resolve == resolve,
         "the lanes of a warp disagree on what they do together");
  meeting.brought[lane] = brought;
  meeting.present |= 1U << lane;
  if (meeting.present != members) return RunAnother();
  resolve(meeting.brought.data());
  meeting.present = 0;
  for (uint32_t others = members & ~(1U << lane); others != 0; others &= others - 1)
    ready.push_back(current->block->fibers[warp * kWarp + std::countr_zero(others)]);
}

void Yield() {
  Expect(!ready.empty(), "a thread waits for a block that is not running");
  ready.push_front(current);
  RunAnother();
}

void StartCopy(void* shared, const void* global, int bytes) {
  ExpectShared(shared, kChunk);
  Expect(0 <= bytes && bytes <= int{kChunk} && reinterpret_cast<uintptr_t>(global) % kChunk == 0,
         "a copy to shared memory has a bad size or a misaligned source");
  Fiber::Copy& copy = current->copies.emplace_back(Fiber::Copy{shared, {}});
  if (bytes > 0) {
    ExpectOnDevice(global, bytes);
    std::memcpy(copy.bytes.data(), global, bytes);
  }
  std::memset(shared, kPoison, kChunk);
}

void FinishCopies() {
  for (const Fiber::Copy& copy : current->copies) std::memcpy(copy.to, copy.bytes.data(), kChunk);
  current->copies.clear();
}

}  // namespace seqfuse::emulator
