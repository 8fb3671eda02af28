// How kernels read and write tensors. The dtype and the layout are run-time values, so a kernel is
// compiled once. That costs about 40 instructions a pack, and an H100 has time for 160 with each 16
// bytes it moves, so the busiest kernels are also compiled for whole packs of each dtype.
#pragma once

#include <cmath>
#include <utility>

#include "cuda/runtime/launch.h"

namespace seqfuse::cuda {

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kNan = __builtin_nanf("");

// Eight neighbours in a row: 16 bytes of 16-bit data.
struct Pack {
  static constexpr int kSize = 8;
  float value[kSize];

  SEQFUSE_DEVICE float& operator[](int i) { return value[i]; }
  SEQFUSE_DEVICE float operator[](int i) const { return value[i]; }
};

// The pack of element(0) to element(7).
template <class Element>
SEQFUSE_DEVICE Pack PackOf(const Element& element) {
  Pack pack;
  SEQFUSE_UNROLL
  for (int i = 0; i < Pack::kSize; ++i) pack[i] = element(i);
  return pack;
}
SEQFUSE_DEVICE Pack Splat(float value) {
  return PackOf([&](int) { return value; });
}
SEQFUSE_DEVICE Pack operator+(const Pack& a, const Pack& b) {
  return PackOf([&](int i) { return a[i] + b[i]; });
}
SEQFUSE_DEVICE Pack operator*(const Pack& a, const Pack& b) {
  return PackOf([&](int i) { return a[i] * b[i]; });
}
SEQFUSE_DEVICE Pack operator*(const Pack& a, float b) { return a * Splat(b); }
SEQFUSE_DEVICE float Sum(const Pack& a) {
  return ((a[0] + a[1]) + (a[2] + a[3])) + ((a[4] + a[5]) + (a[6] + a[7]));
}

// A pack as it lies in memory. 16-bit data fills only `low`.
struct RawPack {
  Words low, high;

  SEQFUSE_DEVICE uint32_t& operator[](int i) { return i < 4 ? low.word[i] : high.word[i - 4]; }
  SEQFUSE_DEVICE uint32_t operator[](int i) const { return i < 4 ? low.word[i] : high.word[i - 4]; }
};

// For ragged ends, odd addresses and strided rows.
SEQFUSE_COLD RawPack Gather(const char* first, int64_t step, int count, bool wide) {
  RawPack raw = {};
  SEQFUSE_UNROLL
  for (int i = 0; i < Pack::kSize; ++i, first += step) {
    if (i >= count) break;
    if (wide) {
      raw[i] = *reinterpret_cast<const uint32_t*>(first);
    } else {
      raw[i / 2] |= uint32_t{*reinterpret_cast<const uint16_t*>(first)} << (16 * (i % 2));
    }
  }
  return raw;
}
SEQFUSE_COLD void Scatter(RawPack raw, char* first, int64_t step, int count, bool wide) {
  SEQFUSE_UNROLL
  for (int i = 0; i < Pack::kSize; ++i, first += step) {
    if (i >= count) break;
    if (wide) {
      *reinterpret_cast<uint32_t*>(first) = raw[i];
    } else {
      *reinterpret_cast<uint16_t*>(first) = static_cast<uint16_t>(raw[i / 2] >> (16 * (i % 2)));
    }
  }
}

struct AnyType {};

// A tensor of up to four axes. Indices go to the last axes, and axes that it lacks are broadcast.
// Writes honour AddTo(). Past the end of a row, packs read as zeros and are not written; that is
// everywhere in a tensor that is left out.
struct View {
  char* data = nullptr;
  int64_t strides[4] = {};  // In bytes.
  int64_t width = 0;
  DType dtype = DType::kNone;
  bool adds = false;
  bool dense_rows = false;

  View() = default;
  View(const Tensor& tensor) {  // NOLINT(google-explicit-constructor)
    if (!tensor) return;
    data = static_cast<char*>(tensor.data), dtype = tensor.dtype, adds = tensor.accumulate;
    for (int axis = -tensor.ndim(); axis < 0; ++axis)
      strides[4 + axis] = tensor.strides[axis] * SizeOf(dtype);
    width = tensor.ndim() > 0 ? tensor.shape[-1] : 1;
    dense_rows = strides[3] == SizeOf(dtype);
  }

  constexpr explicit operator bool() const { return dtype != DType::kNone; }

  template <class T = char, class... Index>
  SEQFUSE_DEVICE T* At(Index... index) const {
    [[maybe_unused]] int axis = 4 - static_cast<int>(sizeof...(Index));
    int64_t offset = 0;
    ((offset += static_cast<int64_t>(index) * strides[axis++]), ...);
    return reinterpret_cast<T*>(data + offset);
  }
  // The part that starts at this element.
  template <class... Index>
  SEQFUSE_DEVICE View From(Index... index) const {
    View part = *this;
    part.data = At(index...);
    return part;
  }

  // Single elements.

  template <class... Index>
  SEQFUSE_DEVICE int64_t Integer(Index... index) const {
    return dtype == DType::kInt32 ? *At<int32_t>(index...) : *At<int64_t>(index...);
  }
  template <class... Index>
  SEQFUSE_DEVICE bool Flag(Index... index) const {
    return *At<uint8_t>(index...) != 0;
  }
  // Zero if the tensor is left out.
  template <class... Index>
  SEQFUSE_DEVICE float Get(Index... index) const {
    if (dtype == DType::kNone) return 0;
    if (wide()) return *At<float>(index...);
    const uint16_t bits = *At<uint16_t>(index...);
    return dtype == DType::kBFloat16 ? AsFloat(uint32_t{bits} << 16) : WidenHalf(bits);
  }
  template <class... Index>
  SEQFUSE_DEVICE void Set(float value, Index... index) const {
    if (dtype == DType::kNone) return;
    if (adds) value += Get(index...);
    if (wide()) {
      *At<float>(index...) = value;
    } else {
      *At<uint16_t>(index...) =
          static_cast<uint16_t>(dtype == DType::kBFloat16 ? NarrowPair(BFloat16{}, value, 0)
                                                          : NarrowPair(Float16{}, value, 0));
    }
  }

