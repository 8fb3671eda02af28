// Rotating and rounding activations to int8, as base/int8_format.h lays down. Every instruction set
// does the same operations on each value, in the same order, and so gets the same integers.
#include <numeric>

#include "base/int8_format.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/quantize.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/microkernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

using WordTag = hn::RebindToUnsigned<FloatTag>;
using Words = hn::Vec<WordTag>;
constexpr WordTag kWords;
constexpr int kBlockVectors = kRotatedBlock / kLanes;

// Each lane's partner, which lies kDistance away.
template <int kDistance, class Tag>
HWY_INLINE Vec Partners(Tag tag, hn::Vec<Tag> v) {
  if constexpr (kDistance == 1) {
    return hn::Shuffle2301(v);
  } else if constexpr (kDistance == 2) {
    return hn::Shuffle1032(v);
  } else if constexpr (kDistance == 4) {
    return hn::SwapAdjacentBlocks(v);
  } else {
    return hn::ConcatLowerUpper(tag, v, v);
  }
}

// A block's rotation is one chain of some 45 cycles, and a core looks too few operations ahead to
// overlap enough of them. So this many blocks go through each stage together, in half the
// registers.
constexpr int kWovenBlocks = std::max(1, kRegisters / 2 / kBlockVectors);

// The stages of the Hadamard transform that stay within a vector: (a, b) becomes (a + b, a - b).
template <int kDistance = 1, int kVectors>
HWY_INLINE void WithinVectors(Vec (&v)[kVectors]) {
  if constexpr (kDistance < kLanes) {
    static constexpr auto kSigns = [] {
      std::array<float, kLanes> signs = {};
      for (int lane = 0; lane < kLanes; ++lane) signs[lane] = (lane & kDistance) != 0 ? -1 : 1;
      return signs;
    }();
#pragma GCC unroll 16
    for (Vec& one : v)
      one = hn::MulAdd(one, Load(kSigns.data()), Partners<kDistance>(kFloats, one));
    WithinVectors<2 * kDistance>(v);
  }
}

// Returns the larger of `range` and the results' magnitudes. Compared as integers, NaN is largest.
template <int kBlocks, class Factors>
HWY_INLINE Words RotateBlocks(const float* from, const Factors& factors, float* to, Words range) {
  constexpr int kVectors = kBlocks * kBlockVectors;
  Vec v[kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; ++i) v[i] = Load(from + i * kLanes) * factors(i * kLanes);
  WithinVectors(v);
#pragma GCC unroll 4
  for (int distance = 1; distance < kBlockVectors; distance *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      if ((i & distance) != 0) continue;
      const Vec low = v[i], high = v[i + distance];
      v[i] = low + high;
      v[i + distance] = low - high;
    }
  }
  Words sizes[kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; ++i) {
    Store(to + i * kLanes, v[i]);
    sizes[i] = hn::BitCast(kWords, hn::Abs(v[i]));
  }
#pragma GCC unroll 4
  for (int distance = 1; distance < kVectors; distance *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i + distance < kVectors; i += 2 * distance)
      sizes[i] = hn::Max(sizes[i], sizes[i + distance]);
  }
  return hn::Max(range, sizes[0]);
}

// In 16 sums, however wide a vector is.
HWY_INLINE float ProductWithMeans(const float* from, int64_t depth, const RunBalance* balance) {
  constexpr int64_t kSums = 16;
  HWY_ALIGN float sums[kSums] = {};
  ForEachVector(depth, [&](auto at) {
    const Vec means = Load(&balance->means[at.index]);
    float* sum = sums + at.index % kSums;
    Store(sum, Load(sum) + at.Load(from) * means);
  });
  return std::accumulate(sums, sums + kSums, 0.0f);
}

// One token's run, between its rotation and its rounding.
struct RotatedRun {
  HWY_ALIGN float values[kInt8Run];
  float scale, inverse, shared;

