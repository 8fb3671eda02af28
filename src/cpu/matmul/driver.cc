// The loops around every microkernel: its choice, blocking, the split between threads and the
// epilogue.
#include "cpu/targets.h"
#include "platform/caches.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/driver.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/microkernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// In strips of a tile's height: the rows that share one packing of the right operand. Their sums
// are revisited for each block of depth, so they should stay in the last-level cache.
constexpr int64_t kBlockStrips = 256;
// The most rows of a left operand that are packed together: 6 cache lines at each depth, if it is
// transposed.
constexpr int64_t kGroupRows = 96;

// The preferred microkernel for operands whose values fit `values`.
HWY_INLINE const Microkernel* Choose(Precision precision, DType values) {
  for (const Microkernel* kernel : kMicrokernels) {
    const bool fits = kernel->values == values || kernel->values == DType::kFloat32;
    if (kernel->precision != precision || !fits) continue;
    if (kernel->has_features == nullptr || kernel->has_features()) return kernel;
  }
  Fail<ErrorCode::kUnimplemented>("no microkernel has this precision");
}

void ZeroUnlessAdding(const Product& product) {
  for (int64_t row = 0; !product.add && row < product.out.rows; ++row) {
    FillRow(product.out.At(row), product.out.columns);
  }
}

HWY_INLINE int64_t PackedDepth(const Microkernel& kernel, int64_t depth) {
  return kernel.depth_interleave == 1 ? depth : DivideUp(depth, kernel.depth_interleave);
}

HWY_INLINE Matrix PackedRight(const Microkernel& kernel, const Matrix& right, float* scratch) {
  const Matrix packed = Matrix::Panels(scratch, PackedDepth(kernel, right.rows), right.columns);
  kernel.pack_right(right, packed);
  return packed;
}

// It keeps the operand's order.
Matrix PackedLeft(const Microkernel& kernel, const Matrix& left, float* scratch) {
  const int64_t depth = PackedDepth(kernel, left.columns);
  const Matrix packed = left.column_stride == 1
                            ? ScratchMatrix(scratch, left.rows, depth)
                            : ScratchMatrix(scratch, depth, left.rows).Transposed();
  kernel.pack_left(left, packed);
  return packed;
}

void MultiplyTall(const Microkernel& kernel, const Product& product, float* left_scratch,
                  float* right_scratch, RowsFinished finished) {
  const bool interleaves = kernel.depth_interleave > 1;
  // A strip of a transposed left operand takes a cache line from each of kDepthBlock rows. Unless
  // they are an odd number of lines apart they share a few sets of the cache, so we bring them
  // close.
  const int64_t step = product.left.column_stride;
  const bool packs_left = interleaves || (step > 1 && step % 32 != 16);
  const bool packs_right = interleaves || !IsInFloat32Panels(product.right);
  const Range all = {0, product.out.rows};
  const int64_t group_rows = packs_left ? RoundDown(kGroupRows, kernel.tile_rows) : all.end;
  for (int64_t depth = 0; depth < product.right.rows; depth += kDepthBlock) {
    Product block = DepthBlock(product, depth);
    if (packs_right) block.right = PackedRight(kernel, block.right, right_scratch);
    const bool last = depth + kDepthBlock >= product.right.rows;
    for (int64_t first = 0; first < all.end; first += group_rows) {
      Product group = Block(block, all.From(first, group_rows), {0, block.out.columns});
      if (packs_left) group.left = PackedLeft(kernel, group.left, left_scratch);
      const auto shifted = [&](Range rows) { finished(rows + first); };
      kernel.multiply(group, last ? RowsFinished(shifted) : RowsFinished());
    }
  }
}

// For a slice of a packed weight that starts within a panel. Up to that panel's edge it is an
// ordinary matrix, with rows kPanelWidth apart.
HWY_NOINLINE void SplitAtPanelEdge(const Multiplier& multiply, const Team& team,
                                   const Product& product, Epilogue epilogue) {
  Matrix panels = product.right;
  const int64_t lane = std::exchange(panels.format.first_lane, 0);
  const int64_t edge = std::min(kPanelWidth - lane, panels.columns);
  const Range before = {0, edge}, after = {edge, panels.columns};
  Product part = product;
  part.right = {panels.At<void>(0, lane), panels.rows, edge, kPanelWidth, 1, panels.dtype};
  part.out = product.out.Columns(before);
  multiply(team, part, epilogue);
  if (after.empty()) return;
  part.right = panels.Columns(after + lane);
  part.out = product.out.Columns(after);
  multiply(team, part, [&](Range rows, Range columns) {
    if (epilogue) epilogue(rows, columns + edge);
  });
}

