// The measurements that have to be made from C++: the machine's limits, and the cost of small
// calls.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "harness/machine.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Twelve independent chains of multiply-adds, from registers. Returns how many operations it did.
double MultiplyAdds(int64_t turns) {
  constexpr int kChains = 12;
  volatile float opaque = 0.5f;
  const Vec factor = Splat(opaque), term = Splat(opaque);
  Vec chains[kChains];
  for (Vec& chain : chains) chain = Splat(opaque);
  for (int64_t turn = 0; turn < turns; ++turn) {
    for (Vec& chain : chains) chain = hn::MulAdd(factor, term, chain);
  }
  for (const Vec chain : chains) opaque = opaque + SumOfLanes(chain);
  return 2.0 * kChains * kLanes * double(turns);
}

// Reads `streams` equal parts of the values side by side.
float Sum(const float* values, int64_t count, int streams) {
  Vec even = Splat(0), odd = Splat(0);
  const int64_t part = count / streams / (2 * kLanes) * (2 * kLanes);
  for (int64_t i = 0; i < part; i += 2 * kLanes) {
    for (const float* from = values + i; from < values + streams * part; from += part) {
      even = hn::Add(even, Load(from));
      odd = hn::Add(odd, Load(from + kLanes));
    }
  }
  return SumOfLanes(hn::Add(even, odd));
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include <atomic>

#include "platform/huge_pages.h"
#include "seqfuse/seqfuse.h"

namespace seqfuse::cpu {
namespace {

Array Filled(const Shape& shape) {
  Array array(DType::kFloat32, shape);
  for (int64_t i = 0; i < array.size(); ++i) array.pointer<float>()[i] = 0.01f * float(i % 7 - 3);
  return array;
}

}  // namespace

#pragma GCC visibility push(default)

// Keeps every thread's multiply-add units busy for about 10 ms. Returns the operations done.
extern "C" double seqfuse_multiply_adds(int threads) {
  const std::array kernels = {SEQFUSE_ON_EACH_TARGET(MultiplyAdds)};
  const int widest = Linear::active_implementation_indices().front();
  std::atomic<double> operations = 0;
  Parallel(threads, [&](const Team&) { operations += kernels[widest](5'000'000); });
  return operations;
}

// Reads 256 MB of huge pages, as a decoding step reads its weights. Returns the bytes read.
extern "C" double seqfuse_read_memory(int threads, int streams) {
  constexpr int64_t kCount = int64_t{64} << 20;
  static const std::shared_ptr<void> memory = [] {
    std::shared_ptr<void> pages = AllocateOnHugePages(kCount * sizeof(float));
    std::fill_n(static_cast<float*>(pages.get()), kCount, 1.0f);
    return pages;
  }();
  const std::array kernels = {SEQFUSE_ON_EACH_TARGET(Sum)};
  const int widest = Linear::active_implementation_indices().front();
  std::atomic<double> ones = 0;
  Parallel(threads, [&](const Team& team) {
    const Range own = team.Share(kCount);
    const float* values = static_cast<const float*>(memory.get());
    ones += kernels[widest](values + own.begin, own.size(), streams);
  });
  return ones * sizeof(float);
}

// One step of a frozen LSTM through the plan cache, with its state carried in place.
extern "C" void seqfuse_lstm_steps(int threads, int64_t input, int64_t hidden, int calls) {
  const Array x = Filled({1, input}), h = Filled({1, hidden}), c = Filled({1, hidden});
  const Array y = Filled({1, hidden}), bias = Filled({4 * hidden});
  const PackedWeight input_weight(Filled({4 * hidden, input})),
      state_weight(Filled({4 * hidden, hidden}));
  const std::array<Tensor, 3> views = {input_weight, state_weight, bias};
  const LstmTensors tensors = {.x = x,
                               .hx = h,
                               .cx = c,
                               .weight_ih = {views.data(), 1},
                               .weight_hh = {&views[1], 1},
                               .bias_ih = {&views[2], 1},
                               .bias_hh = {&views[2], 1},
                               .y = y,
                               .hy = h,
                               .cy = c};
  for (int call = 0; call < calls; ++call)
    Lstm::Call({.threads = threads}, {}, tensors, {.state_size = hidden});
}

// A whole call, cache hit included, of a layer norm that has next to nothing to compute.
extern "C" void seqfuse_cache_hits(int calls) {
  const Array x = Filled({1, 8}), y = Filled({1, 8}), scale = Filled({8});
  const LayerNormTensors tensors = {.x = x, .scale = scale, .shift = scale, .y = y};
  for (int call = 0; call < calls; ++call) LayerNorm::Call(tensors);
}

#pragma GCC visibility pop

}  // namespace seqfuse::cpu
#endif
