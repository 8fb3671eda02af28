#include "models/pooling.h"

#include <cmath>
#include <numeric>

#include "models/checkpoint.h"

namespace seqfuse::models {
namespace {

// In the order of Pooling.
constexpr std::array kNames = {"cls",          "max",       "mean",  "mean_sqrt_len_tokens",
                               "weightedmean", "lasttoken", "pooler"};

}  // namespace

Pooling PoolingNamed(std::string_view name) {
  const auto* const found = std::ranges::find(kNames, name);
  if (found != kNames.end()) return static_cast<Pooling>(found - kNames.begin());
  Fail("pooling must be one of ", Listed({kNames.begin(), kNames.end()}), ", got '", name, "'");
}

const char* NameOf(Pooling mode) { return kNames.at(static_cast<size_t>(mode)); }

void Pool(Pooling mode, const float* states, std::span<const int64_t> places, int64_t origin,
          std::span<float> pooled) {
  const size_t count = places.size(), width = pooled.size();
  const auto weight_of = [&](size_t token) {
    return float(mode == Pooling::kWeightedMean ? places[token] - origin + 1 : 1);
  };
  float total = weight_of(0);
  for (size_t i = 0; i < width; ++i) pooled[i] = total * states[i];
  for (size_t token = 1; token < count; ++token) {
    const float* row = states + token * width;
    const float weight = weight_of(token);
    total += weight;
    if (mode == Pooling::kMax) {
      for (size_t i = 0; i < width; ++i)
        pooled[i] = row[i] > pooled[i] || std::isnan(row[i]) ? row[i] : pooled[i];
    } else {
      for (size_t i = 0; i < width; ++i) pooled[i] += weight * row[i];
    }
  }
  if (mode == Pooling::kMax) return;
  for (float& value : pooled) value /= mode == Pooling::kMeanSqrtLength ? std::sqrt(total) : total;
}

void Normalize(std::span<float> embedding) {
  const double squares =
      std::inner_product(embedding.begin(), embedding.end(), embedding.begin(), 0.0);
  const auto length = static_cast<float>(std::max(std::sqrt(squares), 1e-12));
  for (float& value : embedding) value /= length;
}

}  // namespace seqfuse::models
