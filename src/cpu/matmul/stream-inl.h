// Short products, whose time is that in which their packed weights arrive.
#if defined(SEQFUSE_CPU_STREAM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_STREAM_INL_H_
#undef SEQFUSE_CPU_STREAM_INL_H_
#else
#define SEQFUSE_CPU_STREAM_INL_H_
#endif

#include "cpu/matmul/octets-inl.h"
#include "cpu/matmul/tile-inl.h"
#include "platform/caches.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// One tile's work on a piece of the depth.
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

template <class Instruction, class T, int kRows>
HWY_NOINLINE HWY_FLATTEN void MultiplyPiece(const StreamPiece<T>& piece) {
  constexpr int64_t kColumns = Instruction::kStreamColumns, kHeader = kHeaderWords<Instruction>;
  using Sums = Tile<Instruction, kRows, kColumns / kLanes>;
  Sums tile = !Instruction::kScaled && piece.carried ? Sums(piece.carried) : Sums();
  const int64_t left_stride = piece.left_stride, panel_stride = piece.panel_stride;
  const int64_t pace = piece.pace, depth = piece.depth - kHeader;
  const float* a = piece.left + kHeader;
  const T* b = piece.right + kHeader * kPanelWidth;
  const T* ahead = piece.right + piece.ahead;
  for (int row = 0; row < kRows; ++row) ClaimRow(piece.out + row * piece.out_stride, kColumns);
  tile.Open(piece.right, panel_stride);
  int64_t steps = std::clamp<int64_t>(DivideUp(piece.end - piece.ahead, pace), 0, depth);
#pragma GCC unroll 1
  for (int leg = 0; leg < 2; ++leg, ahead += piece.gap, steps = depth - steps) {
#pragma GCC unroll 2
    for (int64_t step = steps; step > 0; --step, ++a, b += kPanelWidth, ahead += pace) {
      for (int panel = 0; panel < kColumns / kPanelWidth; ++panel)
        __builtin_prefetch(ahead + panel * panel_stride);
      tile.Step(a, left_stride,
                [&](int vector) { return LoadFromPanels(b, panel_stride, vector); });
    }
  }
  tile.Close(piece.left, left_stride, piece.right, panel_stride);
  tile.Write(piece.out, piece.out_stride, kColumns, piece.add);
}

// So many rows keep up with memory, and their sums for two panels fit in the registers.
template <class Instruction>
inline constexpr int kMemoryBoundRows =
    std::min<int>(8, Instruction::kSums / (2 * kPanelWidth / kLanes));

// One panel at a time from each of kStreams equal shares of the columns, and each to its full
// depth. So the weight is read as a few long streams. On Zen 5 two of those arrive 1.5 times as
// fast as four panels side by side. A line of octets is two steps.
template <class Instruction, class T, int kRows, int kStreams, int kSteps = 1>
HWY_NOINLINE HWY_FLATTEN void MultiplyLongStreams(const Product& product, Range columns) {
  constexpr int64_t kHeader = kHeaderWords<Instruction>, kRun = Instruction::kRunWords;
  constexpr int64_t kAhead = 6144 / kStreams / sizeof(T);
  constexpr int64_t kRunLines = kHeader + (kRun - kHeader) / kSteps;
  const int64_t depth = product.left.columns, share = columns.size() / kStreams;
  const int64_t left_stride = product.left.row_stride, out_stride = product.out.row_stride;
  const int64_t panel_stride = product.right.panel_stride;
  const int64_t apart = share / kPanelWidth * panel_stride;
  const auto fetch = [&](const T* line) {
    for (int i = 0; i < kStreams; ++i) __builtin_prefetch(line + kAhead + i * apart);
  };
  const T* panel =
      static_cast<const T*>(product.right.data) + columns.begin / kPanelWidth * panel_stride;
  for (int64_t column = 0; column < share; column += kPanelWidth, panel += panel_stride) {
    float* out = static_cast<float*>(product.out.data) + columns.begin + column;
    for (int row = 0; row < kRows; ++row) {
      for (int i = 0; i < kStreams; ++i) ClaimRow(out + row * out_stride + i * share, 1);
    }
    // The runs are counted: where GCC 12 can tell that each has a step, it keeps two copies of
    // PairDot's sums, and spills them.
    for (int64_t run = 0; run < DivideUp(depth, kRun); ++run) {
      const float* const left = static_cast<const float*>(product.left.data) + run * kRun;
      const T* const right = panel + run * kRunLines * kPanelWidth;
      for (int line = 0; line < kHeader; ++line) fetch(right + line * kPanelWidth);
      Tile<Instruction, kRows, kStreams * kPanelWidth / kLanes> tile;
      tile.Open(right, apart);
      const float* a = left + kHeader;
      const T* b = right + kHeader * kPanelWidth;
#pragma GCC unroll 2
      for (int64_t steps = std::min(kRun, depth - run * kRun) - kHeader; steps > 0;
           steps -= kSteps, a += kSteps, b += kPanelWidth) {
        fetch(b);
#pragma GCC unroll 2
        for (int step = 0; step < kSteps; ++step) {
          tile.Step(a + step, left_stride, [&](int vector) {
            const Vec words = LoadFromPanels(b, apart, vector);
            return kSteps == 1 ? words : QuadsIn(words, step);
          });
        }
      }
      tile.Close(left, left_stride, right, apart);
      tile.WriteApart(out, out_stride, share, product.add || run > 0);
    }
  }
}

