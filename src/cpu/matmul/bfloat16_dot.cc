// The microkernel of AVX-512's bfloat16 dot product, which takes two steps of depth at once.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/bfloat16_dot.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/pairs-inl.h"
#include "cpu/matmul/transpose-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

namespace {

// Pairs each two rows, as far as the end of the last vector. `to` is in panels or in rows.
template <class T>
HWY_FLATTEN void PairRows(const Matrix from, const Matrix to) {
  // A few rows at a time, so that neither side is walked a single cache line at a time.
  constexpr int64_t kRowsAtOnce = 8;
  const int64_t stride = from.row_stride, step = from.packed() ? from.rows : kRowsAtOnce;
  for (int64_t first = 0; first < from.rows; first += step) {
    const int64_t count = std::min(step, from.rows - first);
    const auto pair = [&](int64_t column, auto at) {
      const T* row = from.At<T>(first, column);
      float* pairs = to.At(first / 2, column);
      for (int64_t i = 0; i + 1 < count; i += 2, row += 2 * stride, pairs += to.row_stride) {
        __builtin_prefetch(row + kRowsAtOnce * stride, 0, 2);
        __builtin_prefetch(row + (kRowsAtOnce + 1) * stride, 0, 2);
        Store(pairs, PairedAcross(at.Load(row), at.Load(row + stride)));
      }
      if (count % 2 == 1) Store(pairs, PairedAcross(at.Load(row), Zero()));
    };
    int64_t column = 0;
    for (; column + kLanes <= from.columns; column += kLanes) pair(column, Whole{0});
    if (column < from.columns) pair(column, Tail{0, from.columns - column});
  }
}

// For a right operand that is stored by columns. Returns how many it took: whole panels, if the
// depth comes in whole turns. Neighbouring bfloat16 values are transposed together, as one float.
template <class T>
HWY_FLATTEN int64_t PairColumns(const Matrix from, const Matrix to) {
  constexpr bool kInWords = std::is_same_v<T, BFloat16>;
  constexpr int64_t kTurn = kInWords ? 8 : 4;
  const int64_t stride = from.column_stride;
  if (from.rows % kTurn != 0 || (kInWords && stride % 2 != 0)) return 0;
  const int64_t columns = RoundDown(from.columns, kPanelWidth);
  for (int64_t column = 0; column < columns; column += kPanelWidth) {
    const T* source = from.At<T>(0, column);
    float* pairs = to.At(0, column);
    for (int64_t row = 0; row < from.rows; row += kTurn, pairs += kTurn / 2 * kPanelWidth) {
      // Every four turns use up a line of each column, and fetch one of each of the next columns.
      for (int64_t i = 0; i < 4; ++i)
        __builtin_prefetch(source + (kLanes + row / kTurn % 4 * 4 + i) * stride + row, 0, 2);
      Vec steps[4];
      if constexpr (kInWords) {
        LoadTransposed(reinterpret_cast<const float*>(source + row), stride / 2, steps);
        for (int i = 0; i < 4; ++i)
          Store(pairs + i * kPanelWidth, PairedAlong(_mm512_castps_si512(steps[i].raw)));
      } else {
        LoadTransposed(source + row, stride, steps);
        Store(pairs, PairedAcross(steps[0], steps[1]));
        Store(pairs + kPanelWidth, PairedAcross(steps[2], steps[3]));
      }
    }
  }
  return columns;
}

void PackRight(const Matrix& right, const Matrix& packed) {
  int64_t column = right.columns;
  WithFloatType(right.dtype, [&]<class T>(T) {
    if (right.column_stride == 1) return PairRows<T>(right, packed);
    column = PairColumns<T>(right, packed);
  });
  for (; column < right.columns; column += kPanelWidth) {
    for (int64_t first = 0; first < right.rows; first += kDepthBlock) {
      const Range rows = Range{0, right.rows}.From(first, kDepthBlock);
      const Range columns = Range{0, right.columns}.From(column, kPanelWidth);
      float floats[kDepthBlock * kPanelWidth];
      const Matrix panel = Matrix::Panels(floats, rows.size(), kPanelWidth);
      Pack(right.Block(rows, columns), panel);
      PairRows<float>(panel, packed.Block(rows, columns));
    }
  }
}

// The matrices are copies, which no store can change.
template <class T>
HWY_FLATTEN void PairAlongRows(const Matrix left, const Matrix pairs) {
  const int64_t depth = left.columns, whole = RoundDown(depth, 2 * kLanes);
  for (int64_t row = 0; row < left.rows; ++row) {
    const T* from = left.At<T>(row);
    float* to = pairs.At(row);
    if (row + 4 < left.rows && left.rows > int64_t{2} * PairDot::kRows)
      PrefetchRow(left.At<T>(row + 4), depth);
    for (int64_t index = 0; index < whole; index += 2 * kLanes) {
      if constexpr (std::is_same_v<T, BFloat16>) {
        Store(to + index / 2, PairedAlong(_mm512_loadu_si512(from + index)));
      } else {
        Store(to + index / 2, PairedAlong(Load(from + index), Load(from + index + kLanes)));
      }
    }
    if (whole == depth) continue;
    const int64_t rest = depth - whole;
    Store(to + whole / 2,
          rest < kLanes
              ? PairedAlong(Tail{whole, rest}.Load(from), Zero())
              : PairedAlong(Load(from + whole), Tail{whole + kLanes, rest - kLanes}.Load(from)));
  }
}

void PackLeft(const Matrix& left, const Matrix& /*right*/, const Matrix& pairs) {
  if (left.dtype == DType::kBFloat16) return PairAlongRows<BFloat16>(left, pairs);
  if (left.column_stride == 1) return PairAlongRows<float>(left, pairs);
  PairRows<float>(left.Transposed(), pairs.Transposed());
}

}  // namespace

constinit const Microkernel kBFloat16Pairs = {.layout = Layout::kPairs,
                                              .needs = kBFloat16Dot,
                                              .tile = TileOf<PairDot>(),
                                              .packs_bfloat16 = true,
                                              .pack_left = PackLeft,
                                              .pack_right = PackRight,
                                              .multiply = MultiplyStrips<PairDot>,
                                              .multiply_short = MultiplyShortWords<PairDot>};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
