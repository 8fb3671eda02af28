// Operands for the bfloat16 dot product, which takes two steps of depth at once.
//
// The instruction is two fused multiply-adds, of the high halves and then of the low ones. So where
// both operands hold bfloat16 values, it gives the very bits of the float32 product.
#if defined(SEQFUSE_CPU_PAIRS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_PAIRS_INL_H_
#undef SEQFUSE_CPU_PAIRS_INL_H_
#else
#define SEQFUSE_CPU_PAIRS_INL_H_
#endif

#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Two bfloat16 values, the earlier depth in the high half. They are moved about as a float.
struct Pair {
  float bits;
};

HWY_INLINE Vec Load(const Pair* from) { return Load(&from->bits); }

#if HWY_TARGET == HWY_AVX3
inline constexpr bool kMayPair = true;
// Intel's cores have the instruction too, but take longer over it than over the two multiply-adds.
inline bool PairsPay() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }
// Highway has it only from 1.2 on, and then only in a target that would double our code.
HWY_INLINE Vec MulAddPairs(Vec left, Vec right, Vec sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(left.raw), "v"(right.raw));
  return sum;
}
#else
inline constexpr bool kMayPair = false;
inline bool PairsPay() { return false; }
Vec MulAddPairs(Vec left, Vec right, Vec sum);
#endif

HWY_INLINE Vec Paired(Vec earlier, Vec later) {
  const auto words = hn::BitCast(hn::RebindToUnsigned<FloatTag>(), later);
  return hn::Or(earlier, hn::BitCast(kFloats, hn::ShiftRight<16>(words)));
}

// Pairs each two rows; `to` may start at or before `from`. An odd depth ends in `filler`.
inline void PairRows(const Matrix from, const Matrix to, float filler) {
  for (int64_t row = 0; row < from.rows; row += 2) {
    const float* earlier = from.At(row);
    const float* later = row + 1 < from.rows ? from.At(row + 1) : nullptr;
    ForEachVector(from.columns, [=, pairs = to.At(row / 2)](auto at) {
      at.Store(pairs, Paired(at.Load(earlier), later ? at.Load(later) : Splat(filler)));
    });
  }
}

// For float32 panels, which may lie in `scratch` themselves. An odd depth ends in -0 here and in +0
// on the left: adding their product changes no sum, not even -0.
inline Matrix PairedRight(const Matrix& panels, float* scratch) {
  const Matrix pairs = Matrix::Panels(scratch, DivideUp(panels.rows, 2), panels.columns);
  for (int64_t column = 0; column < panels.columns; column += kPanelWidth) {
    PairRows({panels.At(0, column), panels.rows, kPanelWidth, kPanelWidth},
             {pairs.At(0, column), pairs.rows, kPanelWidth, kPanelWidth}, -0.0f);
  }
  return pairs;
}

inline Matrix PairedLeft(const Matrix left, float* scratch) {
  const int64_t depth = left.columns;
  if (left.column_stride != 1) {
    const Matrix pairs = ScratchMatrix(scratch, DivideUp(depth, 2), left.rows);
    PairRows(left.Transposed(), pairs, 0);
    return pairs.Transposed();
  }
  const Matrix pairs = ScratchMatrix(scratch, left.rows, DivideUp(depth, 2));
  for (int64_t row = 0; row < left.rows; ++row) {
    const float* from = left.At(row);
    PrefetchRow(left.At(row + 4), depth);
    const auto load = [=](int64_t index) {
      if (index + kLanes <= depth) return Load(from + index);
      return Tail{index, std::max<int64_t>(depth - index, 0)}.Load(from);
    };
    for (int64_t index = 0; index < depth; index += 2 * kLanes) {
      const Vec low = load(index), high = load(index + kLanes);
      Store(pairs.At(row, index / 2),
            Paired(hn::ConcatEven(kFloats, high, low), hn::ConcatOdd(kFloats, high, low)));
    }
  }
  return pairs;
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
