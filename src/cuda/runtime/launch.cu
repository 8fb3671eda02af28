#include "cuda/runtime/launch.h"

#include <array>
#include <new>

namespace seqfuse::cuda {
namespace {

// The kernels declare none, but on Hopper their binaries list this much as reserved.
constexpr int kStaticSharedBytes = 1024;

int Attribute(cudaDeviceAttr attribute) {
  int value = 0;
  Check(cudaDeviceGetAttribute(&value, attribute, CurrentDevice()), "cudaDeviceGetAttribute");
  return value;
}

}  // namespace

void Check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next caller of that, such as CUB, would report it again.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  Fail<ErrorCode::kDevice>(call, " failed: ", cudaGetErrorString(status));
}

int CurrentDevice() {
  int device = 0;
  Check(cudaGetDevice(&device), "cudaGetDevice");
  return device;
}

int Multiprocessors() { return Attribute(cudaDevAttrMultiProcessorCount); }
int64_t MaxSharedBytes() {
  return Attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSharedBytes;
}

void LaunchEntry(Queue queue, const void* entry, const void* body, int64_t blocks, int threads,
                 int64_t shared_bytes) {
  constexpr int64_t kSharedBytesUnasked = (48 << 10) - kStaticSharedBytes;
  if (queue.discards || blocks == 0) return;
  if (shared_bytes > kSharedBytesUnasked) {
    // The most there is, so that threads launching with other sizes cannot lower it for each other.
    Check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(MaxSharedBytes())),
          "cudaFuncSetAttribute");
  }
  using Launcher = cudaError_t (*)(const void*, dim3, dim3, void**, size_t, cudaStream_t);
  const Launcher launch =
      queue.together ? Launcher{cudaLaunchCooperativeKernel} : Launcher{cudaLaunchKernel};
  const int64_t most = Attribute(cudaDevAttrMaxGridDimX);
  for (int64_t first = 0; first < blocks; first += most) {
    std::array<void*, 2> arguments = {const_cast<void*>(body), &first};
    Check(launch(entry, dim3(Min(blocks - first, most)), dim3(threads), arguments.data(),
                 shared_bytes, queue.stream),
          "cudaLaunchKernel");
  }
}

}  // namespace seqfuse::cuda
