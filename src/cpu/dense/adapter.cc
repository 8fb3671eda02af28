#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/adapter.cc"
#include <hwy/foreach_target.h>

#include "cpu/dense/adapter-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// What is dropped passes through a piece of scratch that is one run long either way, so that sums
// over its rows and over its columns split where one long product's would.
constexpr int64_t kPiece = kDepthBlock;

Window Part(const Window& all, Range rows, Range columns) {
  return {all.values.Block(rows, columns), all.first_row + rows.begin,
          all.first_column + columns.begin};
}
Window RowsOf(const Team& team, const Window& all) {
  return Part(all, team.Share(all.values.rows), {0, all.values.columns});
}
Window ColumnsOf(const Team& team, const Window& all) {
  return Part(all, {0, all.values.rows}, team.Share(all.values.columns, kPanelWidth));
}

// An empty window is one piece, so that its sums are written.
void ForEachPiece(const Window& all, FunctionRef<void(const Window&)> body) {
  const Range rows = {0, all.values.rows}, columns = {0, all.values.columns};
  for (int64_t row = 0; row < std::max<int64_t>(rows.end, 1); row += kPiece) {
    for (int64_t column = 0; column < std::max<int64_t>(columns.end, 1); column += kPiece)
      body(Part(all, rows.From(row, kPiece), columns.From(column, kPiece)));
  }
}

void Drop(const Dropout& dropout, const Window& place, const Matrix& from, const Matrix& to) {
  for (int64_t row = 0; row < to.rows; ++row)
    DropRow(dropout, {place.first_row + row}, place.columns(), from.At(row), to.At(row));
}

}  // namespace

LowRank::LowRank(Context& context, const Adapter& adapter, const Multiplier& multiply, int64_t rows,
                 bool backward)
    : adapter_(adapter),
      multiply_(multiply),
      low_(SharedMatrix(context, adapter ? rows : 0, adapter.rank())),
      grad_low_(SharedMatrix(context, backward ? low_.rows : 0, adapter.rank())),
      piece_(context, adapter ? kPiece : 0, kPiece) {}

void LowRank::ForEachDropped(int thread, const Window& x,
                             FunctionRef<void(const Window&)> body) const {
  if (!adapter_.dropout.active()) return body(x);
  ForEachPiece(x, [&](const Window& piece) {
    const Matrix dropped = piece_[thread].Block({0, piece.values.rows}, {0, piece.values.columns});
    Drop(adapter_.dropout, piece, piece.values, dropped);
    body({dropped, piece.first_row, piece.first_column});
  });
}

// sums = scale * left · right, of which this window is some of the depth.
void LowRank::SumOverColumns(int thread, const Window& left, const Matrix& right,
                             const Matrix& sums) const {
  const Matrix out = sums.Rows(left.rows());
  multiply_(thread, {left.values, right.Rows(left.columns()), out, left.first_column > 0, true});
  const Vec scale = Splat(static_cast<float>(adapter_.scale));
  for (int64_t i = 0; left.columns().end == right.rows && i < out.rows; ++i) {
    float* row = out.At(i);
    ForEachVector(out.columns, [=](auto at) { at.Store(row, at.Load(row) * scale); });
  }
}

void LowRank::Down(const Team& team, const Window& x) const {
  if (!adapter_) return;
  ForEachDropped(team.thread(), RowsOf(team, x), [&](const Window& piece) {
    SumOverColumns(team.thread(), piece, Matrix::Of(adapter_.a).Transposed(), low_);
  });
}

void LowRank::Up(const Team& team, const Window& y, bool add) const {
  if (!adapter_) return;
  const Window mine = RowsOf(team, y);
  const Matrix b = Matrix::Of(adapter_.b).Rows(y.columns());
  multiply_(team.thread(), {low_.Rows(mine.rows()), b.Transposed(), mine.values, add, true});
}

void LowRank::BackThroughUp(const Team& team, const Window& grad_y) const {
  if (adapter_)
    SumOverColumns(team.thread(), RowsOf(team, grad_y), Matrix::Of(adapter_.b), grad_low_);
}

void LowRank::BackThroughDown(const Team& team, const Window& grad_x, bool add) const {
  if (!adapter_) return;
  const auto multiply = [&](const Window& place, const Matrix& out, bool adds) {
    const Matrix a = Matrix::Of(adapter_.a).Columns(place.columns());
    multiply_(team.thread(), {grad_low_.Rows(place.rows()), a, out, adds, true});
  };
  const Window mine = RowsOf(team, grad_x);
  if (!adapter_.dropout.active()) return multiply(mine, mine.values, add);
  ForEachPiece(mine, [&](const Window& piece) {
    const Matrix& out = piece.values;
    const Matrix term = piece_[team.thread()].Block({0, out.rows}, {0, out.columns});
    multiply(piece, term, false);
    Drop(adapter_.dropout, piece, term, add ? term : out);
    for (int64_t row = 0; add && row < out.rows; ++row)
      AddRow(term.At(row), out.At(row), out.columns);
  });
}

void LowRank::GradientOfA(const Team& team, const Window& x, const Tensor& grad_a) const {
  if (!grad_a) return;
  ForEachDropped(team.thread(), ColumnsOf(team, x), [&](const Window& piece) {
    multiply_(team.thread(), {grad_low_.Rows(piece.rows()).Transposed(), piece.values,
                              Matrix::Of(grad_a).Columns(piece.columns()),
                              grad_a.accumulate || piece.first_row > 0, true});
  });
}

// It is found as its transpose, whose rows are long enough for a tile.
void LowRank::GradientOfB(const Team& team, const Window& grad_y, const Tensor& grad_b) const {
  if (!grad_b) return;
  ForEachPiece(ColumnsOf(team, grad_y), [&](const Window& piece) {
    for (int64_t first = 0; first < adapter_.rank(); first += kPiece) {
      const Range ranks = Range{0, adapter_.rank()}.From(first, kPiece);
      const Matrix out = Matrix::Of(grad_b).Block(piece.columns(), ranks);
      const Matrix turned = piece_[team.thread()].Block({0, out.columns}, {0, out.rows});
      multiply_(team.thread(),
                {low_.Block(piece.rows(), ranks).Transposed(), piece.values, turned, false, true});
      for (int64_t row = 0; row < out.rows; ++row) {
        float* to = out.At(row);
        for (int64_t i = 0; i < out.columns; ++i)
          to[i] = *turned.At(i, row) + (piece.first_row > 0 ? to[i] : 0);
      }
    }
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
