// What every kind of cell does with its biases and its products' norms.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/cell.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/cell-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

Cell::Cell(const CellShape& shape, const RecurrentTensors& t, int64_t unit, float* scratch)
    : shape(shape),
      biases(scratch),
      normed(biases + ScratchSize(shape) / 3),
      spare(normed + ScratchSize(shape) / 3) {
  const int64_t gates = shape.gates();
  FillRow(biases, gates + shape.apart_biases);
  const auto add = [&](const TensorList& list, int64_t apart) {
    const Tensor& term = Entry(list, unit);
    if (!term) return;
    AddRow(term.pointer<float>(), biases, gates - apart);
    AddRow(term.pointer<float>() + gates - apart, biases + gates, apart);
  };
  add(t.bias_ih, 0);
  add(t.bias_hh, shape.apart_biases);
  add(t.gate_norm_shift, 0);
  add(t.recurrent_norm_shift, shape.apart_biases);
}

ProductNorm::ProductNorm(const Tensor& scale, int64_t scale_sums, Range gates, double epsilon)
    : norm_(gates.size(), epsilon, false, scale ? scale.pointer<float>() + gates.begin : nullptr),
      scale_sums_(scale_sums + gates.begin) {}

void ProductNorm::Forward(const float* product, float* result, const float* added) {
  norm_.shift = added;
  moments_ = norm_.Measure(product);
  norm_.Forward(product, moments_, result);
}

void ProductNorm::Backward(const float* product, const float* grad_result, float* grad_product,
                           float* sums) const {
  norm_.Backward(product, moments_, grad_result, {grad_product, sums + scale_sums_});
}

GateNorms::GateNorms(const CellShape& shape, const RecurrentTensors& t, int64_t unit,
                     double epsilon)
    : first_(Entry(t.gate_norm_scale, unit), SumColumns(shape).gate_scale, shape.input_gates,
             epsilon),
      second_(Entry(t.recurrent_norm_scale, unit), SumColumns(shape).recurrent_scale,
              shape.input_gates, epsilon),
      second_column_(shape.recurrent_gates.begin) {}

void GateNorms::Forward(const float* products, float* gates) {
  first_.Forward(products, gates);
  if (second_column_ > 0) second_.Forward(products + second_column_, gates, gates);
}

void GateNorms::Backward(const float* products, const float* grad_gates, float* grad_products,
                         float* sums) const {
  first_.Backward(products, grad_gates, grad_products, sums);
  if (second_column_ == 0) return;
  second_.Backward(products + second_column_, grad_gates, grad_products + second_column_, sums);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
