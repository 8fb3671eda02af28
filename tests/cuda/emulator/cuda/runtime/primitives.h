// src/cuda/runtime/primitives.h on the emulator, which says what each of these does.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <utility>

#include "base/scalar.h"
#include "machine.h"

#define SEQFUSE_DEVICE inline
#define SEQFUSE_COLD inline
#define SEQFUSE_UNROLL
#define SEQFUSE_ROLLED

namespace seqfuse::cuda {

struct alignas(16) Words {
  uint32_t word[4];
};

inline int Thread() { return emulator::ThreadNumber(); }
inline void SyncBlock() { emulator::MeetBlock(false); }
inline bool AnyInBlock(bool vote) { return emulator::MeetBlock(vote); }
void SyncWarp();
bool AnyInWarp(bool vote);

uint64_t BitsFromLane(uint64_t bits, int lane, uint32_t members);
template <class T>
T FromLane(T value, int lane, uint32_t members = ~0U) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  return std::bit_cast<T>(
      static_cast<Bits>(BitsFromLane(std::bit_cast<Bits>(value), lane, members)));
}
template <class T>
T FromPartner(T value, int bits, uint32_t members = ~0U) {
  return FromLane(value, (Thread() % 32) ^ bits, members);
}

inline bool Claim(int* flag) { return std::exchange(*flag, 1) == 0; }

inline void RaiseCount(uint32_t* counter) { ++*counter; }
inline void AwaitCount(const uint32_t* counter, uint32_t count) {
  while (static_cast<int32_t>(*counter - count) < 0) emulator::Yield();
}
inline Words LoadPublished(const Words* address) { return *address; }

inline float AsFloat(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t AsBits(float value) { return std::bit_cast<uint32_t>(value); }

inline float RoundedProduct(float a, float b) { return a * b; }
inline float Flushed(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }
inline float Exp2(float x) { return Flushed(std::exp2(x)); }
inline float Reciprocal(float x) { return Flushed(1 / Flushed(x)); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

template <class T>
uint32_t NarrowPair(T, float low, float high) {
  return Convert<T>(low).bits | uint32_t{Convert<T>(high).bits} << 16;
}
inline float WidenHalf(uint16_t bits) { return Widen(Float16{bits}); }
inline uint32_t RoundToTf32(float value) {
  return value != value ? 0x7FFFE000 : (AsBits(value) + 0x1000) & ~0x1FFFU;
}

inline char* SharedMemory() { return emulator::SharedBytes(); }
inline void CopyAsync(void* shared, const void* global, int bytes) {
  emulator::StartCopy(shared, global, bytes);
}
inline void WaitForCopies() { emulator::FinishCopies(); }

Words LoadMatrices(const void* row);
Words LoadMatricesTransposed(const void* row);

template <class T>
void Mma(T, float (&sum)[4], const Words& a, uint32_t b0, uint32_t b1);

template <int kThreads, int kMinBlocks, class Body>
const void* EntryOf() {
  static_assert(std::is_trivially_copyable_v<Body> && sizeof(Body) <= 4096 - sizeof(int64_t));
  static emulator::Kernel kernel = {
      sizeof(Body), kThreads, [](const void* body, int64_t first_block) {
        (*static_cast<const Body*>(body))(first_block + emulator::BlockNumber());
      }};
  return &kernel;
}

}  // namespace seqfuse::cuda
