// What libseqfuse_cuda offers to the library that loads it.
#include "plan/gpu.h"

#include <cuda.h>

#include <map>
#include <mutex>

#include "cuda/kernels.h"
#include "cuda/runtime/faults.h"
#include "cuda/runtime/packs.h"

namespace seqfuse::cuda {
namespace {

struct ListedKernel {
  const std::type_info& tensors;
  GpuVariant variant;
  Gpu::Kernel kernel;
};

template <class Op, Kernel<Op> kRun>
void Erased(Context& context, const void* tensors, const void* options) {
  kRun(context, *static_cast<const typename Op::Tensors*>(tensors),
       *static_cast<const typename Op::Options*>(options));
}

template <class Op, Kernel<Op> kRun = Run>
constexpr ListedKernel Listed(GpuVariant variant = GpuVariant::kPlain) {
  return {typeid(typename Op::Tensors), variant, Erased<Op, kRun>};
}

constexpr ListedKernel kKernels[] = {
    Listed<Embedding>(),
    Listed<EmbeddingBackward>(),
    Listed<SparseEmbeddingBackward>(),
    Listed<EmbeddingRenorm>(),
    Listed<LayerNorm>(),
    Listed<LayerNormBackward>(),
    Listed<Linear>(),
    Listed<LinearBackward>(),
    Listed<FeedForward>(),
    Listed<FeedForwardBackward>(),
    Listed<Attention>(),
    Listed<AttentionBackward>(),
    Listed<Lstm>(),
    Listed<LstmBackward>(),
    Listed<Lstm, RunPersistent>(GpuVariant::kPersistent),
    Listed<LstmBackward, RunPersistent>(GpuVariant::kPersistent),
#ifdef SEQFUSE_HAS_CUDNN
    Listed<Attention, RunCudnn>(GpuVariant::kCudnn),
    Listed<AttentionBackward, RunCudnn>(GpuVariant::kCudnn),
#endif
    Listed<ClearRows>(),
    Listed<AllReduce>(),
    Listed<AppendToCache>(),
    Listed<AppendToCacheBackward>(),
};

// Our own, because the default pool gives its memory back at every synchronisation.
cudaMemPool_t ScratchPool() {
  static std::mutex mutex;
  static auto& pools = *new std::map<int, cudaMemPool_t>;
  const std::scoped_lock lock(mutex);
  cudaMemPool_t& pool = pools[CurrentDevice()];
  if (pool != nullptr) return pool;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = CurrentDevice();
  Check(cudaMemPoolCreate(&pool, &properties), "cudaMemPoolCreate");
  uint64_t kept_bytes = uint64_t{256} << 20;
  Check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
        "cudaMemPoolSetAttribute");
  return pool;
}

// By way of the runtime, so that the library loads on a machine with no driver.
template <class Function>
Function* DriverFunction(const char* name) {
  void* function = nullptr;
  Check(cudaGetDriverEntryPointByVersion(name, &function, CUDA_VERSION, cudaEnableDefault), name);
  if (function == nullptr) Fail<ErrorCode::kDevice>("the CUDA driver lacks ", name);
  return reinterpret_cast<Function*>(function);
}

struct SeedKernel {
  const int64_t* from;
  uint64_t offset;
  int64_t* to;
  SEQFUSE_DEVICE void operator()(int64_t) const { *to = static_cast<int64_t>(*from + offset); }
};

class Cuda final : public Gpu {
 public:
  Kernel Find(const std::type_info& tensors, GpuVariant variant) const override {
    for (const ListedKernel& entry : kKernels) {
      if (entry.variant == variant && entry.tensors == tensors) return entry.kernel;
    }
    return nullptr;
  }

  int Select(int device) const override {
    CUcontext context = nullptr;
    get_context_(&context);
    const int previous = context != nullptr ? CurrentDevice() : kNoDevice;
    // Even if it is the same: on a new thread, this is what binds a context for cuBLASLt.
    Check(cudaSetDevice(device), "cudaSetDevice");
    return previous;
  }

  void* Allocate(size_t bytes) const override {
    void* memory = nullptr;
    Check(cudaMalloc(&memory, bytes), "cudaMalloc");
    return memory;
  }
  void* Borrow(size_t bytes, void* stream) const override {
    void* memory = nullptr;
    Check(cudaMallocFromPoolAsync(&memory, bytes, ScratchPool(), Queue(stream).stream),
          "cudaMallocFromPoolAsync");
    return memory;
  }
  // These three fail only once the context is lost or gone, which the next checked call reports.
  void Reselect(int previous) const noexcept override {
    if (previous == kNoDevice) {
      set_context_(nullptr);
    } else {
      cudaSetDevice(previous);
    }
  }
  void Free(void* memory) const noexcept override { cudaFree(memory); }
  void Return(void* memory, void* stream) const noexcept override {
    cudaFreeAsync(memory, Queue(stream).stream);
  }

  void Transfer(const void* from, void* to, size_t bytes) const override {
    Check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    Check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "cudaMemcpy");
    Check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }
  void Copy(const Tensor& from, const Tensor& to, void* stream) const override {
    cuda::Copy(Queue(stream), from, to);
  }
  void OffsetSeed(const int64_t* from, uint64_t offset, int64_t* to, void* stream) const override {
    ForEachIndex(Queue(stream), 1, SeedKernel{from, offset, to});
  }
  void RaiseFault(void* stream) const override { cuda::RaiseFault(Queue(stream).stream); }

 private:
  // Of a thread with no context. The runtime says 0, and selecting that would create one on GPU 0.
  static constexpr int kNoDevice = -1;

  decltype(&cuCtxGetCurrent) get_context_ =
      DriverFunction<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set_context_ =
      DriverFunction<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

}  // namespace
}  // namespace seqfuse::cuda

const seqfuse::Gpu* seqfuse_cuda_open() {
  int devices = 0;
  seqfuse::cuda::Check(cudaGetDeviceCount(&devices), "cudaGetDeviceCount");
  static const seqfuse::cuda::Cuda kCuda;
  return &kCuda;
}
