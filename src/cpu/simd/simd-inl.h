// Vectors of floats, and loops over rows of any float dtype and any length.
#if defined(SEQFUSE_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_SIMD_INL_H_
#undef SEQFUSE_CPU_SIMD_INL_H_
#else
#define SEQFUSE_CPU_SIMD_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "base/copy.h"
#include "base/scalar.h"
#include "cpu/simd/highway_gaps-inl.h"
#include "platform/team.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

using FloatTag = hn::ScalableTag<float>;
using Vec = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloats;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
inline constexpr int kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vec Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vec Zero() { return hn::Zero(kFloats); }
HWY_INLINE float SumOfLanes(Vec v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }
HWY_INLINE float MaxOfLanes(Vec v) { return hn::GetLane(hn::MaxOfLanes(kFloats, v)); }

// The floats between rows of scratch: an odd number of cache lines, so that a column spreads over
// all the sets of a cache.
constexpr int64_t Pitch(int64_t width) { return RoundUp(width, 16) | 16; }

// Loads and stores that convert.

template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> LoadAs(Tag tag, const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(tag, from);
  } else if constexpr (std::is_same_v<T, BFloat16> && hn::MaxLanes(Tag()) == 8) {
    // One shuffle, where widening and shifting would take two turns from the multiply-add units.
    constexpr uint32_t kFirst = 0x0100'8080, kNext = 0x0202'0000;  // 0x80 gives a zero byte.
    const hn::Repartition<uint8_t, Tag> bytes;
    const hn::RebindToUnsigned<Tag> words;
    const auto places = hn::Set(words, kFirst) + hn::Iota(words, 0) * hn::Set(words, kNext);
    return hn::BitCast(
        tag, hn::TableLookupBytesOr0(hn::LoadDup128(bytes, reinterpret_cast<const uint8_t*>(from)),
                                     hn::BitCast(bytes, places)));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = hn::LoadU(hn::Rebind<uint16_t, Tag>(), &from->bits);
    return hn::BitCast(tag, hn::ShiftLeft<16>(hn::PromoteTo(hn::Rebind<uint32_t, Tag>(), bits)));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return LoadFloat16(tag, from);
  } else {  // Flags and random draws: unsigned integers, as floats.
    using Unsigned = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
    const auto narrow =
        hn::LoadU(hn::Rebind<Unsigned, Tag>(), reinterpret_cast<const Unsigned*>(from));
    return hn::ConvertTo(tag, hn::PromoteTo(hn::Rebind<int32_t, Tag>(), narrow));
  }
}

template <class T>
HWY_INLINE Vec Load(const T* from) {
  return LoadAs(kFloats, from);
}

// A float that is stored around the caches, which spares reading its line first. See Streams().
struct Streamed {
  float value;
};

template <class T>
HWY_INLINE void Store(T* to, Vec v) {
  if constexpr (std::is_same_v<T, float>) {
    hn::StoreU(v, kFloats, to);
  } else if constexpr (std::is_same_v<T, Streamed>) {
    hn::Stream(v, kFloats, &to->value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    StoreBFloat16(kFloats, to, v);
  } else {
    StoreFloat16(kFloats, to, v);
  }
}

template <class T>
HWY_NOINLINE Vec LoadByLane(const T* from, int64_t count) {
  T lanes[kLanes] = {};
  for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane < count) lanes[lane] = from[lane];
  }
  return Load(lanes);
}

template <class T>
HWY_NOINLINE void StoreByLane(T* to, int64_t count, Vec v) {
  HWY_ALIGN T lanes[kLanes];
  Store(lanes, v);
  for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane < count) to[lane] = lanes[lane];
  }
}

// A place in a row. Loops are written once against this interface, so a row's tail goes through
// the same arithmetic as its body, and nothing is read or written past its end.
struct Whole {
  int64_t index;

  template <class T>
  HWY_INLINE Vec Load(const T* row) const {
    return LoadAs(kFloats, row + index);
  }
  template <class T>
  HWY_INLINE void Store(T* row, Vec v) const {
    HWY_NAMESPACE::Store(row + index, v);
  }
  // `v` in the lanes that lie within the row, and `outside` in the others.
  HWY_INLINE Vec Within(Vec v, float /*outside*/ = 0) const { return v; }
};

struct Tail {
  int64_t index;
  int64_t count;  // Fewer than kLanes.

  template <class T>
  HWY_INLINE Vec Load(const T* row) const {
    if constexpr (std::is_same_v<T, float> && kMasksFloats) {
      return LoadFirst(kFloats, row + index, count);
    } else if constexpr (sizeof(T) <= 2 && kMasksNarrowLanes) {
      T lanes[32 / sizeof(T)];
      LoadFirstNarrow(row + index, count, lanes);
      return LoadAs(kFloats, lanes);
    } else {
      return LoadByLane(row + index, count);
    }
  }
  template <class T>
  HWY_INLINE void Store(T* row, Vec v) const {
    if constexpr (std::is_same_v<T, float> && kMasksFloats) {
      StoreFirst(kFloats, row + index, count, v);
    } else if constexpr (sizeof(T) == 2 && kMasksNarrowLanes) {
      T lanes[kLanes];
      HWY_NAMESPACE::Store(lanes, v);
      StoreFirstNarrow(lanes, count, row + index);
    } else {
      StoreByLane(row + index, count, v);
    }
  }
  HWY_INLINE void Store(Streamed* row, Vec v) const { Store(&row->value, v); }
  HWY_INLINE Vec Within(Vec v, float outside = 0) const {
    return hn::IfThenElse(hn::FirstN(kFloats, count), v, Splat(outside));
  }
};

