#include "cpu/targets.h"
#include "ops/dropout/mask.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/dropout.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

void DropoutKernel(Context& context, const DropoutTensors& t, const DropoutOptions& options) {
  if (context.planning() || !t.y) return;
  const Dropout dropout = MaskOf(t, options);
  Parallel(ThreadsFor(context.threads(), double(t.x.size())), [&](const Team& team) {
    const Range mine = team.Share(t.x.shape[0]);
    for (int64_t row = mine.begin; row < mine.end; ++row)
      DropRow(dropout, {row}, {0, t.x.shape[1]}, t.x.pointer<float>(row), t.y.pointer<float>(row));
  });
}

void DropoutBackwardKernel(Context& context, const Backward<DropoutTensors>& t,
                           const DropoutOptions& options) {
  DropoutKernel(context, OfGradients(t), options);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::ApplyDropout, DropoutKernel)
SEQFUSE_EXPORT(seqfuse::ApplyDropoutBackward, DropoutBackwardKernel)
#endif
