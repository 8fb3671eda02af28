// Running a call that was laid out on the CPU on a GPU, or on the emulator in its place.
#pragma once

#include "plan/description.h"
#include "plan/gpu.h"

#define SEQFUSE_SKIP_WITHOUT_GPU() \
  if (!Gpu::Unavailable().empty()) GTEST_SKIP() << Gpu::Unavailable()

namespace seqfuse::test {

inline constexpr Device kGpu = {DeviceType::kCuda, 0};

// The call has all its outputs. Each tensor is copied to the GPU, and back if it is written;
// tensors that coincide still do. It checks that nothing else changes, and then calls
// Handle::check(), so a fault is thrown with the outputs in place. `seed` picks between the
// tensors' own strides and aligned rows, and between our workspace and the library's.
// `implementation` counts the GPU's.
void RunOnGpu(const detail::Description& description, const void* tensors, const void* options,
              uint64_t seed, size_t implementation = 0);

template <class Op>
void RunOnGpu(const typename Op::Tensors& tensors, const typename Op::Options& options = {},
              uint64_t seed = 0) {
  RunOnGpu(Op::description(), &tensors, &options, seed);
}

}  // namespace seqfuse::test
