// The feed-forward block's kernels, for other kernels that are made of them. Their scratch grows
// with the rows, so a copy of a context that has planned the most rows serves any fewer.
#if defined(SEQFUSE_CPU_FEED_FORWARD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_FEED_FORWARD_INL_H_
#undef SEQFUSE_CPU_FEED_FORWARD_INL_H_
#else
#define SEQFUSE_CPU_FEED_FORWARD_INL_H_
#endif

#include "cpu/simd/simd-inl.h"
#include "plan/implementation.h"
#include "seqfuse/feed_forward.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

void FeedForwardKernel(Context& context, const FeedForwardTensors& given,
                       const FeedForwardOptions& options);
void FeedForwardBackwardKernel(Context& context, const Backward<FeedForwardTensors>& given,
                               const FeedForwardOptions& options);

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
