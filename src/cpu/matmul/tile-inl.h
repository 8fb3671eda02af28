// What microkernels are made of: a tile of sums held in registers, in the broadcast form of BLIS.
#if defined(SEQFUSE_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_TILE_INL_H_
#undef SEQFUSE_CPU_TILE_INL_H_
#else
#define SEQFUSE_CPU_TILE_INL_H_
#endif

#include <bit>

#include "cpu/matmul/microkernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// An `Instruction` has a MulAdd(left, right, sums) of three vectors, and these, which it may hide.
// Whatever its lanes hold, they are moved about as floats.
struct InstructionDefaults {
  // Three quarters of the registers hold sums, and the rest operands. Six rows are 2 vectors wide
  // on AVX2 and 4 on AVX-512 and NEON.
  static constexpr int kSums = kRegisters * 3 / 4;
  static constexpr int kRows = 6;
  // Fewer rows are wider, since two units with a latency of four cycles need eight sums.
  static constexpr int kMostVectors = 8;
  static constexpr int64_t kRunWords = kDepthBlock;
  // Whether a run has a header, and its sums are integers; whether those start from the weight's
  // offsets. See int8_format.h.
  static constexpr bool kScaled = false, kUnsignedLeft = false;
};

template <class Instruction>
constexpr int TileVectors(int rows) {
  return std::min(Instruction::kMostVectors,
                  static_cast<int>(std::bit_floor(unsigned(Instruction::kSums / rows))));
}

template <class Instruction>
inline constexpr int64_t kTileColumns =
    std::max(kPanelWidth, TileVectors<Instruction>(Instruction::kRows) * kLanes);

// For its microkernel's record. The loops here use the constants themselves.
template <class Instruction>
constexpr TileShape TileOf() noexcept {
  static_assert(kWholeTiles % Instruction::kRows == 0);
  return {Instruction::kRows, kTileColumns<Instruction>};
}

template <class Instruction>
inline constexpr int64_t kHeaderWords = Instruction::kScaled ? kInt8HeaderWords : 0;

template <class T>
HWY_INLINE Vec LoadFromPanels(const T* row, int64_t panel_stride, int vector) {
  return Load(row + vector * kLanes / kPanelWidth * panel_stride + vector * kLanes % kPanelWidth);
}

template <class Instruction, int kRows, int kVectors>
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

  // These two come before and after the steps of a run, and are given its headers.
  template <class T>
  HWY_INLINE void Open([[maybe_unused]] const T* right, [[maybe_unused]] int64_t panel_stride) {
    if constexpr (Instruction::kUnsignedLeft) {
      Each([&](int row, int vector) {
        sums_[row][vector] = LoadFromPanels(right + kPanelWidth, panel_stride, vector);
      });
    }
  }
  template <class T>
  HWY_INLINE void Close([[maybe_unused]] const float* left, [[maybe_unused]] int64_t left_stride,
                        [[maybe_unused]] const T* right, [[maybe_unused]] int64_t panel_stride) {
    if constexpr (Instruction::kScaled) {
      Each([&](int row, int vector) {
        const auto sums = hn::BitCast(hn::RebindToSigned<FloatTag>(), sums_[row][vector]);
        const Vec scale =
            Splat(left[row * left_stride]) * LoadFromPanels(right, panel_stride, vector);
        sums_[row][vector] = hn::ConvertTo(kFloats, sums) * scale;
      });
      // The rows' products with the means, which hardly any weight has.
      uint32_t any = 0;
      for (int row = 0; row < kRows; ++row)
        any |= std::bit_cast<uint32_t>(left[row * left_stride + 1]);
      if (HWY_LIKELY(any == 0)) return;
      Each([&](int row, int vector) { sums_[row][vector] += Splat(left[row * left_stride + 1]); });
    }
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

  // For whole panels whose places in `out` are `apart`.
  HWY_INLINE void WriteApart(float* out, int64_t stride, int64_t apart, bool add) const {
    Each([&](int row, int vector) {
      const Whole at{vector * kLanes / kPanelWidth * apart + vector * kLanes % kPanelWidth};
      float* place = out + row * stride;
      at.Store(place, add ? at.Load(place) + sums_[row][vector] : sums_[row][vector]);
    });
  }

 private:
  template <class Body>
  static HWY_INLINE void Each(const Body& body) {
#pragma GCC unroll 32
    for (int index = 0; index < kRows * kVectors; ++index) body(index / kVectors, index % kVectors);
  }

  HWY_INLINE void Add(int row, int vector, Vec left, Vec right) {
    sums_[row][vector] = Instruction::MulAdd(left, right, sums_[row][vector]);
  }

  Vec sums_[kRows][kVectors];
};

