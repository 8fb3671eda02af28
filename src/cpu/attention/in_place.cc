#include <cstring>

#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/in_place.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/in_place-inl.h"
#include "cpu/matmul/pairs-inl.h"
#include "cpu/matmul/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

struct FloatFma : InstructionDefaults {
  static HWY_INLINE Vec MulAdd(Vec left, Vec right, Vec sums) {
    return hn::MulAdd(left, right, sums);
  }
};

constexpr int kMostRows = FloatFma::kRows;
// Six rows of them, and the four words that each transposes at once, take 20 registers or 10.
constexpr int kKeyVectors = kRegisters / 16;
constexpr int kValueVectors = TileVectors<FloatFma>(kMostRows);

// Calls body(the first row, their count as a constant) on strips of even height.
template <class Body>
HWY_INLINE void ForEachStrip(int64_t rows, const Body& body) {
  for (int64_t row = 0, strips = DivideUp(rows, kMostRows); row < rows; --strips) {
    const int64_t height = strips == 1 ? rows - row : DivideUp(rows - row, strips);
    WithRowCount<kMostRows>(height, [&](auto count) { body(row, count); });
    row += height;
  }
}

// Element `which` of those that share each lane's 32 bits.
template <class T>
HWY_INLINE Vec FromWords(Vec lanes, int which) {
  const hn::RebindToUnsigned<FloatTag> words;
  const auto bits = hn::BitCast(words, lanes);
  if constexpr (std::is_same_v<T, BFloat16>) {
    return hn::BitCast(kFloats,
                       which == 0 ? hn::ShiftLeft<16>(bits) : bits & hn::Set(words, 0xFFFF0000));
  } else if constexpr (std::is_same_v<T, Float16>) {
    const hn::Rebind<uint16_t, FloatTag> halves;
    Float16 apart[kLanes];
    hn::StoreU(hn::TruncateTo(halves, which == 0 ? bits : hn::ShiftRight<16>(bits)), halves,
               &apart->bits);
    return Load(apart);
  } else {
    return lanes;
  }
}

// Keys are transposed in registers, four words of each at a time.
template <class T, int kRows, int kVectors>
HWY_NOINLINE HWY_FLATTEN void ScoreTile(const Matrix& queries, int64_t row, const T* keys,
                                        int64_t key_stride, float* scores, int64_t score_stride,
                                        Lookahead ahead) {
  constexpr int kPerWord = 4 / sizeof(T);
  const int64_t stride = key_stride / kPerWord, query_stride = queries.row_stride;
  const float* query = static_cast<const float*>(queries.data) + row * query_stride;
  const auto* word = reinterpret_cast<const float*>(keys);
  Tile<FloatFma, kRows, kVectors> tile;
  for (int64_t turns = queries.columns / (4 * kPerWord); turns > 0; --turns, word += 4) {
    ahead.Fetch(kVectors * kLanes * 16);
    Vec steps[kVectors][4];
    for (int vector = 0; vector < kVectors; ++vector)
      LoadTransposed(word + vector * kLanes * stride, stride, steps[vector]);
#pragma GCC unroll 8
    for (int step = 0; step < 4 * kPerWord; ++step) {
      tile.Step(query++, query_stride, [&](int vector) {
        return FromWords<T>(steps[vector][step / kPerWord], step % kPerWord);
      });
    }
  }
  tile.Write(scores, score_stride, kVectors * kLanes, false);
}

template <class T>
void Score(const Matrix& queries, const Matrix& keys, const Matrix& scores,
           const Lookahead& ahead) {
  const int64_t count = keys.rows, depth = keys.columns;
  const auto tile = [&](auto vectors, int64_t key, const T* from, int64_t stride) {
    ForEachStrip(queries.rows, [&](int64_t row, auto height) {
      ScoreTile<T, height.value, vectors.value>(queries, row, from, stride, scores.At(row, key),
                                                scores.row_stride,
                                                ahead.After(key * depth * sizeof(T)));
    });
  };
  constexpr std::integral_constant<int, kKeyVectors> kWide;
  constexpr std::integral_constant<int, 1> kNarrow;
  int64_t key = 0;
  for (; key + kWide * kLanes <= count; key += kWide * kLanes)
    tile(kWide, key, keys.At<T>(key), keys.row_stride);
  for (; key + kLanes <= count; key += kLanes) tile(kNarrow, key, keys.At<T>(key), keys.row_stride);
  if (key == count) return;
  // Nothing is read past the last key: a last tile overlaps the one before it, or repeats that key.
  if (key > 0) return tile(kNarrow, count - kLanes, keys.At<T>(count - kLanes), keys.row_stride);
  HWY_ALIGN T few[kLanes * kDepthBlock];
  for (int64_t i = 0; i < kLanes; ++i)
    std::memcpy(few + i * depth, keys.At<T>(std::min(i, count - 1)), depth * sizeof(T));
  tile(kNarrow, 0, few, depth);
}

