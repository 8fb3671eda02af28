// The sampler and the drafter, with no model.
#include "models/generation/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "models/generation/drafter.h"
#include "support/expect_error.h"

namespace seqfuse::test {
namespace {

using models::Drafter;
using models::Sampler;
using models::Sampling;
using Ids = std::vector<int64_t>;

std::vector<float> Logits(int64_t size) {
  std::mt19937 random(size);
  std::vector<float> logits(size);
  for (float& logit : logits) logit = std::normal_distribution<float>(-5, 2)(random);
  return logits;
}

// By sorting, as the filters are defined.
std::vector<double> Probabilities(const std::vector<float>& logits, const Sampling& sampling) {
  Ids order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](int64_t token) { return logits[token]; });
  if (sampling.top_k > 0) order.resize(std::min(sampling.top_k, std::ssize(order)));
  const auto weight = [&](int64_t token) {
    return std::exp((logits[token] - logits[order[0]]) / sampling.temperature);
  };
  double total = 0, kept = 0;
  for (const int64_t token : order) total += weight(token);
  std::vector<double> probabilities(logits.size());
  for (const int64_t token : order) {
    if (kept > 0 && (kept >= sampling.top_p * total || weight(token) < sampling.min_p)) break;
    kept += probabilities[token] = weight(token);
  }
  for (double& probability : probabilities) probability /= kept;
  return probabilities;
}

TEST(Sampler, DrawsFromTheFilteredDistribution) {
  constexpr int kDraws = 10'000;
  for (const int64_t size : {1, 7, 128, 701}) {
    for (const Sampling& sampling : std::initializer_list<Sampling>{
             {.temperature = 1},
             {.temperature = 0.4, .seed = 1},
             {.temperature = 3, .top_k = 4},
             {.temperature = 2, .top_k = 50},
             {.temperature = 1, .top_p = 0.8},
             {.temperature = 5, .top_p = 0.05},
             {.temperature = 1, .top_p = 0},
             {.temperature = 1, .min_p = 0.1},
             {.temperature = 1, .min_p = 1},
             {.temperature = 1.5, .top_k = 30, .top_p = 0.7, .min_p = 0.2},
             {.temperature = 1e-300},
             {.temperature = 1e300, .top_k = 9}}) {
      std::vector<float> logits = Logits(size);
      Sampler sampler(sampling, Ids{0}, 1, size);
      std::vector<int> counts(size);
      for (int draw = 0; draw < kDraws; ++draw) ++counts.at(sampler.Choose(logits));

      // Pearson's statistic, with the rare tokens in one bin.
      const std::vector<double> probabilities = Probabilities(logits, sampling);
      double statistic = 0, bins = 1, rare_count = 0, rare_expected = 0;
      for (int64_t token = 0; token < size; ++token) {
        const double expected = kDraws * probabilities[token];
        ASSERT_TRUE(expected > 0 || counts[token] == 0) << size << ": " << token;
        if (expected < 5) {
          rare_count += counts[token], rare_expected += expected;
        } else {
          statistic += std::pow(counts[token] - expected, 2) / expected, ++bins;
        }
      }
      statistic += std::pow(rare_count - rare_expected, 2) / std::max(rare_expected, 5.0);
      EXPECT_LT(statistic, bins + 5 * std::sqrt(2 * bins)) << size << ", " << sampling.temperature;
    }
  }
}

TEST(Sampler, TakesTheFirstOfTheLikeliestAfterThePenalty) {
  const auto choose = [](Sampler& sampler, float offset) {
    std::vector<float> logits(300, offset - 50);
    logits[299] = logits[140] = logits[141] = offset;
    logits[3] = offset - 1;
    return sampler.Choose(logits);
  };
  for (const float offset : {10.f, -10.f}) {
    Sampler plain({}, Ids{140}, 1, 300),
        penalized({.repetition_penalty = 1.5}, Ids{140, 140}, 1, 300);
    EXPECT_EQ(choose(plain, offset), 140);
    for (const int64_t expected : {141, 299, 3, 140})
      EXPECT_EQ(choose(penalized, offset), expected);
  }
}

TEST(Sampler, RefusesLogitsThatAreNotFinite) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (const int64_t token : {0, 130, 700}) {
      std::vector<float> logits = Logits(701);
      logits[token] = bad;
      ExpectError([&] { Sampler({.repetition_penalty = 2}, Ids{0}, 1, 701).Choose(logits); },
                  "finite");
    }
  }
}

Ids DraftOf(const Drafter& drafter, const Ids& text, int64_t limit = 99, int64_t samples = 1) {
  Ids draft;
  drafter.Draft(text, limit, samples, draft);
  return draft;
}

TEST(Drafter, FollowsTheLongestMatchAndRepeatsAPeriod) {
  const Ids text = {1, 2, 3, 4, 5, 6, 7, 8, 9, 6, 0, 1, 2, 3, 4, 5, 6};
  EXPECT_EQ(DraftOf(Drafter(text), text, 2), (Ids{7, 8}));
  const Ids loop = {1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2};
  EXPECT_EQ(DraftOf(Drafter(loop), loop, 5), (Ids{1, 2, 1, 2, 1}));
  for (const Ids& novel : {Ids{1}, Ids{1, 2, 3}}) EXPECT_EQ(DraftOf(Drafter(novel), novel), Ids{});
}

TEST(Drafter, DraftsMuchOnlyWhereItComesTrue) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  Ids text = {0};
  Drafter drafter(text);
  size_t drafted = 0;
  for (int i = 0; i < 2000; ++i) {  // Matches abound in a small alphabet, and mean nothing.
    text.push_back(int64_t(random() % 30));
    drafter.Follow(text);
    drafted += DraftOf(drafter, text).size();
  }
  EXPECT_LT(drafted, 200U);
  for (int i = 0; i < 100; ++i) {
    text.push_back(int64_t{text[i]});
    drafter.Follow(text);
  }
  EXPECT_EQ(DraftOf(drafter, text), Ids(&text[100], &text[100 + Drafter::kLongestDraft]));
  // A full batch has no idle arithmetic.
  EXPECT_LT(std::ssize(DraftOf(drafter, text, 99, 32)), Drafter::kLongestDraft);
}

}  // namespace
}  // namespace seqfuse::test
