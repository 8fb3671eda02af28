// The CUDA back end as the rest of the library sees it. It lives in libseqfuse_cuda, which is
// loaded when the first CUDA tensor arrives.
#pragma once

#include <cstddef>
#include <string_view>
#include <typeinfo>

#include "plan/implementation.h"

namespace seqfuse {

// The others pass the problems that they do not take to the plain kernels.
enum class GpuVariant : uint8_t { kPlain, kPersistent, kCudnn };

// Kernels that are proven on a GPU, or forced, together.
struct GpuKernels {
  std::string_view name;  // As in SEQFUSE_FORCE_CUDA.
  GpuVariant variant = GpuVariant::kPlain;

  // Whether they run with no implementation_index: they have been proven, or SEQFUSE_FORCE_CUDA
  // names them or is 1, which covers all but cuDNN's. Loads nothing.
  bool RunByDefault() const;
};

// A failed call throws. Whatever takes a stream is only enqueued on it, on the current device.
class Gpu {
 public:
  using Kernel = void (*)(Context&, const void* tensors, const void* options);

  // Throws if the library does not load or finds no GPU.
  static const Gpu& Get();
  // Why Get() throws, or nothing if it does not.
  static std::string_view Unavailable();

  // The kernel of the operator that has these Tensors. Null if the library was built without it.
  virtual Kernel Find(const std::type_info& tensors, GpuVariant variant) const = 0;

  // Makes a device the calling thread's current one, and returns the one that was.
  virtual int Select(int device) const = 0;
  virtual void Reselect(int previous) const noexcept = 0;

  virtual void* Allocate(size_t bytes) const = 0;
  virtual void Free(void* memory) const noexcept = 0;
  // Scratch, which is handed out and taken back in the stream's order.
  virtual void* Borrow(size_t bytes, void* stream) const = 0;
  virtual void Return(void* memory, void* stream) const noexcept = 0;

  // Dense bytes, between any two memories. It waits for the device.
  virtual void Transfer(const void* from, void* to, size_t bytes) const = 0;
  // CopyView() within a device.
  virtual void Copy(const Tensor& from, const Tensor& to, void* stream) const = 0;
  // *to = *from + offset, wrapping.
  virtual void OffsetSeed(const int64_t* from, uint64_t offset, int64_t* to,
                          void* stream) const = 0;
  // See Handle::check().
  virtual void RaiseFault(void* stream) const = 0;

 protected:
  ~Gpu() = default;
};

// Makes a GPU current for as long as it lives. It does nothing for the CPU.
class OnDevice {
 public:
  explicit OnDevice(Device device) {
    if (device.type == DeviceType::kCpu) return;
    const int previous = Gpu::Get().Select(device.index);
    if (previous != device.index) gpu_ = &Gpu::Get(), previous_ = previous;
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (gpu_ != nullptr) gpu_->Reselect(previous_);
  }

 private:
  const Gpu* gpu_ = nullptr;  // If the device has been changed.
  int previous_ = 0;
};

}  // namespace seqfuse

// The one symbol that libseqfuse_cuda exports. It throws if there is no GPU.
extern "C" SEQFUSE_API const seqfuse::Gpu* seqfuse_cuda_open();