// Calls body(place) on each vector of a row of `size`.
template <class Body>
HWY_INLINE HWY_FLATTEN void ForEachVector(int64_t size, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) body(Whole{index});
  if (index < size) body(Tail{index, size - index});
}

// The same, for a body that stores to `row`. Only whole cache lines can be streamed.
template <class T, class Body>
HWY_INLINE HWY_FLATTEN void ForEachVectorOf(const T* row, int64_t size, const Body& body) {
  if constexpr (std::is_same_v<T, Streamed>) {
    const int64_t head = std::min<int64_t>(size, -reinterpret_cast<uintptr_t>(row) % 64 / 4);
    const int64_t tail = head + RoundDown(size - head, 16);
    const auto edge = [&](Range part) {
      for (int64_t index = part.begin; index < part.end; index += kLanes - 1)
        body(Tail{index, part.From(index, kLanes - 1).size()});
    };
    edge({0, head});
    for (int64_t index = head; index < tail; index += kLanes) body(Whole{index});
    edge({tail, size});
  } else {
    ForEachVector(size, body);
  }
}

// Calls finish(place, compute(place)) on each vector of a row. An exponential is one chain of some
// 20 operations and 70 cycles, and a core looks too few operations ahead to overlap enough of them.
// So four are computed before any is stored, which lets the compiler weave them together.
template <class Compute, class Finish>
HWY_INLINE HWY_FLATTEN void MapVectors(int64_t size, const Compute& compute, const Finish& finish) {
  int64_t index = 0;
  for (; index + 4 * kLanes <= size; index += 4 * kLanes) {
    const Whole at[] = {{index}, {index + kLanes}, {index + 2 * kLanes}, {index + 3 * kLanes}};
    const decltype(compute(at[0])) results[] = {compute(at[0]), compute(at[1]), compute(at[2]),
                                                compute(at[3])};
#pragma GCC unroll 4
    for (int chain = 0; chain < 4; ++chain) finish(at[chain], results[chain]);
  }
  for (; index + kLanes <= size; index += kLanes) finish(Whole{index}, compute(Whole{index}));
  if (index < size) finish(Tail{index, size - index}, compute(Tail{index, size - index}));
}

// Calls body(place, sums), which adds to kSums running sums, and returns their totals. Alternate
// vectors go to separate sums, to hide the adder's latency.
template <int kSums, class Body>
HWY_INLINE HWY_FLATTEN std::array<float, kSums> SumOver(int64_t size, const Body& body) {
  constexpr int kChains = kSums == 1 ? 4 : 2;
  Vec sums[kChains][kSums];
  for (auto& chain : sums) {
    for (Vec& sum : chain) sum = Zero();
  }
  int64_t index = 0;
  for (; index + kChains * kLanes <= size; index += kChains * kLanes) {
    for (int chain = 0; chain < kChains; ++chain) body(Whole{index + chain * kLanes}, sums[chain]);
  }
  for (; index + kLanes <= size; index += kLanes) body(Whole{index}, sums[0]);
  if (index < size) body(Tail{index, size - index}, sums[1]);
  std::array<float, kSums> totals;
  for (int i = 0; i < kSums; ++i) {
    for (int chain = 1; chain < kChains; ++chain) sums[0][i] += sums[chain][i];
    totals[i] = SumOfLanes(sums[0][i]);
  }
  return totals;
}

// Calls body(T{}) with the element type of a float dtype of at most 32 bits.
template <class Body>
HWY_INLINE void WithFloatType(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat16:
      return body(Float16{});
    case DType::kNone:
    case DType::kBool:
    case DType::kInt32:
    case DType::kInt64:
    case DType::kFloat64:
      break;
  }
  Fail<ErrorCode::kUnimplemented>("the kernel does not take ", DType{dtype});
}

// For a piece of a row that is too short for the hardware to see it coming. Null is skipped.
template <class T>
HWY_INLINE void PrefetchRow(const T* row, int64_t size) {
  for (int64_t i = 0; row && i < size; i += 64 / sizeof(T)) __builtin_prefetch(row + i, 0, 2);
  asm volatile("");  // Or GCC drops the calls to any function that does nothing else.
}

template <class From, class To>
HWY_INLINE void CopyRow(const From* from, To* to, int64_t size) {
  ForEachVectorOf(to, size, [=](auto at) { at.Store(to, at.Load(from)); });
}

HWY_INLINE void AddRow(const float* from, float* to, int64_t size) {
  ForEachVector(size, [=](auto at) { at.Store(to, at.Load(to) + at.Load(from)); });
}

HWY_INLINE void FillRow(float* row, int64_t size, float value = 0) {
  ForEachVector(size, [=](auto at) { at.Store(row, Splat(value)); });
}

// Whether a tensor's rows should be written as Streamed: they are float32 and mostly whole cache
// lines, and the whole is too large to be in any cache when it is next read.
bool Streams(const Tensor& tensor);

// CopyRow() to such a tensor, if `streams`.
HWY_INLINE void SaveRow(const float* from, float* to, int64_t size, bool streams) {
  streams ? CopyRow(from, reinterpret_cast<Streamed*>(to), size) : CopyRow(from, to, size);
}

// CopyStrip(), with vectors wherever both strips are dense floats.
void CopyFloats(Strip from, Strip to, int64_t count, bool add = false);

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
