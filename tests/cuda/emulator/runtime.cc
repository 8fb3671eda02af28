// The calls of the CUDA runtime that the back end makes, for one device and one host thread at a
// time.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "machine.h"
#include "seqfuse/operator.h"

namespace seqfuse::emulator {
namespace {

// By default a small GPU, so that small problems fill it and overflow its grid.
int Multiprocessors() {
  const char* setting = std::getenv("SEQFUSE_EMULATED_MULTIPROCESSORS");
  return setting != nullptr ? std::stoi(setting) : 6;
}
int MaxBlocks() { return std::max(100, Multiprocessors()); }
constexpr int kMaxSharedBytes = 227 << 10;

struct Allocation {
  unsigned char* pages;
  size_t page_bytes;  // Not counting the closed page after them.
  size_t bytes;

  void Protect(int access) const {
    Expect(mprotect(pages, page_bytes, access) == 0, "mprotect failed");
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it must outlive every array.
auto& allocations = *new std::map<const unsigned char*, Allocation>;
std::vector<std::function<void()>> stream;

thread_local CUcontext current_context = nullptr;
CUresult GetContext(CUcontext* context) { return *context = current_context, CUDA_SUCCESS; }
CUresult SetContext(CUcontext context) { return current_context = context, CUDA_SUCCESS; }

const Allocation* Find(const void* start, size_t bytes) {
  const auto* first = static_cast<const unsigned char*>(start);
  auto found = allocations.upper_bound(first);
  if (found == allocations.begin()) return nullptr;
  --found;
  return first + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
}

void Synchronize() {
  if (stream.empty()) return;
  for (const auto& [_, allocation] : allocations) allocation.Protect(PROT_READ | PROT_WRITE);
  for (const auto& work : std::exchange(stream, {})) work();
  for (const auto& [_, allocation] : allocations) allocation.Protect(PROT_NONE);
}

void* Allocate(size_t bytes) {
  const size_t page = getpagesize(), page_bytes = RoundUp(bytes + 1, page);
  auto* pages = static_cast<unsigned char*>(
      mmap(nullptr, page_bytes + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (pages == MAP_FAILED) return nullptr;
  const Allocation allocation = {pages, page_bytes, bytes};
  allocation.Protect(PROT_READ | PROT_WRITE);
  std::memset(pages, kPoison, page_bytes);
  allocation.Protect(PROT_NONE);
  unsigned char* start = pages + page_bytes - RoundUp(bytes, kWorkspaceAlignment);
  allocations[start] = allocation;
  return start;
}

void Free(const void* memory) {
  const auto found = allocations.find(static_cast<const unsigned char*>(memory));
  Expect(found != allocations.end(), "memory is freed that was not allocated");
  const auto [start, allocation] = *found;
  const unsigned char* pages = allocation.pages;
  const auto untouched = [](unsigned char byte) { return byte == kPoison; };
  allocation.Protect(PROT_READ);
  Expect(std::all_of(pages, start, untouched) &&
             std::all_of(start + allocation.bytes, pages + allocation.page_bytes, untouched),
         "a kernel wrote outside an allocation");
  munmap(allocation.pages, allocation.page_bytes + getpagesize());
  allocations.erase(found);
}

cudaError_t Launch(const void* entry, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                   bool together) {
  const Kernel& kernel = *static_cast<const Kernel*>(entry);
  if (grid.x == 0 || int(grid.x) > MaxBlocks() || int(block.x) != kernel.max_threads)
    return cudaErrorInvalidConfiguration;
  if (int64_t(shared_bytes) > kernel.max_shared_bytes) return cudaErrorInvalidValue;
  if (together && int(grid.x) > Multiprocessors()) return cudaErrorCooperativeLaunchTooLarge;
  const auto* body = static_cast<const char*>(arguments[0]);
  Enqueue([=, run = kernel.run, copy = std::vector(body, body + kernel.body_bytes),
           first_block = *static_cast<const int64_t*>(arguments[1])] {
    RunGrid({int(grid.x), int(block.x), shared_bytes, together},
            [&] { run(copy.data(), first_block); });
  });
  return cudaSuccess;
}

}  // namespace

void Enqueue(std::function<void()> work) { stream.push_back(std::move(work)); }

void ExpectOnDevice(const void* start, size_t bytes) {
  Expect(Find(start, bytes) != nullptr, "an address is outside the device's allocations");
}

}  // namespace seqfuse::emulator

using namespace seqfuse::emulator;

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the emulator refused it"; }

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  if (device != 0) return cudaErrorInvalidDevice;
  return SetContext(reinterpret_cast<CUcontext>(&stream)), cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  *function = std::string_view(name) == "cuCtxGetCurrent"   ? reinterpret_cast<void*>(GetContext)
              : std::string_view(name) == "cuCtxSetCurrent" ? reinterpret_cast<void*>(SetContext)
                                                            : nullptr;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount            ? Multiprocessors()
           : attribute == cudaDevAttrMaxGridDimX                  ? MaxBlocks()
           : attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? kMaxSharedBytes
                                                                  : 0;
  return *value != 0 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFuncSetAttribute(const void* entry, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > kMaxSharedBytes)
    return cudaErrorInvalidValue;
  static_cast<Kernel*>(const_cast<void*>(entry))->max_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* entry, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  return Launch(entry, grid, block, arguments, shared_bytes, false);
}
cudaError_t cudaLaunchCooperativeKernel(const void* entry, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes, cudaStream_t) {
  return Launch(entry, grid, block, arguments, shared_bytes, true);
}

cudaError_t cudaDeviceSynchronize() { return Synchronize(), cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = bytes > 0 ? Allocate(bytes) : nullptr;
  return *memory != nullptr || bytes == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
}
cudaError_t cudaFree(void* memory) {
  Synchronize();
  if (memory != nullptr) Free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  *pool = reinterpret_cast<cudaMemPool_t>(&allocations);
  return properties->allocType == cudaMemAllocationTypePinned ? cudaSuccess : cudaErrorInvalidValue;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMallocFromPoolAsync(void** memory, size_t bytes, cudaMemPool_t, cudaStream_t) {
  return cudaMalloc(memory, bytes);
}
cudaError_t cudaFreeAsync(void* memory, cudaStream_t) {
  return Enqueue([=] { Free(memory); }), cudaSuccess;
}

cudaError_t cudaGetSymbolAddress(void** address, const void* symbol) {
  return *address = const_cast<void*>(symbol), cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  Synchronize();
  const auto protect = [&](int access) {
    for (const Allocation* allocation : {Find(to, bytes), Find(from, bytes)}) {
      if (allocation != nullptr) allocation->Protect(access);
    }
  };
  protect(PROT_READ | PROT_WRITE);
  if (bytes > 0) std::memcpy(to, from, bytes);
  protect(PROT_NONE);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  return Enqueue([=] { std::memcpy(to, from, bytes); }), cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return Enqueue([=] { std::memset(to, value, bytes); }), cudaSuccess;
}
