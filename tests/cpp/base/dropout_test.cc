#include "base/dropout.h"

#include <gtest/gtest.h>

#include <set>

#include "support/random_tensors.h"

namespace seqfuse::test {
namespace {

// The known-answer vectors that Random123 publishes for Philox4x32-10.
TEST(Philox, MatchesThePublishedVectors) {
  using Words = Philox::Words;
  EXPECT_EQ(Philox::Generate({0, 0, 0, 0}, {0, 0}),
            (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(Philox::Generate({~0U, ~0U, ~0U, ~0U}, {~0U, ~0U}),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(
      Philox::Generate({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0}),
      (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(Dropout, EveryCoordinateGivesItsOwnMask) {
  const auto mask = [](int64_t seed, DropoutSite site, int64_t layer, MaskRow row,
                       int64_t first = 0) {
    const Dropout dropout(Tensor(&seed, {}), site, layer, 0.5, true);
    std::vector<double> factors(64);
    for (int64_t i = 0; i < 64; ++i) factors[i] = dropout.Factor(row, first + i);
    return factors;
  };
  using enum DropoutSite;
  const std::vector masks = {mask(1, kHidden, 0, {0}),
                             mask(2, kHidden, 0, {0}),
                             mask(1 + (int64_t{1} << 32), kHidden, 0, {0}),
                             mask(1, kLinear, 0, {0}),
                             mask(1, kHidden, 1, {0}),
                             mask(1, kHidden, 0, {1}),
                             mask(1, kHidden, 0, {int64_t{2} << 32}),
                             mask(1, kHidden, 0, {0, 1}),
                             mask(1, kHidden, 0, {0, 0, 1}),
                             mask(1, kHidden, 0, {0}, 32)};
  EXPECT_EQ(std::set(masks.begin(), masks.end()).size(), masks.size());
}

TEST(Dropout, KeepsTheMeanAtEveryRateBelowOne) {
  const int64_t seed = 1;
  const auto mean_factor = [&](double rate) {
    const Dropout dropout(Tensor(&seed, {}), DropoutSite::kLinear, 0, rate, true);
    return dropout.kept * (Dropout::kDraws - dropout.threshold) / Dropout::kDraws;
  };
  for (const double rate : {1e-9, 1e-5, 0.1, 0.5, 0.999, 0.99999, 1 - 1e-12})
    EXPECT_DOUBLE_EQ(mean_factor(rate), 1) << rate;
  EXPECT_EQ(mean_factor(1), 0);
}

}  // namespace
}  // namespace seqfuse::test
