// Rows of doubles, and the formulas on them that the reference operators share.
#pragma once

#include <initializer_list>
#include <valarray>

#include "base/dropout.h"
#include "base/function_ref.h"
#include "ops/adapter.h"
#include "seqfuse/options.h"
#include "seqfuse/tensor.h"

namespace seqfuse::reference {

using Row = std::valarray<double>;

inline Row Filled(int64_t size, double value = 0) { return Row(value, size); }
inline double Sum(const Row& row) { return row.size() > 0 ? row.sum() : 0; }

// The last axis of `tensor` at the given leading indices. Where it is left out, reading gives
// `size` times `otherwise`, and writing does nothing.
Row Read(const Tensor& tensor, std::initializer_list<int64_t> at, int64_t size = 0,
         double otherwise = 0);
void Write(const Tensor& tensor, std::initializer_list<int64_t> at, const Row& row);
void Add(const Tensor& tensor, std::initializer_list<int64_t> at, const Row& row);
void Zero(std::initializer_list<TensorList> lists);
void Zero(std::initializer_list<Tensor> tensors);

// A row where it lies, for the innermost loops, whose time would otherwise go into copying rows.
// That of a tensor which is left out is empty.
struct RowView {
  RowView(const Tensor& tensor, std::initializer_list<int64_t> at);
  RowView(const Row& row) : first(const_cast<double*>(std::begin(row))), size(std::ssize(row)) {}
  double& operator[](int64_t i) const { return first[i * stride]; }

  double* first = nullptr;
  int64_t size = 0;
  int64_t stride = 1;
};
double Dot(RowView a, RowView b);
// sum += factor * term
void AddScaled(RowView sum, double factor, RowView term);

// x · weight' + bias
Row Affine(const Row& x, const Tensor& weight, const Tensor& bias = {});
// Returns the gradient of x, and adds to those of the parameters.
Row AffineBackward(const Row& x, const Tensor& weight, const Row& grad_y, const Tensor& grad_weight,
                   const Tensor& grad_bias = {});

// The same two for an adapter's term in this row of a product, which is zero without an adapter.
Row Adapted(const Adapter& adapter, int64_t row, const Row& x, int64_t outputs);
Row AdaptedBackward(const Adapter& adapter, int64_t row, const Row& x, const Row& grad_y,
                    const Tensor& grad_a, const Tensor& grad_b);

Row Sigmoid(const Row& x);
Row Activate(Activation activation, const Row& x);
Row ActivationSlope(Activation activation, const Row& x);

Row DropoutFactors(const Dropout& dropout, MaskRow at, int64_t size);

// Kernels round values that the reference keeps exact, or computes again. A test that measures the
// effect of that rounding sets these.
struct Perturbation {
  // A gate; a row's variance; the two means that a norm's backward pass takes over a row.
  FunctionRef<double(double)> in_float32;
  // An element of a norm's result or of its gradient, which the next stage reads.
  FunctionRef<double(double)> between_stages;
};
inline thread_local Perturbation perturbation;

// The layer norm or RMS norm of one row.
struct Normalization {
  Normalization(const Row& row, double epsilon, bool rms = false, bool zero_centered = false);

  Row Normalized() const;
  Row Gain(const Tensor& scale) const;
  Row Forward(const Tensor& scale, const Tensor& shift) const;
  // Returns the gradient of x, and adds to those of the parameters.
  Row Backward(const Tensor& scale, const Row& grad_y, const Tensor& grad_scale,
               const Tensor& grad_shift) const;

  Row x;
  double epsilon;
  bool rms;
  bool zero_centered;
  double mean;
  double variance;
  bool constant_statistics = false;
};

}  // namespace seqfuse::reference
