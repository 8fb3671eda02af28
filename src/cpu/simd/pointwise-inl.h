// Activations and dropout on rows of floats: what the matrix kernel's epilogues are made of.
#if defined(SEQFUSE_CPU_POINTWISE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_POINTWISE_INL_H_
#undef SEQFUSE_CPU_POINTWISE_INL_H_
#else
#define SEQFUSE_CPU_POINTWISE_INL_H_
#endif

#include "base/dropout.h"
#include "cpu/simd/simd-inl.h"
#include "seqfuse/options.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// In each of these a row may be written over the one it is computed from.

// row = activation(row + bias), with row + bias also stored in `saved`. Both may be null.
// Below exact precision, GELU is RoughGelu().
void ActivateRow(Activation activation, Precision precision, float* row, const float* bias,
                 float* saved, int64_t size);

// value = activation(x), slope = its derivative.
void DifferentiateRow(Activation activation, const float* x, float* value, float* slope,
                      int64_t size);

// to = from * the factors of these columns of a mask's row. A null `from` stands for ones.
void DropRow(const Dropout& dropout, MaskRow row, Range columns, const float* from, float* to);

HWY_INLINE void MultiplyRows(const float* a, const float* b, float* product, int64_t size) {
  ForEachVector(size, [=](auto at) { at.Store(product, at.Load(a) * at.Load(b)); });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