// Takes the columns that make whole pairs of panels, and returns how many. Two streams are the
// fastest from far away. But a weight that fits in the second-level cache may be there, and if a
// panel is one vector, two give a few rows too few sums to hide the multiply-adds' latency.
template <class Instruction, class T, int kRows>
int64_t MultiplyMemoryBound(const Product& product) {
  Range columns = {0, RoundDown(product.out.columns, 2 * kPanelWidth)};
  if constexpr (kRows <= kFewRows && kLanes == kPanelWidth && !Instruction::kScaled) {
    if (product.right.rows * columns.end * int64_t{sizeof(T)} <= Caches().second_level) {
      columns.begin = RoundDown(columns.end, 4 * kPanelWidth);
      MultiplyLongStreams<Instruction, T, kRows, 4>(product, {0, columns.begin});
    }
  }
  if (!columns.empty()) MultiplyLongStreams<Instruction, T, kRows, 2>(product, columns);
  return columns.end;
}

// For columns that are whole tiles. All the rows use one piece of the weights while they fetch the
// next. In float32 a piece has 16 KB, so that both fit in the first-level cache: on Zen 5, weights
// that are fetched further ahead, or only as far as the second level, take 1.3 times as long to
// arrive. A narrower microkernel's piece is a run.
template <class Instruction, class T = float>
void MultiplyInPieces(const Product& product) {
  constexpr int64_t kColumns = Instruction::kStreamColumns, kRun = Instruction::kRunWords;
  constexpr int kRows = Instruction::kSums / (kColumns / kLanes);
  constexpr int64_t kPiece =
      kRun < kDepthBlock ? kRun : std::min<int64_t>(kRun, 16384 / (kColumns * sizeof(T)));
  const Matrix &left = product.left, &right = product.right, &out = product.out;
  const Range depths = {0, right.rows};
  const int64_t strips = DivideUp(out.rows, kRows), height = DivideUp(out.rows, strips);
  HWY_ALIGN float carried[kPiece < kRun ? kShortRows : 1][kColumns];
  StreamPiece<T> piece = {
      .left_stride = left.row_stride,
      .panel_stride = right.panel_stride,
      .pace = DivideUp(kPanelWidth, strips),
      .gap = kColumns / kPanelWidth * right.panel_stride - depths.end * kPanelWidth};
  for (int64_t column = 0; column < out.columns; column += kColumns) {
    for (int64_t first = 0; first < depths.end; first += kPiece) {
      const Range some = depths.From(first, kPiece);
      const bool ends_run = some.end % kRun == 0 || some.end == depths.end;
      piece.right = right.At<T>(first, column);
      piece.depth = some.size();
      piece.out_stride = ends_run ? out.row_stride : kColumns;
      piece.add = ends_run && (product.add || first >= kRun);
      piece.ahead = std::min(kPiece, depths.end) * kPanelWidth;
      piece.end = (depths.end - first) * kPanelWidth;
      for (int64_t row = 0; row < out.rows; row += height) {
        piece.left = left.At(row, first);
        piece.carried = first % kRun != 0 ? carried[row] : nullptr;
        piece.out = ends_run ? out.At(row, column) : carried[row];
        WithRowCount<kRows>(std::min(height, out.rows - row),
                            [&](auto count) { MultiplyPiece<Instruction, T, count.value>(piece); });
        piece.ahead += piece.pace * (piece.depth - kHeaderWords<Instruction>);
      }
    }
  }
}

