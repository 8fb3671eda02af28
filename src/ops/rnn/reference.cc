#include "ops/recurrent/reference.h"

#include <cmath>

#include "ops/rnn/geometry.h"

namespace seqfuse::reference {
namespace {

struct RnnStep final : Step {
  RnnStep(const StepInputs& inputs, const RnnOptions& options)
      : Step(inputs), sum(*this, options.norm, options.epsilon) {
    const Row gates = sum.Value();
    const bool relu = options.nonlinearity == Nonlinearity::kRelu;
    h_out = relu ? Activate(Activation::kRelu, gates) : Row(std::tanh(gates));
    slope = relu ? ActivationSlope(Activation::kRelu, gates) : Row(1.0 - h_out * h_out);
    saved = sum.Products();
  }

  Row Backward(const Parameters& grad, Row& grad_h, Row&) const override {
    return sum.Backward(grad, grad_h * slope, grad_h);
  }

  GateSum sum;
  Row slope;
};

}  // namespace

template <>
void Run(Context& context, const RnnTensors& t, const RnnOptions& options) {
  RunRecurrent<RnnStep>(context, options, t);
}

template <>
void Run(Context& context, const Backward<RnnTensors>& t, const RnnOptions& options) {
  RunRecurrent<RnnStep>(context, options, t.forward, &t.grad);
}

}  // namespace seqfuse::reference
