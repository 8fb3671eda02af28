// The one tile kernel: a block of sums held in registers, in the broadcast form of BLIS.
#if defined(SEQFUSE_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_TILE_INL_H_
#undef SEQFUSE_CPU_TILE_INL_H_
#else
#define SEQFUSE_CPU_TILE_INL_H_
#endif

#include <bit>

#include "cpu/matmul/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Three quarters of the registers hold sums, and the rest operands. Six rows are 2 vectors wide on
// AVX2 and 4 on AVX-512 and NEON. Fewer rows are wider, since two multiply-add units with a latency
// of four cycles need eight independent sums.
constexpr int TileVectors(int rows) {
  return std::min(8, static_cast<int>(std::bit_floor(unsigned(kRegisters * 3 / 4 / rows))));
}

template <int kRows, int kVectors, bool kPairs = false>
class Tile {
 public:
  HWY_INLINE Tile() {
    Each([&](int row, int vector) { sums_[row][vector] = Zero(); });
  }

  // Goes on from sums that Write() left side by side.
  HWY_INLINE explicit Tile(const float* sums) {
    Each([&](int row, int vector) {
      sums_[row][vector] = Load(sums + (row * kVectors + vector) * kLanes);
    });
  }

  // One step of depth: adds the outer product of a column of `left` and a row of `right`.
  template <class LoadRight>
  HWY_INLINE void Step(const float* left, int64_t left_stride, const LoadRight& right) {
    // The shorter operand is held in registers while the longer one passes through a single one.
    if constexpr (kRows < kVectors) {
      Vec held[kRows];
      for (int row = 0; row < kRows; ++row) held[row] = Splat(left[row * left_stride]);
#pragma GCC unroll 12
      for (int vector = 0; vector < kVectors; ++vector) {
        const Vec passing = right(vector);
        for (int row = 0; row < kRows; ++row) Add(row, vector, held[row], passing);
      }
    } else {
      Vec held[kVectors];
      for (int vector = 0; vector < kVectors; ++vector) held[vector] = right(vector);
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const Vec passing = Splat(left[row * left_stride]);
        for (int vector = 0; vector < kVectors; ++vector) Add(row, vector, passing, held[vector]);
      }
    }
  }

  // Only the last vector may reach past `columns`.
  HWY_INLINE void Write(float* out, int64_t stride, int64_t columns, bool add) const {
    const bool ragged = columns < kVectors * kLanes;
    const auto write = [&](auto at, int row, int vector) {
      float* place = out + row * stride;
      at.Store(place, add ? at.Load(place) + sums_[row][vector] : sums_[row][vector]);
    };
    Each([&](int row, int vector) {
      if (vector < kVectors - 1 || !ragged) write(Whole{vector * kLanes}, row, vector);
    });
    if (!ragged) return;
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row)
      write(Tail{(kVectors - 1) * kLanes, columns % kLanes}, row, kVectors - 1);
  }

 private:
  template <class Body>
  static HWY_INLINE void Each(const Body& body) {
#pragma GCC unroll 32
    for (int index = 0; index < kRows * kVectors; ++index) body(index / kVectors, index % kVectors);
  }

  HWY_INLINE void Add(int row, int vector, Vec left, Vec right) {
    Vec& sum = sums_[row][vector];
    if constexpr (kPairs) {
      sum = MulAddPairs(left, right, sum);
    } else {
      sum = hn::MulAdd(left, right, sum);
    }
  }

  Vec sums_[kRows][kVectors];
};

// Four neighbouring elements from each of `lanes / 4` rows that lie `stride` apart.
template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> LoadQuads(Tag tag, const T* first, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return LoadAs(tag, first);
  } else {
    const hn::Half<Tag> half;
    constexpr int64_t kLowerQuads = hn::MaxLanes(hn::Half<Tag>()) / 4;
    return hn::Combine(tag, LoadQuads(half, first + kLowerQuads * stride, stride),
                       LoadQuads(half, first, stride));
  }
}

