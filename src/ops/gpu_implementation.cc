#include "ops/gpu_implementation.h"

#include "plan/gpu.h"

namespace seqfuse::detail {
namespace {

enum class Standing : uint8_t { kDefault, kUnproven, kSuperseded };

template <Standing kStanding>
std::string_view Refusal(DType data, bool forced) {
  if (data == DType::kFloat64) return "it computes in float32";
  if (forced || kStanding == Standing::kDefault) return "";
  return kStanding == Standing::kSuperseded ? "the next one is preferred"
                                            : "it has not been tested on a GPU, so it runs only "
                                              "when forced (SEQFUSE_FORCE_CUDA=1)";
}

auto RefusalOf(const std::string& kernel) {
  return Gpu::RunsByDefault(kernel) ? Refusal<Standing::kDefault> : Refusal<Standing::kUnproven>;
}

Implementation InLibrary(std::string_view name, const std::string& kernel) {
  return {.backend = {.name = name,
                      .device = DeviceType::kCuda,
                      .staging = Staging::kGpu,
                      .refusal = RefusalOf(kernel)},
          .run = [kernel](Context& context, const void* tensors, const void* options) {
            Gpu::Get().Find(kernel)(context, tensors, options);
          }};
}

}  // namespace

void CompleteGpuImplementation(Description& description) {
  std::vector<Implementation>& implementations = description.implementations;
  if (Backend& composed = implementations.back().backend; composed.device == DeviceType::kCuda) {
    composed.name = "cuda";
    composed.refusal = RefusalOf(description.name);
    return;
  }
  implementations.push_back(InLibrary("cuda", description.name));
  // These pass the problems that they do not take to the kernels of "cuda".
  const bool is_lstm = description.name.starts_with("lstm");
  if (!is_lstm && !description.name.starts_with("attention")) return;
  const std::string kernel = (is_lstm ? "persistent_" : "cudnn_") + description.name;
  if (Gpu::RunsByDefault(kernel))
    implementations.back().backend.refusal = Refusal<Standing::kSuperseded>;
  implementations.push_back(InLibrary(is_lstm ? "cuda_persistent" : "cudnn", kernel));
}

}  // namespace seqfuse::detail
