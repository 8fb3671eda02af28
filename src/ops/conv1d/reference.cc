#include "ops/reference.h"

#include "ops/conv1d/geometry.h"
#include "ops/formulas.h"

namespace seqfuse::reference {
namespace {

// An input, or its gradient, at a step that may lie in the history. Null where there is none.
double* InputAt(const Conv1dTensors& t, const Convolution& c, int64_t sample, int64_t step,
                int64_t channel) {
  if (step >= 0)
    return t.x && step < c.steps ? t.x.pointer<double>(sample, step, channel) : nullptr;
  return t.history ? t.history.pointer<double>(sample, t.history.shape[1] + step, channel)
                   : nullptr;
}

// Calls body(the column of the weight, the step, the channel) on each term of an output.
void ForEachTerm(const Convolution& c, int64_t step, int64_t output,
                 FunctionRef<void(int64_t, int64_t, int64_t)> body) {
  const Range inputs = c.InputsOf(output / (c.out / c.groups));
  for (int64_t column = 0; column < inputs.size() * c.kernel_size; ++column) {
    body(column, step * c.stride + column % c.kernel_size * c.dilation - c.padding,
         inputs.begin + column / c.kernel_size);
  }
}

// Calls body(an entry of next_history, the sample, the step, the channel that it copies).
void ForEachKept(const Tensor& next, const Convolution& c,
                 FunctionRef<void(double&, int64_t, int64_t, int64_t)> body) {
  for (int64_t i = 0; next && i < next.size(); ++i) {
    const int64_t held = next.shape[1], sample = i / c.in / held, step = i / c.in % held;
    body(next.at<double>(sample, step, i % c.in), sample, c.steps - held + step, i % c.in);
  }
}

}  // namespace

template <>
void Run(Context& context, const Conv1dTensors& given, const Conv1dOptions& options) {
  if (context.planning()) return;
  const Convolution c(given.x, given.weight, options);
  const Conv1dTensors t = ChannelsLast(given, options);
  for (int64_t row = 0; row < c.batch * c.outputs; ++row) {
    const int64_t sample = row / c.outputs, step = row % c.outputs;
    Row a = Read(t.bias, {}, c.out);
    for (int64_t output = 0; output < c.out; ++output) {
      ForEachTerm(c, step, output, [&](int64_t column, int64_t at, int64_t channel) {
        const double* x = InputAt(t, c, sample, at, channel);
        a[output] += t.weight.at<double>(output, column) * (x ? *x : 0);
      });
    }
    Write(t.saved_pre_activation, {sample, step}, a);
    Write(t.y, {sample, step}, Activate(c.activation, a));
  }
  ForEachKept(t.next_history, c, [&](double& kept, int64_t sample, int64_t at, int64_t channel) {
    kept = *InputAt(t, c, sample, at, channel);
  });
}

template <>
void Run(Context& context, const Backward<Conv1dTensors>& given, const Conv1dOptions& options) {
  if (context.planning()) return;
  const Convolution c(given.forward.x, given.forward.weight, options);
  const Conv1dTensors t = ChannelsLast(given.forward, options),
                      grad = ChannelsLast(given.grad, options);
  Zero({grad.x, grad.weight, grad.bias, grad.history});
  for (int64_t row = 0; row < c.batch * c.outputs; ++row) {
    const int64_t sample = row / c.outputs, step = row % c.outputs;
    const Row grad_a =
        Read(grad.y, {sample, step}) *
        ActivationSlope(c.activation, Read(t.saved_pre_activation, {sample, step}, c.out));
    Add(grad.bias, {}, grad_a);
    for (int64_t output = 0; output < c.out; ++output) {
      ForEachTerm(c, step, output, [&](int64_t column, int64_t at, int64_t channel) {
        const double* x = InputAt(t, c, sample, at, channel);
        if (grad.weight) grad.weight.at<double>(output, column) += grad_a[output] * (x ? *x : 0);
        if (double* grad_x = InputAt(grad, c, sample, at, channel))
          *grad_x += grad_a[output] * t.weight.at<double>(output, column);
      });
    }
  }
  ForEachKept(grad.next_history, c, [&](double& kept, int64_t sample, int64_t at, int64_t channel) {
    if (double* grad_x = InputAt(grad, c, sample, at, channel)) *grad_x += kept;
  });
}

}  // namespace seqfuse::reference
