// Integer helpers for extents and offsets.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/fail.h"

namespace seqfuse {

constexpr int64_t DivideUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return DivideUp(value, unit) * unit; }
constexpr int64_t RoundDown(int64_t value, int64_t unit) { return value / unit * unit; }

// No tensor or workspace has this many elements, so a few such sizes can be added and scaled by a
// dtype's size without overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 56;

template <class Factors = std::initializer_list<int64_t>>
int64_t CheckedProduct(const Factors& factors) {
  int64_t product = 1;
  bool empty = false;
  for (const int64_t factor : factors) {
    empty |= factor == 0;  // The other extents of an empty tensor still enter strides.
    if (__builtin_mul_overflow(product, std::max<int64_t>(factor, 1), &product) ||
        product > kMaxElements) {
      Fail("the product of the sizes overflows");
    }
  }
  return empty ? 0 : product;
}

// A half-open interval.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool contains(int64_t index) const { return begin <= index && index < end; }
  constexpr Range operator+(int64_t shift) const { return {begin + shift, end + shift}; }
  constexpr Range operator-(int64_t shift) const { return {begin - shift, end - shift}; }

  // Part `index` of `count` nearly equal parts, which start at multiples of `grain` from begin.
  constexpr Range Part(int64_t index, int64_t count, int64_t grain = 1) const {
    const int64_t grains = DivideUp(size(), grain);
    return {std::min(end, begin + grains * index / count * grain),
            std::min(end, begin + grains * (index + 1) / count * grain)};
  }
  // The first `limit` indices from `start` on.
  constexpr Range From(int64_t start, int64_t limit) const {
    return {start, std::min(end, start + limit)};
  }
};

constexpr Range Intersect(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// The smallest range that holds both; {0, 0} if they are empty.
constexpr Range Cover(Range a, Range b) {
  if (b.empty()) return a.empty() ? Range() : a;
  if (a.empty()) return b;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

}  // namespace seqfuse
