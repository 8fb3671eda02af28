// The parts that Linear and FeedForward are made of.
#pragma once

#include "base/dropout.h"
#include "cuda/runtime/product.h"
#include "seqfuse/linear.h"

namespace seqfuse::cuda {

// A float32 matrix of saved state as one of this dtype. Each row has room for two 16-bit ones.
Tensor SavedAs(DType dtype, const Tensor& saved, int half = 0);

// x · weight' + bias, on its way to an activation.
//
// With 16-bit data the product is stored in 16 bits, bias included, which halves what the passes
// after it move. The product stays in
// float32, and the bias is added later, if the bias is wider than the data or the ranks have yet to
// sum it.
struct PreActivation {
  PreActivation() = default;
  // In `saved` if that is given, and else in scratch.
  PreActivation(Context& context, const Shape& shape, const Tensor& bias, const Tensor& saved,
                bool partial = false);

  void Compute(const Multiplier& multiply, const Tensor& x, const Tensor& weight) const {
    multiply({x, weight.Transposed(), product, early_bias});
  }

  Tensor product;
  Tensor early_bias, late_bias;  // At most one is given.
  Tensor spare;                  // Of the data's dtype: the rest of the saved rows, if any.
};

// dropout(activation(main)), or dropout(activation(gate) * main) if there is a gate.
struct Nonlinearity {
  PreActivation main, gate;
  Activation activation = Activation::kNone;
  Dropout dropout;

  // `out` may be one of the products.
  void Forward(Queue queue, const Tensor& residual, const Tensor& out) const;

  struct Gradients {
    Tensor out;
    Tensor main, gate;  // `main` may be `out`.
    Tensor main_bias;   // Optional.
  };
  // Also computes the output again, if `out` is given.
  void Backward(Context& context, const Gradients& grad, const Tensor& out = {}) const;
};

// Linear with its options spelled out. y has the data's dtype.
void Project(Context& context, const Multiplier& multiply, const LinearTensors& t,
             Activation activation, const Dropout& dropout);

}  // namespace seqfuse::cuda
