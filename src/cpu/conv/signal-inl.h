// A convolution's tensors in either order of their axes, and what its forms share.
#if defined(SEQFUSE_CPU_SIGNAL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_SIGNAL_INL_H_
#undef SEQFUSE_CPU_SIGNAL_INL_H_
#else
#define SEQFUSE_CPU_SIGNAL_INL_H_
#endif

#include "cpu/matmul/matmul-inl.h"
#include "ops/conv1d/geometry.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Copies floats between any strides. It transposes in registers where the two orders differ.
void Move(const Matrix& from, const Matrix& to);

// The input with its history before it and zeros around both, or their gradients. Either may be
// left out. A *window* is [steps, channels] of one sample, in either order.
struct Signal {
  void Read(int64_t sample, Range steps, Range channels, const Matrix& window) const;
  void Write(const Matrix& window, int64_t sample, Range steps, Range channels) const;

  const Tensor &x, &history;
};

// The weight itself, or a copy of it in scratch if it is packed or has 16 bits.
Tensor FloatWeight(Context& context, const Tensor& weight);

// Takes sums that are [steps, outputs] through the bias and the activation to y.
void Deliver(const Conv1dTensors& t, const Convolution& c, Precision precision, int64_t sample,
             int64_t first_step, int64_t first_output, const Matrix& sums);

// Each form takes its scratch, and returns if the context is planning. The tensors have their
// channels last. Backward is given the gradient of the sums, with a row for each step of each
// sample. It adds to the gradients of x and the history, and writes the weight's.
void ConvolveDense(Context& context, const Conv1dTensors& t, const Convolution& c);
void ConvolveDepthwise(Context& context, const Conv1dTensors& t, const Convolution& c);
bool RunsAlongSteps(const Context& context, const Conv1dTensors& t, const Convolution& c);
void ConvolveAlongSteps(Context& context, const Conv1dTensors& t, const Convolution& c);
void ConvolveDenseBackward(Context& context, const Backward<Conv1dTensors>& t, const Convolution& c,
                           const Matrix& grad_sums);
void ConvolveDepthwiseBackward(Context& context, const Backward<Conv1dTensors>& t,
                               const Convolution& c, const Matrix& grad_sums);

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
