// The loops around the tile kernel: blocking, packing and the split between threads.
#include "cpu/targets.h"
#include "platform/caches.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/matmul.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/matmul-inl.h"
#include "cpu/matmul/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// Rows that share one packing of the right operand. Their sums are revisited for each block of
// depth, so they should stay in the last-level cache.
constexpr int64_t kRowBlock = 256 * kTileRows;
// Rows of a transposed left operand that are copied together: 6 cache lines from each of its rows.
constexpr int64_t kRowGroup = 16 * kTileRows;
// With fewer rows or less depth, pairing the operands costs more than the dot product saves.
constexpr int64_t kRowsWorthPairing = 8 * kTileRows;
constexpr int64_t kDepthWorthPairing = 96;

// Calls body(r), where r.value is `rows`, which is from 1 to kMost, as a constant.
template <int kMost, class Body>
HWY_INLINE void WithRowCount(int64_t rows, const Body& body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return WithRowCount<kMost - 1>(rows, body);
  }
  body(std::integral_constant<int, kMost>());
}

template <class T>
void PackRows(const Matrix& source, const Matrix& panels) {
  // A few rows at a time, so that neither side is walked a single cache line at a time.
  constexpr int64_t kRowsAtOnce = 8;
  const int64_t whole = source.packed ? source.columns : RoundDown(source.columns, kPanelWidth);
  const int64_t stride = source.row_stride;
  const int64_t step = source.packed ? source.rows : kRowsAtOnce;
  for (int64_t first = 0; first < source.rows; first += step) {
    const int64_t count = std::min(step, source.rows - first);
    for (int64_t column = 0; column < source.columns; column += kPanelWidth) {
      const T* from = source.At<T>(first, column);
      float* to = panels.At(first, column);
      for (int64_t row = 0; row < count; ++row, from += stride, to += kPanelWidth) {
        if (column < whole) {
          __builtin_prefetch(from + kRowsAtOnce * stride, 0, 2);
          for (int64_t lane = 0; lane < kPanelWidth; lane += kLanes)
            Store(to + lane, Load(from + lane));
        } else {
          FillRow(to, kPanelWidth);
          CopyRow(from, to, source.columns - whole);
        }
      }
    }
  }
}

template <class T>
void PackColumns(const Matrix& source, const Matrix& panels) {
  const int64_t stride = source.column_stride;
  for (int64_t column = 0; column < RoundUp(source.columns, kPanelWidth); column += kLanes) {
    const T* from = source.At<T>(0, column);
    float* to = panels.At(0, column);
    const int64_t lanes = std::min(kLanes, source.columns - column);
    int64_t row = 0;
    for (const int64_t rows = lanes == kLanes ? source.rows : 0; row + 4 <= rows; row += 4) {
      // Every four turns use up a line of each row, and fetch one of each of the next rows.
      for (int64_t i = 0; i < kLanes / 4; ++i)
        __builtin_prefetch(from + (kLanes + row / 4 % 4 * (kLanes / 4) + i) * stride + row, 0, 2);
      Vec steps[4];
      LoadTransposed(from + row, stride, steps);
      for (int step = 0; step < 4; ++step) Store(to + (row + step) * kPanelWidth, steps[step]);
    }
    for (; row < source.rows; ++row) {
      Store(to + row * kPanelWidth, Zero());
      for (int64_t lane = 0; lane < lanes; ++lane) {
        to[row * kPanelWidth + lane] = Convert<float>(from[lane * stride + row]);
      }
    }
  }
}

// One block of depth against panels. The last strips share their rows evenly, so that 16
// rows are 6 + 5 + 5 and none is too short to keep the multiply-add units busy.
template <class T = float>
void MultiplyStrips(const Product& product, FunctionRef<void(Range)> finished = {}) {
  Product strip = product;
  const int64_t rows = product.out.rows;
  for (int64_t row = 0, left_over = DivideUp(rows, kTileRows); row < rows; --left_over) {
    const bool whole = left_over > 4 || rows - row == left_over * kTileRows;
    const int64_t height = whole ? kTileRows : DivideUp(rows - row, left_over);
    strip.left.data = static_cast<float*>(product.left.data) + row * product.left.row_stride;
    strip.out.data = static_cast<float*>(product.out.data) + row * product.out.row_stride;
    WithRowCount<kTileRows>(height,
                            [&](auto count) { MultiplyStrip<T, true, count.value>(strip); });
    if (finished) finished({row, row + height});
    row += height;
  }
}