// Goes on from the sums of the keys before `keys`. `weights` are floats, or with kPairs words that
// hold two.
template <class T, bool kPairs, int kRows, int kVectors>
HWY_NOINLINE HWY_FLATTEN void SumTile(const float* weights, int64_t weight_stride,
                                      const Matrix& values, Range keys, int64_t column, float* sums,
                                      int64_t sum_stride, Lookahead& lookahead) {
  const int64_t stride = values.row_stride, count = keys.size();
  const T* value = static_cast<const T*>(values.data) + keys.begin * stride + column;
  const auto run = [&]<class Instruction>(Instruction, const auto& load) {
    constexpr int64_t kStep = kPairs ? 2 : 1;
    HWY_ALIGN float carried[kRows][kVectors * kLanes];
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int row = i / kVectors, lane = i % kVectors * kLanes;
      Store(&carried[row][lane], keys.begin > 0 ? Load(sums + row * sum_stride + lane) : Zero());
    }
    Tile<Instruction, kRows, kVectors> tile(carried[0]);
    Lookahead ahead = lookahead;
    weights += keys.begin / kStep;
    for (int64_t steps = count / kStep; steps > 0; --steps, value += kStep * stride) {
      ahead.Fetch(kStep * kVectors * kLanes * sizeof(T));
      tile.Step(weights++, weight_stride, [&](int vector) { return load(vector, true); });
    }
    if (count % kStep != 0)
      tile.Step(weights, weight_stride, [&](int vector) { return load(vector, false); });
    tile.Write(sums, sum_stride, kVectors * kLanes, false);
    lookahead = ahead;
  };
#if HWY_TARGET == HWY_AVX3
  if constexpr (kPairs) {
    return run(PairDot(), [&](int vector, bool both) {
      const T* at = value + vector * kLanes;
      return PairedAcross(Load(at), both ? Load(at + stride) : Zero());
    });
  }
#endif
  if constexpr (!kPairs)
    run(FloatFma(), [&](int vector, bool) { return Load(value + vector * kLanes); });
}

template <class T, bool kPairs>
void Sum(const Matrix& weights, const Matrix& values, const Matrix& sums, const Lookahead& ahead) {
  ForEachStrip(weights.rows, [&](int64_t row, auto height) {
    const float* left = weights.At(row);
    int64_t stride = weights.row_stride;
#if HWY_TARGET == HWY_AVX3
    HWY_ALIGN float pairs[height.value][kDepthBlock / 2];
    if constexpr (kPairs) {
      for (int i = 0; i < height; ++i, left += stride) {
        for (int64_t key = 0; key < values.rows; key += 2 * kLanes) {
          const Vec later = key + kLanes < values.rows ? Load(left + key + kLanes) : Zero();
          Store(&pairs[i][key / 2], PairedAlong(Load(left + key), later));
        }
      }
      left = pairs[0], stride = kDepthBlock / 2;
    }
#endif
    // Values that are wider than a tile take a few keys at a time, so that they are read in order.
    const int64_t run = values.columns == kValueVectors * kLanes ? kDepthBlock : kInPlaceKeys;
    Lookahead fetching = ahead;
    for (int64_t first = 0; first < values.rows; first += run) {
      int64_t column = 0;
      const auto tiles = [&](auto vectors) {
        for (; column + vectors * kLanes <= values.columns; column += vectors * kLanes) {
          SumTile<T, kPairs, height.value, vectors.value>(
              left, stride, values, Range{0, values.rows}.From(first, run), column,
              sums.At(row, column), sums.row_stride, fetching);
        }
      };
      tiles(std::integral_constant<int, kValueVectors>());
      tiles(std::integral_constant<int, 1>());
    }
  });
}

}  // namespace

void ScoreInPlace(const Matrix& queries, const Matrix& keys, const Matrix& scores,
                  const Lookahead& ahead) {
  WithFloatType(keys.dtype, [&]<class T>(T) { Score<T>(queries, keys, scores, ahead); });
}

void SumInPlace(const Matrix& weights, const Matrix& values, const Matrix& sums, bool in_bfloat16,
                const Lookahead& ahead) {
  constexpr bool kHasPairs = HWY_TARGET == HWY_AVX3;
  WithFloatType(values.dtype, [&]<class T>(T) {
    in_bfloat16 ? Sum<T, kHasPairs>(weights, values, sums, ahead)
                : Sum<T, false>(weights, values, sums, ahead);
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
