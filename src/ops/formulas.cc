#include "ops/formulas.h"

#include <cmath>
#include <numbers>

#include "base/copy.h"

namespace seqfuse::reference {
namespace {

constexpr double kCubicCoefficient = 0.044715;
constexpr double kQuickGeluFactor = 1.702;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

Row NormalCdf(const Row& x) {
  return x.apply([](double value) { return 0.5 * std::erfc(-value / std::numbers::sqrt2); });
}
Row GeluTanhArgument(const Row& x) { return kSqrtTwoOverPi * (x + kCubicCoefficient * x * x * x); }

double Statistic(double exact) {
  return perturbation.in_float32 ? perturbation.in_float32(exact) : exact;
}

Row Perturbed(Row exact, FunctionRef<double(double)> perturb) {
  if (!perturb) return exact;
  for (double& element : exact) element = perturb(element);
  return exact;
}
Row HandedOn(const Row& exact) { return Perturbed(exact, perturbation.between_stages); }

}  // namespace

RowView::RowView(const Tensor& tensor, std::initializer_list<int64_t> at) {
  if (!tensor) return;
  int64_t offset = 0;
  int axis = 0;
  for (const int64_t index : at) offset += index * tensor.strides[axis++];
  first = tensor.pointer<double>() + offset;
  size = tensor.shape[-1];
  stride = tensor.strides[-1];
}

double Dot(RowView a, RowView b) {
  double sum = 0;
  for (int64_t i = 0; i < a.size; ++i) sum += a[i] * b[i];
  return sum;
}

void AddScaled(RowView sum, double factor, RowView term) {
  for (int64_t i = 0; i < sum.size; ++i) sum[i] += factor * term[i];
}

Row Read(const Tensor& tensor, std::initializer_list<int64_t> at, int64_t size, double otherwise) {
  if (!tensor) return Filled(size, otherwise);
  const RowView view(tensor, at);
  Row row(view.size);
  for (int64_t i = 0; i < view.size; ++i) row[i] = view[i];
  return row;
}

void Write(const Tensor& tensor, std::initializer_list<int64_t> at, const Row& row) {
  if (!tensor) return;
  const RowView view(tensor, at);
  for (int64_t i = 0; i < std::ssize(row); ++i) view[i] = row[i];
}

void Add(const Tensor& tensor, std::initializer_list<int64_t> at, const Row& row) {
  AddScaled({tensor, at}, 1, row);
}

void Zero(std::initializer_list<TensorList> lists) {
  for (const TensorList& list : lists) {
    for (const Tensor& tensor : list) ZeroView(tensor);
  }
}

void Zero(std::initializer_list<Tensor> tensors) { Zero({TensorList(tensors)}); }

Row Affine(const Row& x, const Tensor& weight, const Tensor& bias) {
  Row y = Read(bias, {}, weight.shape[0]);
  for (int64_t out = 0; out < std::ssize(y); ++out) y[out] += Dot(x, {weight, {out}});
  return y;
}

Row AffineBackward(const Row& x, const Tensor& weight, const Row& grad_y, const Tensor& grad_weight,
                   const Tensor& grad_bias) {
  Row grad_x(x.size());
  for (int64_t out = 0; out < std::ssize(grad_y); ++out) {
    AddScaled(grad_x, grad_y[out], {weight, {out}});
    AddScaled({grad_weight, {out}}, grad_y[out], x);
  }
  Add(grad_bias, {}, grad_y);
  return grad_x;
}

Row Adapted(const Adapter& adapter, int64_t row, const Row& x, int64_t outputs) {
  if (!adapter) return Filled(outputs);
  const Row mask = DropoutFactors(adapter.dropout, {row}, std::ssize(x));
  return Affine(adapter.scale * Affine(mask * x, adapter.a), adapter.b);
}

Row AdaptedBackward(const Adapter& adapter, int64_t row, const Row& x, const Row& grad_y,
                    const Tensor& grad_a, const Tensor& grad_b) {
  if (!adapter) return Filled(std::ssize(x));
  const Row mask = DropoutFactors(adapter.dropout, {row}, std::ssize(x));
  const Row low = adapter.scale * Affine(mask * x, adapter.a);
  const Row grad_low = adapter.scale * AffineBackward(low, adapter.b, grad_y, grad_b);
  return mask * AffineBackward(mask * x, adapter.a, grad_low, grad_a);
}

Row Sigmoid(const Row& x) { return Perturbed(1.0 / (1.0 + std::exp(-x)), perturbation.in_float32); }

Row Activate(Activation activation, const Row& x) {
  switch (activation) {
    case Activation::kRelu:
      return x.apply([](double value) { return value < 0 ? 0 : value; });
    case Activation::kGelu:
      return x * NormalCdf(x);
    case Activation::kGeluTanh:
      return 0.5 * x * (1.0 + std::tanh(GeluTanhArgument(x)));
    case Activation::kSilu:
      return x * Sigmoid(x);
    case Activation::kQuickGelu:
      return x * Sigmoid(kQuickGeluFactor * x);
    case Activation::kSigmoid:
      return Sigmoid(x);
    case Activation::kTanh:
      return std::tanh(x);
    case Activation::kNone:
      break;
  }
  return x;
}

Row ActivationSlope(Activation activation, const Row& x) {
  switch (activation) {
    case Activation::kRelu:
      return x.apply([](double value) { return value <= 0 ? 0.0 : 1.0; });
    case Activation::kGelu:
      return NormalCdf(x) + x * (0.5 * kSqrtTwoOverPi) * std::exp(-0.5 * x * x);
    case Activation::kGeluTanh: {
      const Row tanh = std::tanh(GeluTanhArgument(x));
      return 0.5 * (1.0 + tanh) +
             0.5 * x * (1.0 - tanh * tanh) * kSqrtTwoOverPi * (1.0 + 3 * kCubicCoefficient * x * x);
    }
    case Activation::kSilu:
      return Sigmoid(x) * (1.0 + x * (1.0 - Sigmoid(x)));
    case Activation::kQuickGelu:
      return ActivationSlope(Activation::kSilu, kQuickGeluFactor * x);
    case Activation::kSigmoid:
      return Sigmoid(x) * Sigmoid(-x);
    case Activation::kTanh:
      return 4.0 * ActivationSlope(Activation::kSigmoid, 2.0 * x);
    case Activation::kNone:
      break;
  }
  return Filled(std::ssize(x), 1);
}

Row DropoutFactors(const Dropout& dropout, MaskRow at, int64_t size) {
  Row factors(size);
  for (int64_t column = 0; column < size; ++column) factors[column] = dropout.Factor(at, column);
  return factors;
}

Normalization::Normalization(const Row& row, double epsilon, bool rms, bool zero_centered)
    : x(row), epsilon(epsilon), rms(rms), zero_centered(zero_centered) {
  const auto width = static_cast<double>(std::max<size_t>(x.size(), 1));
  mean = rms ? 0 : Sum(x) / width;
  variance = Statistic(Sum((x - mean) * (x - mean)) / width);
}

Row Normalization::Normalized() const { return (x - mean) / std::sqrt(variance + epsilon); }

Row Normalization::Gain(const Tensor& scale) const {
  return scale && zero_centered ? Row(1.0 + Read(scale, {})) : Read(scale, {}, std::ssize(x), 1);
}

Row Normalization::Forward(const Tensor& scale, const Tensor& shift) const {
  return HandedOn(Normalized() * Gain(scale) + Read(shift, {}, std::ssize(x)));
}

Row Normalization::Backward(const Tensor& scale, const Row& grad_y, const Tensor& grad_scale,
                            const Tensor& grad_shift) const {
  const Row normalized = Normalized();
  Add(grad_scale, {}, grad_y * normalized);
  Add(grad_shift, {}, grad_y);
  const Row scaled = grad_y * Gain(scale);
  Row grad_x = scaled;
  if (!constant_statistics) {
    const auto width = static_cast<double>(x.size());
    grad_x -= normalized * Statistic(Sum(scaled * normalized) / width) +
              (rms ? 0 : Statistic(Sum(scaled) / width));
  }
  return HandedOn(grad_x / std::sqrt(variance + epsilon));
}

}  // namespace seqfuse::reference
