#include "ops/gpu_implementation.h"

#include "core/gpu.h"

namespace seqfuse::detail {
namespace {

template <bool kByDefault>
std::string_view Refusal(DType data, bool forced) {
  if (data == DType::kFloat64) return "it computes in float32";
  return kByDefault || forced ? ""
                              : "it has not been tested on a GPU, so it runs only when forced "
                                "(SEQFUSE_FORCE_CUDA=1)";
}

}  // namespace

void CompleteGpuImplementation(Description& description) {
  std::vector<Implementation>& implementations = description.implementations;
  if (implementations.back().backend.device != DeviceType::kCuda) {
    implementations.push_back(
        {.backend = {.device = DeviceType::kCuda, .staging = Staging::kGpu},
         .run = [name = description.name](Context& context, const void* tensors,
                                          const void* options) {
           Gpu::Get().Find(name)(context, tensors, options);
         }});
  }
  Backend& backend = implementations.back().backend;
  backend.name = "cuda";
  backend.refusal = Gpu::RunsByDefault(description.name) ? Refusal<true> : Refusal<false>;
}

}  // namespace seqfuse::detail
