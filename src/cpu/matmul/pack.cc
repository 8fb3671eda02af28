// Copying a right operand of any float dtype and either order into panels for a microkernel.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/pack.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/microkernel-inl.h"
#include "cpu/matmul/octets-inl.h"
#include "cpu/matmul/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void PackRows(const Matrix& source, const Matrix& panels) {
  // A few rows at a time, so that neither side is walked a single cache line at a time.
  constexpr int64_t kRowsAtOnce = 8;
  const int64_t whole = source.packed() ? source.columns : RoundDown(source.columns, kPanelWidth);
  const int64_t stride = source.row_stride;
  const int64_t step = source.packed() ? source.rows : kRowsAtOnce;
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

void UnpairRows(const Matrix& source, const Matrix& panels) {
  const hn::RebindToUnsigned<FloatTag> words;
  for (int64_t column = 0; column < RoundUp(source.columns, kPanelWidth); column += kLanes) {
    for (int64_t row = 0; row < source.rows; ++row) {
      const auto pairs = hn::LoadU(words, source.At<uint32_t>(row / 2, column));
      const auto high =
          row % 2 == 0 ? pairs & hn::Set(words, 0xFFFF0000) : hn::ShiftLeft<16>(pairs);
      Store(panels.At(row, column), hn::BitCast(kFloats, high));
    }
  }
}

}  // namespace

void Pack(const Matrix& source, const Matrix& panels) {
  if (source.holds_words()) return UnpairRows(source, panels);
  WithFloatType(source.dtype, [&]<class T>(T) {
    source.column_stride == 1 ? PackRows<T>(source, panels) : PackColumns<T>(source, panels);
  });
}

HWY_FLATTEN void ExpandOctets(const Matrix& right, const Matrix& quads) {
  constexpr int64_t kHeader = kInt8HeaderWords * kPanelWidth;
  const int64_t size = PanelLines(Layout::kOctets, right.rows) * kPanelWidth;
  const int64_t ahead = 4 * right.panel_stride;
  for (int64_t column = 0; column < right.columns; column += kPanelWidth) {
    const float* from = right.At(0, column);
    float* to = quads.At(0, column);
    PrefetchRow(from + ahead, kHeader);
    for (int64_t i = 0; i < kHeader; i += kLanes) Store(to + i, Load(from + i));
    for (int64_t line = kHeader; line < size; line += kPanelWidth) {
      __builtin_prefetch(from + line + ahead, 0, 2);
      for (int64_t lane = 0; lane < kPanelWidth; lane += kLanes) {
        for (const int which : {0, 1})
          Store(to + 2 * line - kHeader + which * kPanelWidth + lane,
                QuadsIn(Load(from + line + lane), which));
      }
    }
  }
}

void ZeroStep(const Matrix& panels, int64_t row) {
  const bool pairs = panels.holds_words();
  const uint32_t kept = !pairs ? 0 : row % 2 == 0 ? 0x0000FFFF : 0xFFFF0000;
  for (int64_t column = 0; column < RoundUp(panels.columns, kPanelWidth); column += kLanes) {
    float* line = panels.At(pairs ? row / 2 : row, column);
    Store(line, hn::And(Load(line), Splat(std::bit_cast<float>(kept))));
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