Product Upright(const Product& product) {
  if (product.out.column_stride == 1) return product;
  return {product.right.Transposed(), product.left.Transposed(), product.out.Transposed(),
          product.add, product.as_given};
}

// Into how many bands of rows a team cuts a product; each band is then cut into columns.
int ChooseRowBands(int members, int64_t rows, int64_t columns) {
  // Reading a column of the right operand costs as much as this many rows of arithmetic, and a row
  // of the left one as much as this many columns.
  constexpr int64_t kRightCost = 12, kLeftCost = 6;
  int best = 1;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int bands = 1; bands <= members; ++bands) {
    if (members % bands != 0) continue;
    const int64_t width = RoundUp(DivideUp(columns, members / bands), kPanelWidth);
    const int64_t cost = (DivideUp(rows, bands) + kRightCost) * (width + kLeftCost);
    if (cost < least) least = cost, best = bands;
  }
  return best;
}

}  // namespace

Multiplier::Multiplier(Context& context)
    : kernel_(Choose(context.precision(), DType::kFloat32)),
      as_given_kernel_(context.data() == DType::kFloat32
                           ? kernel_
                           : Choose(context.precision(), context.data())),
      column_block_(RoundDown(
          std::clamp<int64_t>(Caches().second_level / 2 / (4 * kDepthBlock), 128, kMostColumns),
          kernel_->tile_columns)),
      right_(context.Private<float>(kDepthBlock, column_block_)),
      left_(context.Private<float>(kDepthBlock, Pitch(kGroupRows))) {}

void Multiplier::operator()(int thread, const Product& given, Epilogue epilogue) const {
  const Product product = Upright(given);
  const Range all_rows = {0, product.out.rows};
  const Range all_columns = {0, product.out.columns};
  const int64_t depth = product.right.rows, block_rows = kBlockStrips * kernel_->tile_rows;
  const bool as_given = product.as_given && depth >= as_given_kernel_->least_depth;
  for (int64_t row = 0; row < all_rows.end; row += block_rows) {
    const Range rows = all_rows.From(row, block_rows);
    const Microkernel& kernel =
        as_given && rows.size() >= as_given_kernel_->least_rows ? *as_given_kernel_ : *kernel_;
    for (int64_t column = 0; column < all_columns.end; column += column_block_) {
      const Range columns = all_columns.From(column, column_block_);
      const Product block = Block(product, rows, columns);
      const auto finished = [&](Range strip) {
        if (epilogue) epilogue(strip + row, columns);
      };
      if (depth > 0 && rows.size() > kernel.short_rows) {
        MultiplyTall(kernel, block, left_[thread], right_[thread], finished);
      } else {
        depth > 0 ? kernel.multiply_short(block, right_[thread]) : ZeroUnlessAdding(block);
        finished({0, rows.size()});
      }
    }
  }
}

void Multiplier::operator()(const Team& team, const Product& given, Epilogue epilogue) const {
  if (given.right.format.first_lane > 0) return SplitAtPanelEdge(*this, team, given, epilogue);
  if (team.size() == 1) return (*this)(team.thread(), given, epilogue);
  const Product product = Upright(given);
  const int bands = ChooseRowBands(team.size(), product.out.rows, product.out.columns);
  const int across = team.size() / bands;
  const Range rows = Range{0, product.out.rows}.Part(team.index() / across, bands);
  const Range columns =
      Range{0, product.out.columns}.Part(team.index() % across, across, kPanelWidth);
  (*this)(team.thread(), Block(product, rows, columns), [&](Range in_rows, Range in_columns) {
    if (epilogue) epilogue(in_rows + rows.begin, in_columns + columns.begin);
  });
}

Matrix Multiplier::Packed(const Matrix& right, float* scratch) const {
  return PackedRight(*kernel_, right, scratch);
}

void Multiplier::InCache(const Product& product) const {
  if (product.left.columns <= kDepthBlock) return kernel_->multiply(product, {});
  for (int64_t depth = 0; depth < product.left.columns; depth += kDepthBlock) {
    kernel_->multiply(DepthBlock(product, depth), {});
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
