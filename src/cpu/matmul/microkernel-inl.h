// What the driver knows of a microkernel, and the list of them. A new instruction is a file that
// defines a record, and a row here.
#if defined(SEQFUSE_CPU_MICROKERNEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_MICROKERNEL_INL_H_
#undef SEQFUSE_CPU_MICROKERNEL_INL_H_
#else
#define SEQFUSE_CPU_MICROKERNEL_INL_H_
#endif

#include "cpu/matmul/matmul-inl.h"
#include "platform/instruction_sets.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Called with some rows of `out` as soon as their sums are whole.
using RowsFinished = FunctionRef<void(Range rows)>;

// The sums that a microkernel keeps in registers.
struct TileShape {
  int64_t rows;  // They divide kWholeTiles.
  int64_t columns;
};

struct Microkernel {
  // Of its right operand. That format's traits give the left one's, and the steps of depth that it
  // sums before it adds to `out`.
  Layout layout;
  DotProducts needs = kNoDots;  // Of the CPU, beyond the Highway target.
  TileShape tile;

  // Readies this thread before each product, as AMX's tiles need. Other libraries may have used the
  // thread since the last one. Null if there is nothing to do.
  void (*set_up)() = nullptr;

  // A row of the left operand takes as long to pack and read as this many columns of arithmetic.
  int64_t left_cost = 6;
  bool packs_bfloat16 = false;  // Whether the left operand may have that dtype too.
  // `packed` has the left operand's order, and its depth in words. It is to meet `right`.
  void (*pack_left)(const Matrix& left, const Matrix& right, const Matrix& packed);
  // Of floats, or if the microkernel takes only packed weights, of one that is coded.
  void (*pack_right)(const Matrix& right, const Matrix& packed) = nullptr;

  // One run of depth, with both operands packed. A float32 left one may also be where it lies.
  void (*multiply)(const Product& block, RowsFinished finished);
  // Up to kShortRows rows at full depth, InWords(). In float32 it takes any right operand, and in
  // int8 a coded one too.
  void (*multiply_short)(const Product& product, float* scratch);
};

extern const Microkernel kBFloat16Pairs, kInt8Dot, kInt8Madd, kInt8Portable;

// Each format's, in order of preference. Without one, a format that widens is multiplied in
// float32.
inline constexpr std::array kMicrokernels = {
    &kFloat32Fma,
#if HWY_TARGET == HWY_AVX3
    &kBFloat16Pairs,
#endif
#if HWY_TARGET != HWY_SSE4
    &kInt8Dot,
#endif
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
    &kInt8Madd,
#else
    &kInt8Portable,
#endif
};

// The pack_left of int8. An instruction that multiplies unsigned bytes by signed ones gets the
// integers plus 128.
void QuantizeRows(const Matrix& left, const Matrix& right, const Matrix& packed);
void QuantizeRowsUnsigned(const Matrix& left, const Matrix& right, const Matrix& packed);
// Its pack_right: one run of octets as quads.
void ExpandOctets(const Matrix& right, const Matrix& quads);
// Whether QuantizeRows gives the same for both right operands.
bool QuantizesAlike(const Matrix& one, const Matrix& other);

// Some of a product's depth, from the start of a run.
HWY_INLINE Product DepthBlock(const Product& product, int64_t first, int64_t most = kDepthBlock) {
  const Range depths = Range{0, product.right.rows}.From(first, most);
  Range entries = depths;
  if (product.left.narrowed()) {
    const Layout layout = product.left.narrowed_to;
    entries = {PanelLines(layout, depths.begin), PanelLines(layout, depths.end)};
  }
  return {product.left.Columns(entries), product.right.Rows(depths), product.out,
          product.add || first > 0};
}

HWY_INLINE Product Block(const Product& product, Range rows, Range columns) {
  return {product.left.Rows(rows), product.right.Columns(columns), product.out.Block(rows, columns),
          product.add, product.exact};
}

// To a microkernel, packed operands look like float32 ones whose steps of depth are words.
HWY_INLINE Product InWords(Product product) {
  if (!product.right.holds_words() || product.right.coded()) return product;
  product.right.rows = PanelLines(product.right.format.layout, product.right.rows);
  product.left.narrowed_to = Layout::kStrided;
  product.right.format = kExactPanels;
  return product;
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
