#include "plan/gpu.h"

#include <cstdlib>
#include <string>

#include "plan/description.h"
#include "platform/loading.h"

namespace seqfuse {
namespace {

// The names of the GpuKernels that have passed the tests and compute-sanitizer on a GPU, separated
// by spaces. docs/cuda.md says how to earn a place.
constexpr std::string_view kProvenOnGpu;

struct Library {
  const Gpu* gpu = nullptr;
  std::string failure;
};

Library Load() {
  const char* chosen = secure_getenv("SEQFUSE_CUDA_LIBRARY");
  const auto [open, failure] = LoadSymbol(
      chosen != nullptr ? chosen : BesideThisLibrary("libseqfuse_cuda.so"), "seqfuse_cuda_open");
  if (open == nullptr) return {.failure = "the CUDA back end does not load: " + failure};
  try {
    return {.gpu = reinterpret_cast<decltype(&seqfuse_cuda_open)>(open)()};
  } catch (const Error& error) {
    return {.failure = error.what()};
  }
}

// Never destroyed, since arrays may be freed while the process exits.
const Library& TheLibrary() {
  static const Library& library = *new Library(Load());
  return library;
}

}  // namespace

const Gpu& Gpu::Get() {
  if (TheLibrary().gpu == nullptr) Fail<ErrorCode::kUnimplemented>(TheLibrary().failure);
  return *TheLibrary().gpu;
}

std::string_view Gpu::Unavailable() { return TheLibrary().failure; }

bool GpuKernels::RunByDefault() const {
  const char* setting = std::getenv("SEQFUSE_FORCE_CUDA");
  const std::string_view forced = setting != nullptr ? setting : "";
  return (detail::Mentions(forced, "1") && variant != GpuVariant::kCudnn) ||
         detail::Mentions(forced, name) || detail::Mentions(kProvenOnGpu, name);
}

void Handle::check(int device) const {
  const OnDevice current({DeviceType::kCuda, static_cast<int16_t>(device)});
  Gpu::Get().RaiseFault(stream);
}

Array::Array(DType dtype, const Shape& shape, Device device) {
  if (device.type == DeviceType::kCpu) {
    *this = Array(dtype, shape);
    return;
  }
  view_ = Tensor(nullptr, dtype, shape, {}, device);
  const OnDevice current(device);
  view_.data = Gpu::Get().Allocate(size() * SizeOf(dtype));
  storage_.reset(data, [](void* memory) { Gpu::Get().Free(memory); });
}

}  // namespace seqfuse
