// The thin products of a low-rank adapter. They are in float32, since rounding their operands would
// take as long as multiplying them.
#if defined(SEQFUSE_CPU_ADAPTER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_ADAPTER_INL_H_
#undef SEQFUSE_CPU_ADAPTER_INL_H_
#else
#define SEQFUSE_CPU_ADAPTER_INL_H_
#endif

#include "cpu/matmul/matmul-inl.h"
#include "ops/adapter.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// A block of the adapted product's input or output, or of their gradients.
struct Window {
  Matrix values;
  int64_t first_row = 0, first_column = 0;  // In the whole. Sums over it start at a run's edge.

  Range rows() const { return Range{0, values.rows} + first_row; }
  Range columns() const { return Range{0, values.columns} + first_column; }
};

//   low = scale * dropout(x) · a'       y += low · b'
//
// `low` and its gradient have a row for each of the call's. Each member of a team keeps to its
// Share() of a window's rows, except in the parameters' gradients. No method has a barrier, and
// each does nothing without an adapter. Windows come in order, from the first row and column on.
class LowRank {
 public:
  LowRank(Context& context, const Adapter& adapter, const Multiplier& multiply, int64_t rows,
          bool backward = false);

  explicit operator bool() const { return bool(adapter_); }

  // Takes x's columns into `low`.
  void Down(const Team& team, const Window& x) const;
  void Up(const Team& team, const Window& y, bool add = false) const;

  // Their backward passes.
  void BackThroughUp(const Team& team, const Window& grad_y) const;
  void BackThroughDown(const Team& team, const Window& grad_x, bool add = false) const;
  // The first needs all of low's gradient for these rows, and the second all of `low`.
  void GradientOfA(const Team& team, const Window& x, const Tensor& grad_a) const;
  void GradientOfB(const Team& team, const Window& grad_y, const Tensor& grad_b) const;

 private:
  void ForEachDropped(int thread, const Window& x, FunctionRef<void(const Window&)> body) const;
  void SumOverColumns(int thread, const Window& left, const Matrix& right,
                      const Matrix& sums) const;

  Adapter adapter_;
  const Multiplier& multiply_;
  Matrix low_, grad_low_;
  PrivateMatrix piece_;
};

// A feed-forward block's.
struct LowRanks {
  LowRanks(Context& context, const FeedForwardAdapters& of, const Multiplier& multiply,
           int64_t rows, bool backward = false)
      : first(context, of.first, multiply, rows, backward),
        gate(context, of.gate, multiply, rows, backward),
        second(context, of.second, multiply, rows, backward) {}

  LowRank first, gate, second;
};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