// One block of depth, with no packing.
void MultiplyFewRows(const Product& product) {
  WithFloatType(product.right.dtype, [&]<class T>(T) {
    WithRowCount<kFewRows>(product.out.rows, [&](auto count) {
      if (product.right.packed) {
        MultiplyStrip<T, true, count.value>(product);
      } else if (product.right.column_stride == 1) {
        MultiplyStrip<T, false, count.value>(product);
      } else {
        MultiplyStripTransposing<T, count.value>(product);
      }
    });
  });
}

HWY_INLINE Product DepthBlock(const Product& product, int64_t first) {
  const Range depths = Range{0, product.left.columns}.From(first, kDepthBlock);
  return {product.left.Columns(depths), product.right.Rows(depths), product.out,
          product.add || first > 0};
}

HWY_INLINE Product Block(const Product& product, Range rows, Range columns) {
  return {product.left.Rows(rows), product.right.Columns(columns), product.out.Block(rows, columns),
          product.add, product.as_given};
}

void ZeroUnlessAdding(const Product& product) {
  for (int64_t row = 0; !product.add && row < product.out.rows; ++row) {
    FillRow(product.out.At(row), product.out.columns);
  }
}

Matrix InPanels(const Matrix& right, float* scratch) {
  if (right.packed && right.dtype == DType::kFloat32) return right;
  const Matrix panels = Matrix::Panels(scratch, right.rows, right.columns);
  Pack(right, panels);
  return panels;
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
  const bool by_rows = right.column_stride == 1 && !right.packed;
  constexpr int64_t kTileColumns = std::max(kPanelWidth, TileVectors(kTileRows) * kLanes);
  const int64_t shallow = kDepthBlock / std::min(right.rows, kDepthBlock);
  const int64_t width = by_rows || (few && right.packed) ? right.columns
                        : few                            ? shallow * kPanelWidth
                                                         : shallow * kTileColumns;
  const bool transposes = !right.packed && !by_rows;
  const int64_t readable = transposes ? RoundDown(right.columns, kPanelWidth) : right.columns;
  int64_t column = 0;
  if (!few && right.packed && right.rows >= kDepthBlock && product.left.column_stride == 1) {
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
        if (!right.packed) block.right = InPanels(block.right, scratch);
        WithFloatType(block.right.dtype, [&]<class T>(T) { MultiplyStrips<T>(block); });
      }
    }
    column = columns.end;
  }
}

// A strip of a transposed left operand takes a cache line from each of kDepthBlock rows. Far-apart
// rows tend to share a few sets of the cache, so we copy a group of strips to where they are close.
Matrix Gathered(const Matrix left, float* scratch) {
  const Matrix copy = ScratchMatrix(scratch, left.columns, left.rows);
  for (int64_t depth = 0; depth < left.columns; ++depth) {
    PrefetchRow(left.At(0, depth + 8), left.rows);
    CopyRow(left.At(0, depth), copy.At(depth), left.rows);
  }
  return copy.Transposed();
}

