#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/backends.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

void CopyFloats(Strip from, Strip to, int64_t count, bool add) {
  const auto suits = [](Strip strip) {
    return strip.stride == 1 && IsFloat(strip.dtype) && strip.dtype != DType::kFloat64;
  };
  if (!suits(from) || !suits(to) || (from.dtype == to.dtype && !add)) {
    CopyStrip(from, to, count, add);
    return;
  }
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

const std::vector<Backend>& Backends() {
  static const std::vector<Backend> backends = [] {
#if defined(__x86_64__)
    const std::array kTargets = {std::pair{"avx512", HWY_AVX3}, std::pair{"avx2", HWY_AVX2},
                                 std::pair{"sse4", HWY_SSE4}};
#else
    const std::array kTargets = {std::pair{"neon", HWY_STATIC_TARGET}};
#endif
    const std::array copiers = {SEQFUSE_ON_EACH_TARGET(CopyFloats)};
    std::vector<Backend> list;
    for (const auto& [name, target] : kTargets) {
      list.push_back(
          {.name = name,
           .unavailable = (hwy::SupportedTargets() & target) != 0 ? "" : "this CPU lacks it",
           .staging = Staging::kFloat32,
           .copy = copiers[list.size()],
           .refusal = [](DType data, bool) -> std::string_view {
             return data == DType::kFloat64 ? "it computes in float32" : "";
           }});
    }
    return list;
  }();
  return backends;
}

}  // namespace seqfuse::cpu
#endif
