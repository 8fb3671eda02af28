#include "ops/gpu_implementation.h"

#include "plan/gpu.h"

namespace seqfuse::detail {
namespace {

enum class Standing : uint8_t { kDefault, kUnproven, kSuperseded };

template <Standing kStanding>
std::string_view Refusal(DType data, bool forced) {
  if (data == DType::kFloat64) return "it computes in float32";
  // The kernels tell these three apart, and would take any other dtype for one of them.
  if (data != DType::kFloat32 && data != DType::kBFloat16 && data != DType::kFloat16)
    return "it has no kernel for this dtype";
  if (forced || kStanding == Standing::kDefault) return "";
  return kStanding == Standing::kSuperseded ? "the next one is preferred"
                                            : "it has not been tested on a GPU, so it runs only "
                                              "when forced (SEQFUSE_FORCE_CUDA=1)";
}

auto RefusalOf(const GpuKernels& kernels) {
  return kernels.RunByDefault() ? Refusal<Standing::kDefault> : Refusal<Standing::kUnproven>;
}

std::string_view BackendName(GpuVariant variant) {
  return std::array{"cuda", "cuda_persistent", "cudnn"}[static_cast<size_t>(variant)];
}

Implementation InLibrary(const std::type_info& tensors_type, const GpuKernels& kernels) {
  const auto find = [&tensors_type, variant = kernels.variant] {
    return Gpu::Get().Find(tensors_type, variant);
  };
  return {.backend = {.name = BackendName(kernels.variant),
                      .device = DeviceType::kCuda,
                      .staging = Staging::kGpu,
                      .refusal = RefusalOf(kernels)},
          .run = [find](Context& context, const void* tensors,
                        const void* options) { find()(context, tensors, options); },
          .unavailable = [find]() -> std::string_view {
            if (!Gpu::Unavailable().empty()) return Gpu::Unavailable();
            return find() != nullptr ? "" : "the CUDA back end was built without it";
          }};
}

}  // namespace

void AddGpuImplementations(Description& description) {
  std::vector<Implementation>& implementations = description.implementations;
  if (Implementation& composed = implementations.back();
      composed.backend.device == DeviceType::kCuda) {
    composed.backend.name = BackendName(GpuVariant::kPlain);
    composed.backend.refusal = RefusalOf(description.gpu_kernels.front());
    composed.unavailable = Gpu::Unavailable;
    return;
  }
  for (const GpuKernels& kernels : description.gpu_kernels) {
    if (kernels.variant != GpuVariant::kPlain && kernels.RunByDefault())
      implementations.back().backend.refusal = Refusal<Standing::kSuperseded>;
    implementations.push_back(InLibrary(*description.tensors_type, kernels));
  }
}

}  // namespace seqfuse::detail