template <class T>
void MultiplyTall(const Product& product, float* right_scratch, float* left_scratch,
                  FunctionRef<void(Range)> finished) {
  const Range all = {0, product.out.rows};
  // Rows that are an odd number of cache lines apart spread over all the sets as they are.
  const int64_t step = product.left.column_stride;
  constexpr bool kPairs = std::is_same_v<T, Pair>;
  const bool gathers = kPairs || (step > 1 && step % 32 != 16);
  for (int64_t depth = 0; depth < product.right.rows; depth += kDepthBlock) {
    Product block = DepthBlock(product, depth);
    block.right = InPanels(block.right, right_scratch);
    if (kPairs) block.right = PairedRight(block.right, right_scratch);
    const bool last = finished && depth + kDepthBlock >= product.right.rows;
    for (int64_t first = 0; first < all.end; first += gathers ? kRowGroup : all.end) {
      Product group =
          Block(block, gathers ? all.From(first, kRowGroup) : all, {0, block.out.columns});
      if (gathers) group.left = (kPairs ? PairedLeft : Gathered)(group.left, left_scratch);
      const auto shifted = [&](Range rows) { finished(rows + first); };
      MultiplyStrips<T>(group,
                        last ? FunctionRef<void(Range)>(shifted) : FunctionRef<void(Range)>());
    }
  }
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

constexpr int64_t kSummedColumns = 512;

// Adds up eight rows at a time, then eight such sums, and so on. One running sum over hundreds of
// rows would have more than twice the error.
void AddRowsInTree(const Matrix matrix, float* total) {
  constexpr int64_t kBranches = 8;
  if (matrix.rows <= kBranches) {
    ForEachVector(matrix.columns, [=, top = matrix.At(0)](auto at) {
      Vec sum = Zero();
      for (int64_t row = 0; row < matrix.rows; ++row) sum += at.Load(top + row * matrix.row_stride);
      at.Store(total, at.Load(total) + sum);
    });
    return;
  }
  int64_t branch = kBranches;
  while (branch * kBranches < matrix.rows) branch *= kBranches;
  float sum[kSummedColumns];
  FillRow(sum, matrix.columns);
  for (int64_t first = 0; first < matrix.rows; first += branch) {
    AddRowsInTree(matrix.Rows(Range{0, matrix.rows}.From(first, branch)), sum);
  }
  AddRow(sum, total, matrix.columns);
}

}  // namespace

void Pack(const Matrix& source, const Matrix& panels) {
  WithFloatType(source.dtype, [&]<class T>(T) {
    source.column_stride == 1 ? PackRows<T>(source, panels) : PackColumns<T>(source, panels);
  });
}

void Pack(const Team& team, const Matrix& source, const Matrix& panels) {
  const Range columns = team.Share(source.columns, kPanelWidth);
  if (!columns.empty()) Pack(source.Columns(columns), panels.Columns(columns));
}

void MultiplyPanels(const Product& product) {
  if (product.left.columns <= kDepthBlock) return MultiplyStrips(product);
  for (int64_t depth = 0; depth < product.left.columns; depth += kDepthBlock) {
    MultiplyStrips(DepthBlock(product, depth));
  }
}

Multiplier::Multiplier(Context& context)
    : may_pair_(context.data() == DType::kBFloat16 && PairsPay()),
      column_block_(std::clamp<int64_t>(
          RoundDown(Caches().second_level / 2 / (4 * kDepthBlock), 64), 128, kMostColumns)),
      right_(context.Private<float>(kDepthBlock, column_block_)),
      left_(context.Private<float>(kDepthBlock, Pitch(kRowGroup))) {}

void Multiplier::operator()(int thread, const Product& given, Epilogue epilogue) const {
  const Product product = Upright(given);
  const Range all_rows = {0, product.out.rows};
  const Range all_columns = {0, product.out.columns};
  const bool pairs = may_pair_ && product.as_given && product.right.rows >= kDepthWorthPairing;
  for (int64_t row = 0; row < all_rows.end; row += kRowBlock) {
    for (int64_t column = 0; column < all_columns.end; column += column_block_) {
      const Range rows = all_rows.From(row, kRowBlock);
      const Range columns = all_columns.From(column, column_block_);
      const Product block = Block(product, rows, columns);
      const auto finished = [&](Range strip) {
        if (epilogue) epilogue(strip + row, columns);
      };
      if (pairs && rows.size() > kRowsWorthPairing) {
        MultiplyTall<std::conditional_t<kMayPair, Pair, float>>(block, right_[thread],
                                                                left_[thread], finished);
      } else if (block.right.rows > 0 && rows.size() > kShortRows) {
        MultiplyTall<float>(block, right_[thread], left_[thread], finished);
      } else {
        block.right.rows > 0 ? MultiplyShort(block, right_[thread]) : ZeroUnlessAdding(block);
        finished({0, rows.size()});
      }
    }
  }
}

void Multiplier::operator()(const Team& team, const Product& given, Epilogue epilogue) const {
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

void SumRows(const Team& team, const Matrix& matrix, float* sums, bool add) {
  if (sums == nullptr) return;
  const Range mine = team.Share(matrix.columns, kPanelWidth);
  for (int64_t first = mine.begin; first < mine.end; first += kSummedColumns) {
    const Range columns = mine.From(first, kSummedColumns);
    if (!add) FillRow(sums + first, columns.size());
    AddRowsInTree(matrix.Columns(columns), sums + first);
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
