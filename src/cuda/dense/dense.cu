#include "cuda/dense/dense.h"

#include "cuda/kernels.h"
#include "cuda/runtime/functions.h"
#include "cuda/runtime/packs.h"
#include "ops/block_dropout.h"

namespace seqfuse::cuda {
namespace {

struct Biased {
  Biased(const PreActivation& from)  // NOLINT(google-explicit-constructor)
      : product(from.product), bias(from.late_bias) {}

  template <class T>
  SEQFUSE_DEVICE Pack Widen(const RawPack& raw, int64_t column) const {
    const Pack pack = product.Widen<T>(raw);
    return bias ? pack + bias.Load<T>(0, column) : pack;
  }
  template <class T>
  SEQFUSE_DEVICE Pack Load(int64_t row, int64_t column) const {
    return Widen<T>(product.Fetch<T>(row, column), column);
  }

  View product, bias;
};

// The mask is made while the first load is under way.
template <class T>
struct ForwardKernel {
  Biased main, gate;
  Activation activation;
  Dropout dropout;
  View residual, out;

  SEQFUSE_DEVICE void operator()(int64_t row, int64_t column) const {
    const Biased& first = gate.product ? gate : main;
    const RawPack raw = first.product.Fetch<T>(row, column);
    const Pack mask = DropoutFactors(dropout, {row}, column);
    Pack pack = Activated(activation, first.Widen<T>(raw, column)).value * mask;
    if (gate.product) pack = pack * main.Load<T>(row, column);
    if (residual) pack = pack + residual.Load<T>(row, column);
    out.Store<T>(pack, row, column);
  }
};

template <class T>
struct BackwardKernel {
  Biased main, gate;
  Activation activation;
  Dropout dropout;
  View grad_out, grad_main, grad_gate, out;

  SEQFUSE_DEVICE Pack operator()(int64_t row, int64_t column) const {
    const Biased& first = gate.product ? gate : main;
    const RawPack of_first = first.product.Fetch<T>(row, column),
                  raw = grad_out.Fetch<T>(row, column);
    const Pack mask = DropoutFactors(dropout, {row}, column);
    const Activated activated(activation, first.Widen<T>(of_first, column));
    const Pack incoming = grad_out.Widen<T>(raw) * mask;
    Pack value = activated.value * mask, gradient = incoming * activated.slope;
    if (gate.product) {
      const Pack linear = main.Load<T>(row, column);
      grad_gate.Store<T>(gradient * linear, row, column);
      value = value * linear, gradient = incoming * activated.value;
    }
    out.Store<T>(value, row, column);
    grad_main.Store<T>(gradient, row, column);
    return gradient;
  }
};

}  // namespace

Tensor SavedAs(DType dtype, const Tensor& saved, int half) {
  if (!saved || dtype == saved.dtype) return saved;
  const int64_t width = saved.shape[1];
  return Tensor(saved.data, dtype, {saved.shape[0], 2 * width}, {2 * saved.strides[0], 1},
                saved.device)
      .Slice(1, half * width, width);
}

PreActivation::PreActivation(Context& context, const Shape& shape, const Tensor& bias,
                             const Tensor& saved, bool partial) {
  const bool whole = !partial && (!bias || bias.dtype == context.data());
  (whole ? early_bias : late_bias) = bias;
  const DType dtype = whole ? context.data() : DType::kFloat32;
  if (!saved) {
    product = partial ? context.Scratch(dtype, shape) : PaddedScratch(context, dtype, shape);
  } else {
    product = SavedAs(dtype, saved);
    if (dtype != saved.dtype) spare = SavedAs(dtype, saved, 1);
  }
}

void Nonlinearity::Forward(Queue queue, const Tensor& residual, const Tensor& out) const {
  WithPackType({out, residual, main.product, main.late_bias, gate.product, gate.late_bias},
               [&]<class T>(T) {
                 ForEachPack(queue, out.shape[0], out.shape[1],
                             ForwardKernel<T>{main, gate, activation, dropout, residual, out});
               });
}

void Nonlinearity::Backward(Context& context, const Gradients& grad, const Tensor& out) const {
  WithPackType({grad.out, grad.main, grad.gate, out, main.product, main.late_bias, gate.product,
                gate.late_bias},
               [&]<class T>(T) {
                 SumEachPack(context, grad.out.shape[0], grad.out.shape[1], grad.main_bias,
                             BackwardKernel<T>{main, gate, activation, dropout, grad.out, grad.main,
                                               grad.gate, out});
               });
}

void Project(Context& context, const Multiplier& multiply, const LinearTensors& t,
             Activation activation, const Dropout& dropout) {
  const bool partial = context.sharded();
  if (activation == Activation::kNone && !dropout.active() && !partial &&
      (!t.bias || t.bias.dtype == t.y.dtype) && !(t.residual && t.y.accumulate)) {
    return multiply({t.x, t.weight.Transposed(), t.y, t.bias, t.residual});
  }
  const PreActivation sum(context, t.y.shape, t.bias, partial ? Tensor() : t.saved_pre_activation,
                          partial);
  sum.Compute(multiply, t.x, t.weight);
  if (partial && !context.planning()) {
    context.ring().AllReduce(sum.product);
    Copy(context, sum.product, t.saved_pre_activation);
  }
  Nonlinearity{sum, {}, activation, dropout}.Forward(context, t.residual, t.y);
}

template <>
void Run(Context& context, const LinearTensors& t, const LinearOptions& options) {
  Project(context, {context, t.y.size()}, t, options.activation, OutputDropout(t, options));
}

template <>
void Run(Context& context, const Backward<LinearTensors>& t, const LinearOptions& options) {
  const LinearTensors& forward = t.forward;
  const LinearTensors& grad = t.grad;
  Nonlinearity after = {.activation = options.activation,
                        .dropout = OutputDropout(forward, options)};
  if (forward.saved_pre_activation) {
    after.main = {context, grad.y.shape, forward.bias, forward.saved_pre_activation,
                  context.sharded()};
  }
  Tensor grad_product = grad.y;
  if (options.activation != Activation::kNone || after.dropout.active()) {
    grad_product = PaddedScratch(context, grad.y.dtype, grad.y.shape);
    after.Backward(context, {.out = grad.y, .main = grad_product, .main_bias = grad.bias});
  } else {
    SumRows(context, grad.y, grad.bias);
  }
  Copy(context, grad.y, grad.residual);
  const Multiplier multiply(context, Max(forward.x.size(), forward.weight.size()));
  multiply({grad_product, forward.weight, grad.x});
  multiply({grad_product.Transposed(), forward.x, grad.weight});
}

}  // namespace seqfuse::cuda
