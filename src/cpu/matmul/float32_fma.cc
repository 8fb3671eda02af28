// The microkernel that every CPU has: multiply-adds in float32, of operands widened as they load.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/float32_fma.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/tile-inl.h"
#include "cpu/matmul/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

struct Fma {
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

// A tile for weights that come from far away is narrow and tall: 12 rows by 2 vectors on AVX-512.
inline constexpr int64_t kStreamColumns = std::max(kPanelWidth, 2 * kLanes);
inline constexpr int kStreamVectors = kStreamColumns / kLanes;
inline constexpr int kStreamRows = kRegisters * 3 / 4 / kStreamVectors;

// One such tile's work on a piece of the depth.
template <class T>
struct StreamPiece {
  const float* left;
  int64_t left_stride;
  const T* right;
  int64_t panel_stride;
  int64_t depth;
  const float* carried;  // The sums of the pieces before this one, or null.
  float* out;
  int64_t out_stride;
  bool add;
  // What is fetched meanwhile, in elements from `right`: `pace` a step, from `ahead` on. At `end`
  // the tile's panels are over, and those of the next tile start `gap` further on.
  int64_t ahead, pace, end, gap;
};

template <class T, int kRows>
HWY_NOINLINE HWY_FLATTEN void MultiplyPiece(const StreamPiece<T>& piece) {
  using Sums = Tile<Fma, kRows, kStreamVectors>;
  Sums tile = piece.carried ? Sums(piece.carried) : Sums();
  const int64_t left_stride = piece.left_stride, panel_stride = piece.panel_stride;
  const int64_t pace = piece.pace;
  const float* a = piece.left;
  const T* b = piece.right;
  const T* ahead = b + piece.ahead;
  int64_t steps = std::clamp<int64_t>(DivideUp(piece.end - piece.ahead, pace), 0, piece.depth);
#pragma GCC unroll 1
  for (int leg = 0; leg < 2; ++leg, ahead += piece.gap, steps = piece.depth - steps) {
#pragma GCC unroll 2
    for (int64_t step = steps; step > 0; --step, ++a, b += kPanelWidth, ahead += pace) {
      for (int panel = 0; panel < kStreamColumns / kPanelWidth; ++panel)
        __builtin_prefetch(ahead + panel * panel_stride);
      tile.Step(a, left_stride,
                [&](int vector) { return LoadFromPanels(b, panel_stride, vector); });
    }
  }
  tile.Write(piece.out, piece.out_stride, kStreamColumns, piece.add);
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

// For a short product's packed weights, whose columns are whole tiles. All the rows use one piece
// of 16 KB while they fetch the next, so that both fit in the first-level cache. On Zen 5, weights
// that are fetched further ahead, or only as far as the second level, take 1.3 times as long to
// arrive.
template <class T>
void MultiplyStreaming(const Product& product) {
  constexpr int64_t kPiece = std::min<int64_t>(kDepthBlock, 16384 / (kStreamColumns * sizeof(T)));
  const Matrix &left = product.left, &right = product.right, &out = product.out;
  const Range depths = {0, right.rows};
  const int64_t strips = DivideUp(out.rows, kStreamRows), height = DivideUp(out.rows, strips);
  HWY_ALIGN float carried[kShortRows][kStreamColumns];
  StreamPiece<T> piece = {
      .left_stride = left.row_stride,
      .panel_stride = right.panel_stride,
      .pace = DivideUp(kPanelWidth, strips),
      .gap = kStreamColumns / kPanelWidth * right.panel_stride - depths.end * kPanelWidth};
  for (int64_t column = 0; column < out.columns; column += kStreamColumns) {
    for (int64_t first = 0; first < depths.end; first += kPiece) {
      const Range some = depths.From(first, kPiece);
      const bool ends_run = some.end % kDepthBlock == 0 || some.end == depths.end;
      piece.right = right.At<T>(first, column);
      piece.depth = some.size();
      piece.out_stride = ends_run ? out.row_stride : kStreamColumns;
      piece.add = ends_run && (product.add || first >= kDepthBlock);
      piece.ahead = kPiece * kPanelWidth;
      piece.end = (depths.end - first) * kPanelWidth;
      for (int64_t row = 0; row < out.rows; row += height) {
        piece.left = left.At(row, first);
        piece.carried = first % kDepthBlock != 0 ? carried[row] : nullptr;
        piece.out = ends_run ? out.At(row, column) : carried[row];
        WithRowCount<kStreamRows>(std::min(height, out.rows - row),
                                  [&](auto count) { MultiplyPiece<T, count.value>(piece); });
        piece.ahead += piece.pace * piece.depth;
      }
    }
  }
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
                                                           : shallow * kTileColumns;
  const bool transposes = !right.packed() && !by_rows;
  const int64_t readable = transposes ? RoundDown(right.columns, kPanelWidth) : right.columns;
  int64_t column = 0;
  if (!few && right.packed() && right.rows >= kDepthBlock && product.left.column_stride == 1) {
    column = RoundDown(right.columns, kStreamColumns);
    WithFloatType(right.dtype, [&]<class T>(T) {
      MultiplyStreaming<T>(Block(product, {0, product.out.rows}, {0, column}));
    });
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
void PackLeft(const Matrix& left, const Matrix& packed) {
  const Matrix from = left.Transposed(), to = packed.Transposed();
  for (int64_t depth = 0; depth < from.rows; ++depth) {
    PrefetchRow(from.At(depth + 8), from.columns);
    CopyRow(from.At(depth), to.At(depth), from.columns);
  }
}

}  // namespace

constinit const Microkernel kFloat32Fma = {.precision = Precision::kExact,
                                           .values = DType::kFloat32,
                                           .tile_rows = kTileRows,
                                           .tile_columns = kTileColumns,
                                           .depth_interleave = 1,
                                           .pack_left = PackLeft,
                                           .pack_right = Pack,
                                           .multiply = MultiplyStrips<Fma>,
                                           .short_rows = kShortRows,
                                           .multiply_short = MultiplyShort};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
