// All that the kernels use of the hardware. tests/cuda/emulator has a header of this name that does
// the same on a CPU, so anything added here is added there.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "seqfuse/tensor.h"

#define SEQFUSE_DEVICE __device__ __forceinline__
#define SEQFUSE_COLD static __device__ __noinline__
#define SEQFUSE_UNROLL _Pragma("unroll")
#define SEQFUSE_ROLLED _Pragma("unroll 1")

namespace seqfuse::cuda {

// What one thread moves at once.
struct alignas(16) Words {
  uint32_t word[4];
};

// Threads.

SEQFUSE_DEVICE int Thread() { return static_cast<int>(threadIdx.x); }
SEQFUSE_DEVICE void SyncBlock() { __syncthreads(); }
SEQFUSE_DEVICE bool AnyInBlock(bool vote) { return __syncthreads_or(vote) != 0; }  // Also syncs.
SEQFUSE_DEVICE void SyncWarp() { __syncwarp(); }
SEQFUSE_DEVICE bool AnyInWarp(bool vote) { return __any_sync(~0U, vote) != 0; }

template <class T>
SEQFUSE_DEVICE T FromLane(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}
// From the lane whose number differs in these bits. All of `members` must call it together.
template <class T>
SEQFUSE_DEVICE T FromPartner(T value, int bits, uint32_t members = ~0U) {
  return __shfl_xor_sync(members, value, bits);
}

// True for the one thread that finds the flag clear.
SEQFUSE_DEVICE bool Claim(int* flag) { return atomicExch(flag, 1) == 0; }

// Between blocks. What a block wrote before it synced and raised a count is there for a block that
// has awaited that count and synced, if it reads past its L1 cache with LoadPublished().
SEQFUSE_DEVICE void RaiseCount(uint32_t* counter) {
  __threadfence();
  atomicAdd(counter, 1U);
}
SEQFUSE_DEVICE void AwaitCount(const uint32_t* counter, uint32_t count) {
  uint32_t seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (static_cast<int32_t>(seen - count) < 0);  // Counts may wrap.
}
SEQFUSE_DEVICE Words LoadPublished(const Words* address) {
  Words loaded;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(loaded.word[0]), "=r"(loaded.word[1]), "=r"(loaded.word[2]),
                 "=r"(loaded.word[3])
               : "l"(address)
               : "memory");
  return loaded;
}

// Numbers.

SEQFUSE_DEVICE float AsFloat(uint32_t bits) { return __uint_as_float(bits); }
SEQFUSE_DEVICE uint32_t AsBits(float value) { return __float_as_uint(value); }

// Never fused with a sum that follows.
SEQFUSE_DEVICE float RoundedProduct(float a, float b) { return __fmul_rn(a, b); }

// Within 2 units in the last place, with subnormals flushed.
SEQFUSE_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
SEQFUSE_DEVICE float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two values in one word, `low` at the lower address.
SEQFUSE_DEVICE uint32_t NarrowPair(BFloat16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
SEQFUSE_DEVICE uint32_t NarrowPair(Float16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
SEQFUSE_DEVICE float WidenHalf(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
SEQFUSE_DEVICE uint32_t RoundToTf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Shared memory.

SEQFUSE_DEVICE char* SharedMemory() {
  extern __shared__ __align__(16) char shared_memory[];
  return shared_memory;
}

SEQFUSE_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to fill 16 aligned bytes: `bytes` of them from `global`, and the rest with zeros.
SEQFUSE_DEVICE void CopyAsync(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
               "l"(global), "r"(bytes)
               : "memory");
}
// Waits for the calling thread's own.
SEQFUSE_DEVICE void WaitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit elements. Lane 8 i + r names row r of matrix i, and lane 4 r + c
// gets elements 2 c and 2 c + 1 of each matrix's row r, or of its column r if transposed.
SEQFUSE_DEVICE Words LoadMatrices(const void* row) {
  Words loaded;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(loaded.word[0]), "=r"(loaded.word[1]), "=r"(loaded.word[2]),
                 "=r"(loaded.word[3])
               : "r"(SharedAddress(row))
               : "memory");
  return loaded;
}
SEQFUSE_DEVICE Words LoadMatricesTransposed(const void* row) {
  Words loaded;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(loaded.word[0]), "=r"(loaded.word[1]), "=r"(loaded.word[2]),
                 "=r"(loaded.word[3])
               : "r"(SharedAddress(row))
               : "memory");
  return loaded;
}

// Tensor cores: sum [16, 8] += a [16, depth] · b [depth, 8], with a depth of 32 bytes. Lane 4 r + c
// holds the sums at (r, 2 c), (r, 2 c + 1), (r + 8, 2 c) and (r + 8, 2 c + 1); word c of a's rows r
// and r + 8, then their word c + 4; and words c and c + 4 of b's column r. `float` means TF32.
#define SEQFUSE_MMA(Type, shape, operands)                                                   \
  SEQFUSE_DEVICE void Mma(Type, float (&sum)[4], const Words& a, uint32_t b0, uint32_t b1) { \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." operands "." operands             \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                    \
                 : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0),  \
                   "r"(b1));                                                                 \
  }
SEQFUSE_MMA(BFloat16, "m16n8k16", "bf16")
SEQFUSE_MMA(Float16, "m16n8k16", "f16")
SEQFUSE_MMA(float, "m16n8k8", "tf32")
#undef SEQFUSE_MMA

// Kernels. Every one is this entry around a body that takes its block's number.

template <int kThreads, int kMinBlocks, class Body>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    KernelEntry(const __grid_constant__ Body body, int64_t first_block) {
  body(first_block + blockIdx.x);
}

template <int kThreads, int kMinBlocks, class Body>
const void* EntryOf() {
  return reinterpret_cast<const void*>(KernelEntry<kThreads, kMinBlocks, Body>);
}

}  // namespace seqfuse::cuda
