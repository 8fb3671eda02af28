#include "plan/gpu.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "plan/description.h"

namespace seqfuse {
namespace {

// The operators whose kernels have passed the tests and compute-sanitizer on a GPU, separated by
// spaces. A name covers the backward operator too, and "embedding" all four of its kind.
// docs/cuda.md says how to earn a place.
constexpr std::string_view kProvenOnGpu;

struct Library {
  const Gpu* gpu = nullptr;
  std::string failure;
};

// Beside the library or the Python module that holds this code.
std::string LibraryPath() {
  if (const char* chosen = secure_getenv("SEQFUSE_CUDA_LIBRARY")) return chosen;
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&LibraryPath), &self);
  return std::filesystem::absolute(self.dli_fname).replace_filename("libseqfuse_cuda.so");
}

Library Load() {
  void* library = dlopen(LibraryPath().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* open = library != nullptr ? dlsym(library, "seqfuse_cuda_open") : nullptr;
  if (open == nullptr) return {.failure = Concat("the CUDA back end does not load: ", dlerror())};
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

bool Gpu::RunsByDefault(std::string_view operator_name) {
  constexpr std::string_view kSuffix = "_backward";
  if (operator_name.ends_with(kSuffix)) operator_name.remove_suffix(kSuffix.size());
  if (operator_name == "sparse_embedding" || operator_name == "embedding_renorm")
    operator_name = "embedding";
  const char* setting = std::getenv("SEQFUSE_FORCE_CUDA");
  const std::string_view forced = setting != nullptr ? setting : "";
  return (detail::Mentions(forced, "1") && operator_name != "cudnn_attention") ||
         detail::Mentions(forced, operator_name) || detail::Mentions(kProvenOnGpu, operator_name);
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