// Reads kLanes rows of 4 elements as 4 vectors, one for each of those elements. The loads place
// the 128-bit blocks, so that only the cheap shuffles within a block remain.
template <class T>
HWY_INLINE void LoadTransposed(const T* first, int64_t stride, Vec (&columns)[4]) {
  Vec rows[4];
  for (int row = 0; row < 4; ++row)
    rows[row] = LoadQuads(kFloats, first + row * stride, 4 * stride);
  const Vec low02 = hn::InterleaveLower(kFloats, rows[0], rows[2]);
  const Vec low13 = hn::InterleaveLower(kFloats, rows[1], rows[3]);
  const Vec high02 = hn::InterleaveUpper(kFloats, rows[0], rows[2]);
  const Vec high13 = hn::InterleaveUpper(kFloats, rows[1], rows[3]);
  columns[0] = hn::InterleaveLower(kFloats, low02, low13);
  columns[1] = hn::InterleaveUpper(kFloats, low02, low13);
  columns[2] = hn::InterleaveLower(kFloats, high02, high13);
  columns[3] = hn::InterleaveUpper(kFloats, high02, high13);
}

template <class T>
HWY_INLINE Vec LoadFromPanels(const T* row, int64_t panel_stride, int vector) {
  return Load(row + vector * kLanes / kPanelWidth * panel_stride + vector * kLanes % kPanelWidth);
}

// The functions below take a product of kRows rows and at most kDepthBlock depth.

// For a right operand that is in panels or in rows, from `column` on: tiles of kVectors while they
// fit, and then narrower ones. Panels are read in whole vectors, and rows only to their end.
template <class T, bool kPacked, int kRows, int kVectors = TileVectors(kRows)>
HWY_NOINLINE HWY_FLATTEN void MultiplyStrip(const Product& product, int64_t column = 0) {
  const Matrix& left = product.left;
  const Matrix& right = product.right;
  const Matrix& out = product.out;
  const int64_t right_step = kPacked ? kPanelWidth : right.row_stride;
  const int64_t panel_stride = kPacked ? right.panel_stride : kPanelWidth;
  for (; out.columns - column > (kVectors - 1) * kLanes; column += kVectors * kLanes) {
    float* sums = static_cast<float*>(out.data) + column;
    for (int row = 0; row < kRows; ++row) __builtin_prefetch(sums + row * out.row_stride);
    Tile<kRows, kVectors, std::is_same_v<T, Pair>> tile;
    constexpr int64_t kLast = (kVectors - 1) * kLanes;
    const auto run = [&](const int64_t left_stride, const int64_t left_step,
                         [[maybe_unused]] const auto last) {
      const float* a = static_cast<const float*>(left.data);
      const T* b = static_cast<const T*>(right.data) + column / kPanelWidth * panel_stride +
                   column % kPanelWidth;
#pragma GCC unroll 4
      for (int64_t depth = left.columns; depth > 0; --depth, a += left_step, b += right_step) {
        tile.Step(a, left_stride, [&](int vector) {
          if constexpr (!kPacked) {
            if (vector == kVectors - 1) return last.Load(b);
          }
          return LoadFromPanels(b, panel_stride, vector);
        });
      }
    };
    if (!kPacked && out.columns - column < kVectors * kLanes) {
      run(left.row_stride, left.column_stride, Tail{kLast, out.columns - column - kLast});
    } else if (kRows == 1 || left.column_stride != 1) {
      // With one stride known to be 1, the addresses fit in the registers and take no arithmetic.
      run(1, left.column_stride, Whole{kLast});
    } else {
      run(left.row_stride, 1, Whole{kLast});
    }
    tile.Write(sums, out.row_stride, out.columns - column, product.add);
  }
  if constexpr (kVectors > 1) {
    constexpr int kNarrower = kVectors > 4 ? kVectors / 2 : kVectors - 1;
    if (column < out.columns) MultiplyStrip<T, kPacked, kRows, kNarrower>(product, column);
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
  using Sums = Tile<kRows, kStreamVectors>;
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
    Tile<kRows, kVectors> tile;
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

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