// A product of kRows rows and one run of depth, from `column` on: tiles of kVectors while
// they fit, and then narrower ones. A right operand in panels is read in whole vectors, and one in
// rows only to their end.
template <class Instruction, class T, bool kPacked, int kRows,
          int kVectors = TileVectors<Instruction>(kRows)>
HWY_NOINLINE HWY_FLATTEN void MultiplyStrip(const Product& product, int64_t column = 0) {
  const Matrix& left = product.left;
  const Matrix& right = product.right;
  const Matrix& out = product.out;
  const int64_t right_step = kPacked ? kPanelWidth : right.row_stride;
  const int64_t panel_stride = kPacked ? right.panel_stride : kPanelWidth;
  for (; out.columns - column > (kVectors - 1) * kLanes; column += kVectors * kLanes) {
    float* sums = static_cast<float*>(out.data) + column;
    for (int row = 0; row < kRows; ++row) __builtin_prefetch(sums + row * out.row_stride);
    Tile<Instruction, kRows, kVectors> tile;
    constexpr int64_t kLast = (kVectors - 1) * kLanes;
    const auto run = [&](const int64_t left_stride, const int64_t left_step,
                         [[maybe_unused]] const auto last) {
      constexpr int64_t kHeader = kHeaderWords<Instruction>;
      const float* const first_a = static_cast<const float*>(left.data);
      const T* const first_b = static_cast<const T*>(right.data) +
                               column / kPanelWidth * panel_stride + column % kPanelWidth;
      const float* a = first_a + kHeader;
      const T* b = first_b + kHeader * kPanelWidth;
      tile.Open(first_b, panel_stride);
#pragma GCC unroll 4
      for (int64_t depth = left.columns - kHeader; depth > 0;
           --depth, a += left_step, b += right_step) {
        tile.Step(a, left_stride, [&](int vector) {
          if constexpr (!kPacked) {
            if (vector == kVectors - 1) return last.Load(b);
          }
          return LoadFromPanels(b, panel_stride, vector);
        });
      }
      tile.Close(first_a, left_stride, first_b, panel_stride);
    };
    if (!kPacked && out.columns - column < kVectors * kLanes) {
      run(left.row_stride, left.column_stride, Tail{kLast, out.columns - column - kLast});
    } else if (!Instruction::kScaled && (kRows == 1 || left.column_stride != 1)) {
      // With one stride known to be 1, the addresses fit in the registers and take no arithmetic.
      run(1, left.column_stride, Whole{kLast});
    } else {
      run(left.row_stride, 1, Whole{kLast});
    }
    tile.Write(sums, out.row_stride, out.columns - column, product.add);
  }
  if constexpr (kVectors > 1) {
    constexpr int kNarrower = kVectors > 4 ? kVectors / 2 : kVectors - 1;
    if (column < out.columns)
      MultiplyStrip<Instruction, T, kPacked, kRows, kNarrower>(product, column);
  }
}

// Calls body(r), where r.value is `rows`, which is from 1 to kMost, as a constant.
template <int kMost, class Body>
HWY_INLINE void WithRowCount(int64_t rows, const Body& body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return WithRowCount<kMost - 1>(rows, body);
  }
  body(std::integral_constant<int, kMost>());
}

// One run of depth against panels. The last strips share their rows evenly, so that 16
// rows are 6 + 5 + 5 and none is too short to keep the multiply-add units busy.
template <class Instruction, class T = float>
void MultiplyStrips(const Product& product, RowsFinished finished) {
  constexpr int kRows = Instruction::kRows;
  Product strip = product;
  const int64_t rows = product.out.rows;
  for (int64_t row = 0, left_over = DivideUp(rows, kRows); row < rows; --left_over) {
    const bool whole = left_over > 4 || rows - row == left_over * kRows;
    const int64_t height = whole ? kRows : DivideUp(rows - row, left_over);
    strip.left.data = static_cast<float*>(product.left.data) + row * product.left.row_stride;
    strip.out.data = static_cast<float*>(product.out.data) + row * product.out.row_stride;
    WithRowCount<kRows>(
        height, [&](auto count) { MultiplyStrip<Instruction, T, true, count.value>(strip); });
    if (finished) finished({row, row + height});
    row += height;
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
