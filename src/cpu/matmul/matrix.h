// The operands of the CPU's matrix products.
#pragma once

#include <cstddef>

#include "base/arithmetic.h"
#include "base/function_ref.h"
#include "base/int8_format.h"
#include "base/weight_format.h"

namespace seqfuse::cpu {

// Element (row, column) is at row * row_stride + column * column_stride; or, if it is packed, at
// row * kPanelWidth + column % kPanelWidth within panel column / kPanelWidth. The last panel
// is whole in memory. Where panels hold words, At() takes a line in the place of a row.
//
// A left operand that has been narrowed is a strided matrix of words.
struct Matrix {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  DType dtype = DType::kFloat32;
  WeightFormat format;
  bool too_narrow = false;  // It is, or is a block of, an exact weight that IsTooNarrowToRound().
  Layout narrowed_to = Layout::kStrided;  // Of a left operand.
  int64_t panel_stride = kPanelWidth;
  // If balanced(): the runs of its panel that come before `data`, and the panels from there to the
  // balance. Pointers would take longer to keep up in every Block(), and more than a cache line.
  uint32_t earlier_runs = 0, panels_to_balance = 0;

  static Matrix Panels(void* data, int64_t rows, int64_t columns, DType dtype = DType::kFloat32) {
    return Panels(data, rows, columns, dtype, kExactPanels);
  }
  static Matrix Panels(void* data, int64_t rows, int64_t columns, DType entry,
                       WeightFormat format) {
    const int64_t lines = PanelLines(format.layout, rows);
    return {data,  rows,   columns, kPanelWidth,      1,
            entry, format, false,   Layout::kStrided, lines * kPanelWidth};
  }
  // The last two axes of a tensor, at the given leading indices. Empty if it is left out.
  template <class... Index>
  static Matrix Of(const Tensor& tensor, Index... leading) {
    if (!tensor) return {};
    return {tensor.pointer(leading...), tensor.shape[-2],   tensor.shape[-1],
            tensor.strides[-2],         tensor.strides[-1], tensor.dtype};
  }
  // An [out, in] weight as the [in, out] right operand of a forward product.
  static Matrix OfWeight(const Tensor& weight) {
    Matrix right = weight.format.packed() ? Panels(weight.data, weight.shape[1], weight.shape[0],
                                                   EntryType(weight), weight.format)
                                          : Of(weight).Transposed();
    right.too_narrow = weight && !right.holds_words() && IsTooNarrowToRound(weight);
    if (right.balanced()) right.panels_to_balance = uint32_t(PanelsToBalance(weight));
    return right;
  }

  bool packed() const { return format.packed(); }
  bool holds_words() const { return HoldsWords(format.layout); }
  bool balanced() const { return TraitsOf(format.layout).balanced; }
  // Whether its words stand for those of another format.
  bool coded() const {
    return holds_words() && TraitsOf(format.layout).activations != format.layout;
  }
  bool narrowed() const { return narrowed_to != Layout::kStrided; }

  // Of its first run and its first panel.
  BalancePlaces balance() const {
    const int64_t earlier_lines = int64_t{earlier_runs} * PanelLines(format.layout, kInt8Run);
    return BalanceAfter(At<int32_t>(-earlier_lines), format.layout, panels_to_balance,
                        panel_stride / kPanelWidth, earlier_runs);
  }

  // These run for every strip and row, and the compiler would not inline them by itself.
  template <class T = float>
  [[gnu::always_inline]] T* At(int64_t row, int64_t column = 0) const {
    const auto at = static_cast<uint64_t>(column);
    const int64_t across =
        packed() ? int64_t(at / kPanelWidth) * panel_stride + int64_t(at % kPanelWidth)
                 : column * column_stride;
    int64_t bytes = SizeOf(dtype);
    if constexpr (!std::is_void_v<T>) bytes = sizeof(T);
    return reinterpret_cast<T*>(reinterpret_cast<intptr_t>(data) +
                                (row * row_stride + across) * bytes);
  }
  // Of a packed matrix, the columns start at a panel's edge, and the rows at a pair's or a run's.
  [[gnu::always_inline]] Matrix Block(Range row_range, Range column_range) const {
    // Field by field: a copy in whole vectors would wait for the stores that have just made this.
    return {At<void>(PanelLines(format.layout, row_range.begin), column_range.begin),
            row_range.size(),
            column_range.size(),
            row_stride,
            column_stride,
            dtype,
            format,
            too_narrow,
            narrowed_to,
            panel_stride,
            earlier_runs + uint32_t(uint64_t(row_range.begin) / kInt8Run),
            panels_to_balance - uint32_t(uint64_t(column_range.begin) / kPanelWidth)};
  }
  [[gnu::always_inline]] Matrix Rows(Range range) const { return Block(range, {0, columns}); }
  [[gnu::always_inline]] Matrix Columns(Range range) const { return Block({0, rows}, range); }
  Matrix Transposed() const { return {data, columns, rows, column_stride, row_stride, dtype}; }
};
static_assert(sizeof(Matrix) == 64, "a small product's time is mostly that of copying these");

// out = left · right, or out += left · right.
struct Product {
  Matrix left;   // float32, with either stride 1, or narrowed. See Multiplier::Reads() for others.
  Matrix right;  // Any float dtype, with either stride 1, or packed.
  Matrix out;    // float32, with either stride 1; transposed, it needs a plain float32 `right`.
  bool add = false;
  bool exact = false;  // In float32, even by a multiplier that rounds.
};

// Called on each finished piece of `out` while it is still in the first-level cache.
using Epilogue = FunctionRef<void(Range rows, Range columns)>;

}  // namespace seqfuse::cpu