// Takes as many of the first columns as make whole tiles, or none, and returns how many.
template <class Instruction, class T = float>
int64_t MultiplyStreaming(const Product& product) {
  constexpr int kMostRows = kMemoryBoundRows<Instruction>;
  const Range rows = {0, product.out.rows};
  // A shallow weight is most likely a recurrent layer's, and in cache. It then needs no fetching,
  // but a wider tile to hide the multiply-adds' latency. That matters least in int8.
  const int64_t depth = product.right.rows, run = Instruction::kRunWords;
  const bool deep = depth >= (Instruction::kScaled ? run : std::max(2 * run, kDepthBlock + 1));
  // More than a few rows of a very deep float weight are faster in pieces: on Zen 5, by up to 1.2
  // times at 2,048 inputs, and not yet at 1,536. The product may be a part of its depth.
  const bool very_deep =
      !Instruction::kScaled && product.right.panel_stride >= 8 * run * kPanelWidth;
  if constexpr (kMostRows > 0) {
    if (deep && rows.end <= kMostRows && (!very_deep || rows.end <= kFewRows)) {
      int64_t taken = 0;
      WithRowCount<kMostRows>(rows.end, [&](auto count) {
        taken = MultiplyMemoryBound<Instruction, T, count.value>(product);
      });
      return taken;
    }
  }
  if (rows.end <= kFewRows) return 0;
  const Range columns = {0, RoundDown(product.out.columns, Instruction::kStreamColumns)};
  MultiplyInPieces<Instruction, T>(Block(product, rows, columns));
  return columns.end;
}

// What the instructions that take several steps of depth at once have in common.
struct DotDefaults : InstructionDefaults {
  static constexpr int kMostVectors = 4;  // More streams from memory arrive no faster.
  static constexpr int64_t kStreamColumns = std::max(kPanelWidth, kRegisters / 8 * kLanes);
};

// Their multiply_short.
template <class Instruction>
void MultiplyShortWords(const Product& product, float* /*scratch*/) {
  const Range rows = {0, product.out.rows}, columns = {0, product.out.columns};
  const int64_t streamed = MultiplyStreaming<Instruction>(product);
  const int64_t width =
      product.right.rows <= Instruction::kRunWords ? columns.end : 4 * kPanelWidth;
  for (int64_t column = streamed; column < columns.end; column += width) {
    const Product narrow = Block(product, rows, columns.From(column, width));
    for (int64_t depth = 0; depth < product.right.rows; depth += Instruction::kRunWords)
      MultiplyStrips<Instruction>(DepthBlock(narrow, depth, Instruction::kRunWords), {});
  }
}

// A few rows decode the weights in registers. More share one tile of quads in the first-level
// cache.
template <class Instruction>
void MultiplyShortInt8(const Product& product, float* scratch) {
  if (!product.right.coded()) return MultiplyShortWords<Instruction>(product, scratch);
  const Range rows = {0, product.out.rows};
  Range columns = {0, product.out.columns};
  if (rows.end <= kMemoryBoundRows<Instruction>) {
    columns.begin = RoundDown(columns.end, 2 * kPanelWidth);
    WithRowCount<kMemoryBoundRows<Instruction>>(rows.end, [&](auto count) {
      MultiplyLongStreams<Instruction, float, count.value, 2, 2>(product, {0, columns.begin});
    });
  }
  for (int64_t column = columns.begin; column < columns.end; column += 4 * kPanelWidth) {
    const Product narrow = Block(product, rows, columns.From(column, 4 * kPanelWidth));
    for (int64_t depth = 0; depth < product.right.rows; depth += kInt8Run) {
      Product run = DepthBlock(narrow, depth, kInt8Run);
      const Matrix quads = Matrix::Panels(scratch, run.right.rows, run.right.columns, DType::kInt32,
                                          {.layout = Layout::kQuads});
      ExpandOctets(std::exchange(run.right, quads), quads);
      MultiplyStrips<Instruction>(run, {});
    }
  }
}

struct Int8Defaults : DotDefaults {
  static constexpr int64_t kRunWords = PanelLines(Layout::kQuads, kInt8Run);
  static constexpr bool kScaled = true;
};

// With no dot product, operands and products need more registers, so only half hold sums.
struct Int8WithoutDot : Int8Defaults {
  static constexpr int kSums = kRegisters / 2;
  static constexpr int kRows = 4;
};

template <class Instruction>
constexpr Microkernel Int8Microkernel(DotProducts needs = kNoDots) noexcept {
  return {.layout = Layout::kQuads,
          .needs = needs,
          .tile = TileOf<Instruction>(),
          .left_cost = 40,
          .pack_left = Instruction::kUnsignedLeft ? QuantizeRowsUnsigned : QuantizeRows,
          .pack_right = ExpandOctets,
          .multiply = MultiplyStrips<Instruction>,
          .multiply_short = MultiplyShortInt8<Instruction>};
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
