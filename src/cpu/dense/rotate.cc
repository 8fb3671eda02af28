#include "cpu/targets.h"
#include "ops/rotate/operator.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/rotate.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

void RotateKernel(Context& context, const RotateTensors& t, const RotateOptions& options) {
  if (context.planning()) return;
  const int64_t tokens = t.x.shape[1], heads = t.x.shape[2], half = t.x.shape[3] / 2;
  const Vec sign = Splat(options.transposed ? -1 : 1);
  Parallel(ThreadsFor(context.threads(), 0.25 * double(t.x.size())), [&](const Team& team) {
    const Range mine = team.Share(t.x.shape[0] * tokens);
    // Threads split the projection of a few rows by its columns, so other cores have some of each.
    for (int64_t row = mine.begin; t.x.shape[0] * tokens <= kShortRows / 4 && row < mine.end;
         ++row) {
      for (int64_t head = 0; head < heads; ++head)
        ClaimRow(t.y.pointer<float>(row / tokens, row % tokens, head), 2 * half);
    }
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      const int64_t sample = row / tokens, token = row % tokens;
      const float* cos = t.cos.pointer<float>(sample, token);
      // In the transpose, each half of the result takes the other half's sines.
      const float* sin_of_a = t.sin.pointer<float>(sample, token, options.transposed ? half : 0);
      const float* sin_of_b = t.sin.pointer<float>(sample, token, options.transposed ? 0 : half);
      for (int64_t head = 0; head < heads; ++head) {
        const float* x = t.x.pointer<float>(sample, token, head);
        float* y = t.y.pointer<float>(sample, token, head);
        ForEachVector(half, [=](auto at) {
          const Vec a = at.Load(x), b = at.Load(x + half);
          at.Store(y, hn::NegMulAdd(b, sign * at.Load(sin_of_a), a * at.Load(cos)));
          at.Store(y + half, hn::MulAdd(a, sign * at.Load(sin_of_b), b * at.Load(cos + half)));
        });
      }
    }
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Rotate, RotateKernel)
#endif