  template <bool kBalanced>
  HWY_INLINE void Rotate(const float* from, int64_t depth, const RunBalance* balance,
                         const float* upcoming) {
    Words range = hn::BitCast(kWords, Splat(kLeastInt8Range));
    int64_t first = 0;
    const auto factors = [&](int64_t at) {
      return Load(kBalanced ? &balance->factors[first + at]
                            : &kRotationFactors[at % kRotatedBlock]);
    };
    const auto rotate = [&](auto blocks) {
      for (constexpr int64_t kSize = blocks.value * kRotatedBlock; first + kSize <= depth;
           first += kSize) {
        PrefetchRow(upcoming + first, kSize);
        range = RotateBlocks<blocks.value>(from + first, factors, values + first, range);
      }
    };
    rotate(std::integral_constant<int, kWovenBlocks>());
    if constexpr (kWovenBlocks > 2) rotate(std::integral_constant<int, 2>());
    if constexpr (kWovenBlocks > 1) rotate(std::integral_constant<int, 1>());
    if (first < depth) {
      FillRow(values + first, kRotatedBlock);
      CopyRow(from + first, values + first, depth - first);
      range = RotateBlocks<1>(values + first, factors, values + first, range);
    }
    const auto largest = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kWords, range)));
    scale = largest * (1 / kLargestInt8) + largest * 0;  // The second term makes infinity NaN.
    inverse = kLargestInt8 / largest;
    shared = kBalanced && balance->has_means != 0 ? ProductWithMeans(from, depth, balance) : 0;
  }

  template <bool kUnsigned>
  HWY_INLINE void Round(int64_t depth, float* words) const {
    // Adding this rounds to an integer, and leaves that plus 128 in the lowest byte.
    constexpr float kRounder = 0x1p23f + 128;
    constexpr uint32_t kExcess = std::bit_cast<uint32_t>(0x1p23f) ^ (kUnsigned ? 0 : 0x80808080);
    constexpr int64_t kQuarter = kRotatedBlock / 4;
    const Vec factor = Splat(inverse);
    words[0] = scale;
    words[1] = shared;
    words += kInt8HeaderWords;
    for (int64_t first = 0; first < depth; first += kRotatedBlock) {
      for (int64_t lane = 0; lane < kQuarter; lane += kLanes, words += kLanes) {
        const auto byte = [&](int64_t quarter) {
          const Vec scaled = Load(values + first + quarter * kQuarter + lane) * factor;
          return hn::BitCast(kWords, scaled + Splat(kRounder));
        };
        const Words quads = byte(0) ^ hn::ShiftLeft<8>(byte(1)) ^ hn::ShiftLeft<16>(byte(2)) ^
                            hn::ShiftLeft<24>(byte(3)) ^ hn::Set(kWords, kExcess);
        Store(words, hn::BitCast(kFloats, quads));
      }
    }
  }
};

// A run's scale takes some 60 cycles to find, in which the next row is rotated.
template <bool kUnsigned, bool kBalanced>
HWY_NOINLINE HWY_FLATTEN void Quantize(const Matrix left, const RunBalance* balance,
                                       const Matrix packed) {
  constexpr int64_t kAhead = 4;  // The rows may lie in another core's cache.
  RotatedRun runs[2];
  for (int64_t first = 0; first < left.columns; first += kInt8Run) {
    const int64_t depth = std::min(kInt8Run, left.columns - first);
    const int64_t word = PanelLines(Layout::kQuads, first);
    if constexpr (kBalanced) PrefetchRow(balance[first / kInt8Run].factors.data(), depth);
    for (int64_t row = 0; row < std::min(kAhead, left.rows); ++row)
      PrefetchRow(left.At(row, first), depth);
    for (int64_t row = 0; row <= left.rows; ++row) {
      if (row < left.rows) {
        runs[row % 2].Rotate<kBalanced>(left.At(row, first), depth,
                                        kBalanced ? balance + first / kInt8Run : nullptr,
                                        left.At(std::min(row + kAhead, left.rows - 1), first));
      }
      if (row > 0) runs[1 - row % 2].Round<kUnsigned>(depth, packed.At(row - 1, word));
    }
  }
}

// Null if it has none.
const RunBalance* BalanceFor(const Matrix& right) {
  const RunBalance* runs = right.balance().runs;
  return right.rows > 0 && runs->applies != 0 ? runs : nullptr;
}

template <bool kUnsigned>
void Quantize(const Matrix& left, const Matrix& right, const Matrix& packed) {
  const RunBalance* balance = BalanceFor(right);
  balance ? Quantize<kUnsigned, true>(left, balance, packed)
          : Quantize<kUnsigned, false>(left, balance, packed);
}

}  // namespace

void QuantizeRows(const Matrix& left, const Matrix& right, const Matrix& packed) {
  Quantize<false>(left, right, packed);
}
void QuantizeRowsUnsigned(const Matrix& left, const Matrix& right, const Matrix& packed) {
  Quantize<true>(left, right, packed);
}

bool QuantizesAlike(const Matrix& one, const Matrix& other) {
  return BalanceFor(one) == BalanceFor(other);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
