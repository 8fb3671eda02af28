// The microkernel that every CPU has: multiply-adds in float32, of operands widened as they load.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/float32_fma.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/stream-inl.h"
#include "cpu/matmul/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

struct Fma : InstructionDefaults {
  // Its tile for weights that come from far away is narrow and tall: 12 rows on AVX-512.
  static constexpr int64_t kStreamColumns = std::max(kPanelWidth, 2 * kLanes);

  static HWY_INLINE Vec MulAdd(Vec left, Vec right, Vec sums) {
    return hn::MulAdd(left, right, sums);
  }
};

// For a right operand that is stored by columns, as an [out, in] weight is: it is transposed in
// registers on its way to the tile. The columns come in whole panels, at least four deep.
template <class T, int kRows>
HWY_NOINLINE HWY_FLATTEN void MultiplyStripTransposing(const Product& product) {
  constexpr int kVectors = kRows <= 2 && kLanes < kPanelWidth ? 2 : 1;
  const Matrix& left = product.left;
  const Matrix& right = product.right;
  const Matrix& out = product.out;
  const int64_t depth = left.columns, left_stride = left.row_stride, left_step = left.column_stride;
  const int64_t stride = right.column_stride;
  const float* a = static_cast<const float*>(left.data);
  for (int64_t column = 0; column < out.columns; column += kVectors * kLanes) {
    const T* b = static_cast<const T*>(right.data) + column * stride;
    Tile<Fma, kRows, kVectors> tile;
    // Transposes the four elements from k on, and takes the steps from `first` among them.
    const auto take_four = [&](int64_t k, int64_t first) {
      Vec steps[kVectors][4];
      for (int vector = 0; vector < kVectors; ++vector) {
        LoadTransposed(b + vector * kLanes * stride + k, stride, steps[vector]);
      }
#pragma GCC unroll 4
      for (int step = 0; step < 4; ++step) {
        if (step < first) continue;
        tile.Step(a + (k + step) * left_step, left_stride,
                  [&](int vector) { return steps[vector][step]; });
      }
    };
    for (int64_t k = 0; k + 4 <= depth; k += 4) take_four(k, 0);
    if (depth % 4 != 0) take_four(depth - 4, 4 - depth % 4);
    tile.Write(static_cast<float*>(out.data) + column, out.row_stride, kVectors * kLanes,
               product.add);
  }
}

namespace {

// One block of depth, with no packing.
void MultiplyFewRows(const Product& product) {
  WithFloatType(product.right.dtype, [&]<class T>(T) {
    WithRowCount<kFewRows>(product.out.rows, [&](auto count) {
      if (product.right.packed()) {
        MultiplyStrip<Fma, T, true, count.value>(product);
      } else if (product.right.column_stride == 1) {
        MultiplyStrip<Fma, T, false, count.value>(product);
      } else {
        MultiplyStripTransposing<T, count.value>(product);
      }
    });
  });
}

// A short product is limited by how fast the right operand arrives. It goes through a few columns
// at a time, to their full depth, so that the operand is read in long runs and used from the
// first-level cache.
void MultiplyShort(const Product& product, float* scratch) {
  const Matrix& right = product.right;
  const bool few = product.out.rows <= kFewRows;
  // A small recurrent step, for which the loops below would take as long as the arithmetic.
  if (few && right.packed() && right.rows <= kDepthBlock) return MultiplyFewRows(product);
  const bool by_rows = right.column_stride == 1 && !right.packed();
  const int64_t shallow = kDepthBlock / std::min(right.rows, kDepthBlock);
  const int64_t width = by_rows || (few && right.packed()) ? right.columns
                        : few                              ? shallow * kPanelWidth
                                                           : shallow * kTileColumns<Fma>;
  const bool transposes = !right.packed() && !by_rows;
  const int64_t readable = transposes ? RoundDown(right.columns, kPanelWidth) : right.columns;
  int64_t column = 0;
  if (right.packed() && right.rows >= kDepthBlock && product.left.column_stride == 1) {
    WithFloatType(right.dtype, [&]<class T>(T) { column = MultiplyStreaming<Fma, T>(product); });
  }
  while (column < right.columns) {
    const bool direct = few && column < readable;
    const Range columns = Range{0, direct ? readable : right.columns}.From(column, width);
    const Product narrow = Block(product, {0, product.out.rows}, columns);
    for (int64_t depth = 0; depth < right.rows; depth += kDepthBlock) {
      Product block = DepthBlock(narrow, depth);
      if (direct && (!transposes || block.right.rows >= 4)) {
        MultiplyFewRows(block);
      } else {
        if (!right.packed()) {
          const Matrix panels = Matrix::Panels(scratch, block.right.rows, block.right.columns);
          Pack(std::exchange(block.right, panels), panels);
        }
        WithFloatType(block.right.dtype, [&]<class T>(T) { MultiplyStrips<Fma, T>(block, {}); });
      }
    }
    column = columns.end;
  }
}

// The driver packs only a left operand that is transposed.
void PackLeft(const Matrix& left, const Matrix& /*right*/, const Matrix& packed) {
  const Matrix from = left.Transposed(), to = packed.Transposed();
  for (int64_t depth = 0; depth < from.rows; ++depth) {
    PrefetchRow(from.At(depth + 8), from.columns);
    CopyRow(from.At(depth), to.At(depth), from.columns);
  }
}

}  // namespace

constinit const Microkernel kFloat32Fma = {.layout = Layout::kPanels,
                                           .tile = TileOf<Fma>(),
                                           .pack_left = PackLeft,
                                           .pack_right = Pack,
                                           .multiply = MultiplyStrips<Fma>,
                                           .multiply_short = MultiplyShort};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
