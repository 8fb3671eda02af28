#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "base/scalar.h"
#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

TEST(Tensor, ViewsShareMemory) {
  std::vector<float> data(24);
  std::iota(data.begin(), data.end(), 0.0f);
  const Tensor whole(data.data(), {2, 12});
  const Tensor view = whole.Unflattened(1, 3, 4).Transposed(0, 2).Slice(0, 1, 2).Select(1, 2);
  EXPECT_EQ(Concat(view), "float32[2, 2]");
  EXPECT_EQ(Values(view), (std::vector<double>{9, 21, 10, 22}));
  EXPECT_THROW(whole.Slice(1, 10, 3), Error);
  EXPECT_THROW(whole.Select(2, 0), Error);
  EXPECT_THROW(Tensor(data.data(), {int64_t{1} << 40, int64_t{1} << 40}), Error);
  EXPECT_THROW(Tensor(data.data(), {-1}), Error);
}

// Every finite value converts back to itself, and every midpoint goes to its even neighbour.
template <class Narrow>
void ExpectRoundsToNearestEven(uint16_t infinity) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = Widen(Narrow{bits}), high = Widen(Narrow{uint16_t(bits + 1)});
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(Convert<Narrow>(-low).bits, bits | 0x8000);
    ASSERT_EQ(Convert<Narrow>(middle).bits, bits + bits % 2);
    ASSERT_EQ(Convert<Narrow>(std::nextafter(middle, low)).bits, bits);
    ASSERT_EQ(Convert<Narrow>(std::nextafter(middle, high)).bits, bits + 1);
  }
  EXPECT_EQ(Convert<Narrow>(std::numeric_limits<float>::max()).bits, infinity);
  EXPECT_TRUE(std::isinf(Widen(Narrow{infinity})));
  EXPECT_TRUE(std::isnan(Widen(Convert<Narrow>(std::bit_cast<float>(0x7F800001U)))));
}

TEST(Scalars, Float16RoundsToNearestEven) {
  ExpectRoundsToNearestEven<Float16>(0x7C00);
  EXPECT_EQ(Widen(Float16{0x3C00}), 1);
  EXPECT_EQ(Widen(Float16{1}), 0x1p-24f);
}

TEST(Scalars, BFloat16RoundsToNearestEven) { ExpectRoundsToNearestEven<BFloat16>(0x7F80); }

TEST(PackedWeight, OwnsItsDataAndUnpacksExactly) {
  Random random(0, DType::kBFloat16);
  const Tensor weight = random.Normal({37, 11});
  const std::vector<double> values = Values(weight);
  const PackedWeight packed(weight);
  Assign(weight, std::vector<double>(values.size()));
  EXPECT_EQ(Values(packed), values);
  EXPECT_THROW(packed.Transposed(), Error);
}

}  // namespace
}  // namespace seqfuse::test
