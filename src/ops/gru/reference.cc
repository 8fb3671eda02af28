#include "ops/recurrent/reference.h"

#include <cmath>

#include "ops/gru/geometry.h"

namespace seqfuse::reference {
namespace {

using T = RecurrentTensors;

struct Lists {
  TensorList T::*weight, T::*bias, T::*scale, T::*shift;
};
constexpr Lists kOfX = {&T::weight_ih, &T::bias_ih, &T::gate_norm_scale, &T::gate_norm_shift};
constexpr Lists kOfH = {&T::weight_hh, &T::bias_hh, &T::recurrent_norm_scale,
                        &T::recurrent_norm_shift};

// One product for some of the gates, then any norm, then its bias.
struct Term {
  Term(const Parameters& p, const GruOptions& options, Lists lists, Range gates, const Row& input)
      : p(p),
        options(options),
        lists(lists),
        gates(gates),
        input(input),
        product(Affine(input, Part(p, lists.weight))) {}

  Row Value() const {
    const Row bias = Read(Part(p, lists.bias), {}, gates.size());
    if (options.norm == RecurrentNorm::kNone) return product + bias;
    return Normed().Forward(Part(p, lists.scale), Part(p, lists.shift)) + bias;
  }

  // Returns the gradient of the input.
  Row Backward(const Parameters& grad, Row gradient) const {
    Add(Part(grad, lists.bias), {}, gradient);
    if (options.norm != RecurrentNorm::kNone) {
      gradient = Normed().Backward(Part(p, lists.scale), gradient, Part(grad, lists.scale),
                                   Part(grad, lists.shift));
    }
    return AffineBackward(input, Part(p, lists.weight), gradient, Part(grad, lists.weight));
  }

  Tensor Part(const Parameters& of, TensorList T::* list) const {
    return of[list].Slice(0, gates.begin, gates.size());
  }
  Normalization Normed() const { return {product, options.epsilon}; }

  const Parameters& p;
  const GruOptions& options;
  Lists lists;
  Range gates;
  Row input, product;
};

// c is h as it was before dropout.
struct GruStep final : Step {
  GruStep(const StepInputs& inputs, const GruOptions& options)
      : Step(inputs),
        before(options.reset_before),
        hidden(options.state_size),
        gates_from_x(p, options, kOfX, {0, 2 * hidden}, x),
        gates_from_h(p, options, kOfH, {0, 2 * hidden}, h),
        gates(Sigmoid(gates_from_x.Value() + gates_from_h.Value())),
        r(gates[Columns(0, hidden)]),
        z(gates[Columns(hidden, hidden)]),
        n_from_x(p, options, kOfX, {2 * hidden, 3 * hidden}, x),
        n_from_h(p, options, kOfH, {2 * hidden, 3 * hidden}, before ? Row(r * h) : h),
        recurrent(n_from_h.Value()),
        n(std::tanh(n_from_x.Value() + (before ? recurrent : Row(r * recurrent)))) {
    h_out = c_out = (1.0 - z) * n + z * c;
    if (options.low_memory) {
      saved = n_from_h.product;
    } else if (options.norm != RecurrentNorm::kNone) {
      saved =
          Joined({gates_from_x.product, n_from_x.product, gates_from_h.product, n_from_h.product});
    } else {
      saved = Joined({gates, n, before ? Row() : recurrent});
    }
  }

  Row Backward(const Parameters& grad, Row& grad_h, Row& grad_c) const override {
    const Row grad_out = grad_h + grad_c;
    const Row into_n = grad_out * (1.0 - z) * (1.0 - n * n);
    const Row through_n = n_from_h.Backward(grad, before ? into_n : Row(into_n * r));
    const Row grad_r = before ? Row(through_n * h) : Row(into_n * recurrent);
    const Row into_gates = Joined({grad_r, grad_out * (c - n)}) * gates * (1.0 - gates);
    grad_c = grad_out * z;
    grad_h = gates_from_h.Backward(grad, into_gates) + (before ? Row(through_n * r) : through_n);
    return gates_from_x.Backward(grad, into_gates) + n_from_x.Backward(grad, into_n);
  }

  bool before;
  int64_t hidden;
  Term gates_from_x, gates_from_h;
  Row gates, r, z;
  Term n_from_x, n_from_h;
  Row recurrent, n;
};

}  // namespace

template <>
void Run(Context& context, const GruTensors& t, const GruOptions& options) {
  RunRecurrent<GruStep>(context, options, t);
}

template <>
void Run(Context& context, const Backward<GruTensors>& t, const GruOptions& options) {
  RunRecurrent<GruStep>(context, options, t.forward, &t.grad);
}

}  // namespace seqfuse::reference
