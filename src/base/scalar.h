// Single elements of each dtype.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "seqfuse/tensor.h"

namespace seqfuse {

constexpr float Widen(BFloat16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }

constexpr float Widen(Float16 x) {
  const uint32_t sign = (x.bits & 0x8000U) << 16;
  const uint32_t magnitude = x.bits & 0x7FFFU;
  if (magnitude < 0x0400) {  // Subnormal: a count of 2^-24.
    return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(float(magnitude) * 0x1p-24f));
  }
  const uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  return std::bit_cast<float>(sign | ((magnitude << 13) + (rebias << 23)));
}

// Drops the low `dropped` bits, rounding to nearest even.
constexpr uint32_t RoundBits(uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

constexpr BFloat16 ToBFloat16(float x) {
  return {static_cast<uint16_t>(x != x ? 0x7FC0 : RoundBits(std::bit_cast<uint32_t>(x), 16))};
}

constexpr Float16 ToFloat16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  const auto magnitude = std::bit_cast<float>(bits & 0x7FFFFFFFU);
  uint32_t half = 0x7E00;
  if (magnitude < 0x1p-14f) {
    // Next to 0.5, floats are 2^-24 apart, so the addition rounds to a subnormal half.
    half = std::bit_cast<uint32_t>(magnitude + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  } else if (magnitude < 65520.0f) {
    half = RoundBits(std::bit_cast<uint32_t>(magnitude) - ((127U - 15U) << 23), 13);
  } else if (x == x) {
    half = 0x7C00;
  }
  return {static_cast<uint16_t>(half | ((bits >> 16) & 0x8000))};
}

template <class To, class From>
constexpr To Convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_class_v<From>) {
    return Convert<To>(Widen(x));
  } else if constexpr (std::is_same_v<To, Float16>) {
    return ToFloat16(static_cast<float>(x));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return ToBFloat16(static_cast<float>(x));
  } else {
    return static_cast<To>(x);
  }
}

// Calls body(T{}) with the element type of `dtype`.
template <class Body>
void WithElementType(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kBool:
      return body(bool{});
    case DType::kInt32:
      return body(int32_t{});
    case DType::kInt64:
      return body(int64_t{});
    case DType::kFloat16:
      return body(Float16{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
    case DType::kNone:
      return;
  }
}

// Entry `i` of an int32 or int64 vector.
inline int64_t IndexAt(const Tensor& vector, int64_t i) {
  return vector.dtype == DType::kInt32 ? vector.at<int32_t>(i) : vector.at<int64_t>(i);
}

// The dtype of sums, statistics and cell states.
constexpr DType AccumulatorOf(DType data) {
  return data == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

}  // namespace seqfuse
