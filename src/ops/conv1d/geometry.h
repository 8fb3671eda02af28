// A convolution's sizes. Every back end starts from here.
#pragma once

#include "base/arithmetic.h"
#include "seqfuse/conv1d.h"

namespace seqfuse {

// The same tensors, or their gradients, with the channels last.
inline Conv1dTensors ChannelsLast(Conv1dTensors t, const Conv1dOptions& options) {
  if (!options.channels_first) return t;
  for (Tensor* tensor : {&t.x, &t.history, &t.y, &t.next_history}) *tensor = tensor->Transposed();
  return t;
}

struct Convolution : Conv1dOptions {
  Convolution(const Tensor& x, const Tensor& weight, const Conv1dOptions& options)
      : Conv1dOptions(options),
        batch(x.shape[0]),
        steps(x.shape[channels_first ? 2 : 1]),
        in(x.shape[channels_first ? 1 : 2]),
        out(weight.shape[0]),
        reach(CheckedProduct({kernel_size - 1, dilation})) {
    padding_end = causal ? 0 : padding_end.value_or(padding);
    padding = causal ? reach : padding;
    // The sizes have not been checked yet, and one beyond this is about to be refused.
    const int64_t bounded = std::clamp(steps, -kMaxElements, kMaxElements);
    const int64_t starts = padding + bounded + padding_end.value_or(0) - reach;
    outputs = DivideUp(std::max<int64_t>(starts, 0), stride);
  }

  bool is_depthwise() const { return in == groups && out == groups; }
  Range InputsOf(int64_t group) const { return Range{0, in / groups} + in / groups * group; }
  Range OutputsOf(int64_t group) const { return Range{0, out / groups} + out / groups * group; }
  // The steps of x that some of y's read, which must not be empty. They may lie outside x.
  Range Read(Range some) const {
    return Range{some.begin * stride, (some.end - 1) * stride + reach + 1} - padding;
  }

  int64_t batch, steps, in, out;
  int64_t reach;    // From a kernel's first tap to its last.
  int64_t outputs;  // The steps of y.
};

}  // namespace seqfuse