  // Packs. A thread waits for a fetch only when it widens it, so it can have several under way.
  // A type other than AnyType promises HasWholePacks() of that type.

  bool HasWholePacks(DType of) const {
    const int64_t starts = reinterpret_cast<intptr_t>(data) | strides[0] | strides[1] | strides[2];
    return !*this ||
           (dtype == of && dense_rows && width % Pack::kSize == 0 && starts % sizeof(Words) == 0);
  }

  template <class T = AnyType>
  SEQFUSE_DEVICE RawPack Fetch(int64_t row, int64_t column) const {
    RawPack raw = {};
    if (column >= width) return raw;
    const char* first = PackAt<T>(row, column);
    if (!IsWhole<T>(first, column))
      return Gather(first, strides[3], Clamp(width - column, 0, Pack::kSize), wide());
    raw.low = reinterpret_cast<const Words*>(first)[0];
    if (Holds<T, float>()) raw.high = reinterpret_cast<const Words*>(first)[1];
    return raw;
  }
  template <class T = AnyType>
  SEQFUSE_DEVICE Pack Widen(const RawPack& raw) const {
    if (Holds<T, float>()) return PackOf([&](int i) { return AsFloat(raw[i]); });
    if (Holds<T, Float16>())
      return PackOf([&](int i) { return WidenHalf(uint16_t(raw[i / 2] >> (16 * (i % 2)))); });
    return PackOf(
        [&](int i) { return AsFloat(i % 2 == 0 ? raw[i / 2] << 16 : raw[i / 2] & 0xFFFF0000); });
  }
  template <class T = AnyType>
  SEQFUSE_DEVICE Pack Load(int64_t row, int64_t column) const {
    return Widen<T>(Fetch<T>(row, column));
  }

  // Overwrites, even if the tensor is added to.
  template <class T = AnyType>
  SEQFUSE_DEVICE void Put(const RawPack& raw, int64_t row, int64_t column) const {
    if (column >= width) return;
    char* first = PackAt<T>(row, column);
    if (!IsWhole<T>(first, column))
      return Scatter(raw, first, strides[3], Clamp(width - column, 0, Pack::kSize), wide());
    reinterpret_cast<Words*>(first)[0] = raw.low;
    if (Holds<T, float>()) reinterpret_cast<Words*>(first)[1] = raw.high;
  }
  template <class T = AnyType>
  SEQFUSE_DEVICE void Store(Pack pack, int64_t row, int64_t column) const {
    if (column >= width) return;
    if (adds) pack = pack + Load<T>(row, column);
    RawPack raw;
    SEQFUSE_UNROLL
    for (int i = 0; i < Pack::kSize; ++i) raw[i] = AsBits(pack[i]);
    if (!Holds<T, float>())
      raw.low = Holds<T, Float16>() ? Narrow<Float16>(pack) : Narrow<BFloat16>(pack);
    Put<T>(raw, row, column);
  }

 private:
  template <class Promised, class T>
  SEQFUSE_DEVICE bool Holds() const {
    constexpr DType kWanted = kDTypeOf<T>;
    return std::is_same_v<Promised, AnyType> ? dtype == kWanted : std::is_same_v<Promised, T>;
  }
  SEQFUSE_DEVICE bool wide() const { return Holds<AnyType, float>(); }
  template <class T>
  SEQFUSE_DEVICE char* PackAt(int64_t row, int64_t column) const {
    return std::is_same_v<T, AnyType> ? At(row, column)
                                      : data + row * strides[2] + column * sizeof(T);
  }
  template <class T>
  SEQFUSE_DEVICE bool IsWhole(const char* first, int64_t column) const {
    return !std::is_same_v<T, AnyType> || (dense_rows && column + Pack::kSize <= width &&
                                           reinterpret_cast<uintptr_t>(first) % sizeof(Words) == 0);
  }
  template <class T>
  static SEQFUSE_DEVICE Words Narrow(const Pack& pack) {
    return {{NarrowPair(T{}, pack[0], pack[1]), NarrowPair(T{}, pack[2], pack[3]),
             NarrowPair(T{}, pack[4], pack[5]), NarrowPair(T{}, pack[6], pack[7])}};
  }
};

// Calls body(T{}) if all the views have whole packs of the first one's type T, and else
// body(AnyType{}).
template <class Body>
void WithPackType(std::initializer_list<View> views, const Body& body) {
  const DType dtype = views.begin()->dtype;
  const auto is_whole = [&](const View& view) { return view.HasWholePacks(dtype); };
  if (!std::ranges::all_of(views, is_whole)) return body(AnyType{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  return dtype == DType::kFloat16 ? body(Float16{}) : body(float{});
}

// Scratch whose rows start at multiples of 16 bytes, as whole packs and cuBLAS's best kernels need.
inline Tensor PaddedScratch(Context& context, DType dtype, Shape shape) {
  const int64_t width = std::exchange(shape[-1], RoundUp(shape[-1], Pack::kSize));
  return context.Scratch(dtype, shape).Slice(-1, 0, width);
}

}  // namespace seqfuse::cuda
