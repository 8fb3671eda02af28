#include <cstring>

#include "cpu/targets.h"
#include "platform/caches.h"
#include "platform/instruction_sets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/backends.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

namespace {

// For rows of a few kilobytes memcpy turns to rep movsb, which has half this speed on AMD's cores.
void CopyBytes(const void* from, void* to, int64_t count) {
  const hn::Repartition<uint8_t, FloatTag> bytes;
  const auto* source = static_cast<const uint8_t*>(from);
  auto* target = static_cast<uint8_t*>(to);
  const int64_t whole = RoundDown(count, 4 * kLanes);
  for (int64_t i = 0; i < whole; i += 4 * kLanes) {
    __builtin_prefetch(target + i + 2048);  // The hardware fetches too late for stores.
    hn::StoreU(hn::LoadU(bytes, source + i), bytes, target + i);
  }
  if (whole < count) std::memmove(target + whole, source + whole, count - whole);
}

}  // namespace

bool Streams(const Tensor& tensor) {
  constexpr int64_t kLine = 16;
  if (tensor.dtype != DType::kFloat32 || 4 * tensor.size() < Caches().streamed) return false;
  int64_t floats = tensor.shape[-1] | reinterpret_cast<intptr_t>(tensor.data) / 4;
  for (int axis = 0; axis < tensor.ndim() - 1; ++axis) floats |= tensor.strides[axis];
  return floats % kLine == 0 || tensor.shape[-1] >= 16 * kLine;
}

void CopyFloats(Strip from, Strip to, int64_t count, bool add) {
  const auto suits = [](Strip strip) {
    return strip.stride == 1 && IsFloat(strip.dtype) && strip.dtype != DType::kFloat64;
  };
  if (!suits(from) || !suits(to)) return CopyStrip(from, to, count, add);
  if (from.dtype == to.dtype && !add)
    return CopyBytes(from.data, to.data, count * SizeOf(to.dtype));
  WithFloatType(from.dtype, [&]<class From>(From) {
    WithFloatType(to.dtype, [&]<class To>(To) {
      const From* source = static_cast<const From*>(from.data);
      To* target = static_cast<To*>(to.data);
      ForEachVector(count, [=](auto at) {
        at.Store(target, add ? at.Load(target) + at.Load(source) : at.Load(source));
      });
    });
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace seqfuse::cpu {

namespace {

Backend Tuned(std::string_view name, bool present, StripCopier copy) {
  return {.name = name,
          .unavailable = present ? "" : "this CPU lacks it",
          .staging = Staging::kFloat32,
          .copy = copy,
          .refusal = [](DType data, bool) -> std::string_view {
            return data == DType::kFloat64 ? "it computes in float32" : "";
          }};
}

}  // namespace

const std::vector<Backend>& Backends() {
#define SEQFUSE_BACKEND(target, copy, name, present) Tuned(name, present, copy),
  static const std::vector<Backend> backends = {SEQFUSE_TARGETS(SEQFUSE_BACKEND, CopyFloats)};
  return backends;
}

}  // namespace seqfuse::cpu
#endif
