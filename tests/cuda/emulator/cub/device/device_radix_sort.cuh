// The one call of CUB that the back end makes.
#pragma once

#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

#include "machine.h"

namespace cub {

struct DeviceRadixSort {
  static cudaError_t SortKeys(void* scratch, size_t& bytes, const uint64_t* keys, uint64_t* sorted,
                              int64_t count, int begin_bit, int end_bit, cudaStream_t) {
    using namespace seqfuse::emulator;
    const size_t needed = count * sizeof(uint64_t) + 1;
    if (scratch == nullptr) return bytes = needed, cudaSuccess;
    if (bytes < needed || begin_bit >= end_bit || end_bit > 64) return cudaErrorInvalidValue;
    ExpectOnDevice(scratch, needed);
    Enqueue([=] {
      std::memset(scratch, kPoison, needed);
      std::multimap<uint64_t, uint64_t> by_bits;  // Equal ones stay in order.
      for (int64_t i = 0; i < count; ++i)
        by_bits.emplace(keys[i] << (64 - end_bit) >> (64 - end_bit + begin_bit), keys[i]);
      uint64_t* next = sorted;
      for (const auto& [bits, key] : by_bits) *next++ = key;
    });
    return cudaSuccess;
  }
};

}  // namespace cub
