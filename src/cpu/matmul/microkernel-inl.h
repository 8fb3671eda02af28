// What the driver knows of a microkernel, and the list of them. A new instruction is a file that
// defines a record, and a row here.
#if defined(SEQFUSE_CPU_MICROKERNEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_MICROKERNEL_INL_H_
#undef SEQFUSE_CPU_MICROKERNEL_INL_H_
#else
#define SEQFUSE_CPU_MICROKERNEL_INL_H_
#endif

#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Called with some rows of `out` as soon as their sums are whole.
using RowsFinished = FunctionRef<void(Range rows)>;

struct Microkernel {
  // When it is chosen.
  Precision precision;  // Of the plans that it serves.
  DType values;         // Both operands' values must fit this dtype, whatever they are held in.
  bool (*has_features)() = nullptr;  // If it needs more of the CPU than the Highway target does.
  // A smaller product is left to the one that takes any float32 values.
  int64_t least_rows = 0, least_depth = 0;

  int64_t tile_rows, tile_columns;  // The sums that it holds in registers.
  int64_t depth_interleave;         // Steps of depth in each 32 bits of a packed operand.

  // The packers take a block of at most kDepthBlock depth. The driver shapes `packed`, with its
  // depth divided by the interleave, in scratch that would hold the block in float32.
  void (*pack_left)(const Matrix& left, const Matrix& packed);
  void (*pack_right)(const Matrix& right, const Matrix& packed);
  // One such block. With no interleave, its left operand may also be one that was not packed.
  void (*multiply)(const Product& block, RowsFinished finished);

  // Up to this many rows, it takes a product at full depth and with its operands as they are.
  int64_t short_rows = 0;
  void (*multiply_short)(const Product& product, float* scratch) = nullptr;
};

extern const Microkernel kBFloat16Dot, kFloat32Fma;

// In order of preference. Each precision ends in one that takes float32 values on any CPU.
inline constexpr std::array kMicrokernels = {
#if HWY_TARGET == HWY_AVX3
    &kBFloat16Dot,
#endif
    &kFloat32Fma,
};

HWY_INLINE Product DepthBlock(const Product& product, int64_t first) {
  const Range depths = Range{0, product.left.columns}.From(first, kDepthBlock);
  return {product.left.Columns(depths), product.right.Rows(depths), product.out,
          product.add || first > 0};
}

HWY_INLINE Product Block(const Product& product, Range rows, Range columns) {
  return {product.left.Rows(rows), product.right.Columns(columns), product.out.Block(rows, columns),
          product.add, product.as_given};
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
