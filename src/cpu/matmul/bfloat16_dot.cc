// The microkernel of AVX-512's bfloat16 dot product, which takes two steps of depth at once.
//
// The instruction is two fused multiply-adds, of the high halves and then of the low ones. So where
// both operands hold bfloat16 values, it gives the very bits of the float32 product. A pair has the
// earlier depth in its high half, and is moved about as a float.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/bfloat16_dot.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/tile-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

struct PairDot {
  // Highway has it only from 1.2 on, and then only in a target that would double our code.
  static HWY_INLINE Vec MulAdd(Vec left, Vec right, Vec sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(left.raw), "v"(right.raw));
    return sums;
  }
};

namespace {

// Intel's cores have the instruction too, but take longer over it than over the two multiply-adds.
bool HasFastDot() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

HWY_INLINE Vec Paired(Vec earlier, Vec later) {
  const auto words = hn::BitCast(hn::RebindToUnsigned<FloatTag>(), later);
  return hn::Or(earlier, hn::BitCast(kFloats, hn::ShiftRight<16>(words)));
}

// Pairs each two rows; `to` may start at or before `from`. An odd depth ends in `filler`.
void PairRows(const Matrix from, const Matrix to, float filler) {
  for (int64_t row = 0; row < from.rows; row += 2) {
    const float* earlier = from.At(row);
    const float* later = row + 1 < from.rows ? from.At(row + 1) : nullptr;
    ForEachVector(from.columns, [=, pairs = to.At(row / 2)](auto at) {
      at.Store(pairs, Paired(at.Load(earlier), later ? at.Load(later) : Splat(filler)));
    });
  }
}

// An odd depth ends in -0 here and in +0 on the left: adding their product changes no sum, not even
// -0.
void PackRight(const Matrix& right, const Matrix& packed) {
  Matrix wide = right;
  if (!IsInFloat32Panels(right)) {
    wide = Matrix::Panels(packed.data, right.rows, right.columns);
    Pack(right, wide);
  }
  for (int64_t column = 0; column < wide.columns; column += kPanelWidth) {
    PairRows({wide.At(0, column), wide.rows, kPanelWidth, kPanelWidth},
             {packed.At(0, column), packed.rows, kPanelWidth, kPanelWidth}, -0.0f);
  }
}

void PackLeft(const Matrix& given, const Matrix& packed) {
  const Matrix left = given, pairs = packed;  // Copies, which no store can change.
  if (left.column_stride != 1) return PairRows(left.Transposed(), pairs.Transposed(), 0);
  const int64_t depth = left.columns;
  for (int64_t row = 0; row < left.rows; ++row) {
    const float* from = left.At(row);
    PrefetchRow(left.At(row + 4), depth);
    const auto load = [=](int64_t index) {
      if (index + kLanes <= depth) return Load(from + index);
      return Tail{index, std::max<int64_t>(depth - index, 0)}.Load(from);
    };
    for (int64_t index = 0; index < depth; index += 2 * kLanes) {
      const Vec low = load(index), high = load(index + kLanes);
      Store(pairs.At(row) + index / 2,
            Paired(hn::ConcatEven(kFloats, high, low), hn::ConcatOdd(kFloats, high, low)));
    }
  }
}

}  // namespace

constinit const Microkernel kBFloat16Dot = {
    .precision = Precision::kExact,
    .values = DType::kBFloat16,
    .has_features = HasFastDot,
    // With less, pairing the operands costs more than it saves.
    .least_rows = 8 * kTileRows + 1,
    .least_depth = 96,
    .tile_rows = kTileRows,
    .tile_columns = kTileColumns,
    .depth_interleave = 2,
    .pack_left = PackLeft,
    .pack_right = PackRight,
    .multiply = MultiplyStrips<PairDot>};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
