#include "models/generation/sampler.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "base/arithmetic.h"
#include "base/dropout.h"

namespace seqfuse::models {
namespace {

using cpu::kLogitRun;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr double kLargestFloat = std::numeric_limits<float>::max();

float Saturated(double value) { return float(std::clamp(value, -kLargestFloat, kLargestFloat)); }

std::span<const float> RunOf(std::span<const float> logits, int64_t run) {
  const std::span rest = logits.subspan(run * kLogitRun);
  return rest.first(std::min(std::ssize(rest), kLogitRun));
}

// The index at which the running sum passes this fraction of the total. Its weight is not 0.
int64_t IndexAt(std::span<const float> weights, double fraction) {
  const double goal = fraction * std::accumulate(weights.begin(), weights.end(), 0.0);
  int64_t index = 0;
  for (double sum = weights[0]; sum <= goal && index + 1 < std::ssize(weights);)
    sum += weights[++index];
  return index;
}

// From 0 to just short of 1, by enough that its product with a sum is below that sum.
double Fraction(uint32_t high, uint32_t low) {
  return double(uint64_t{high} << 16 | low >> 16) * 0x1p-48;
}

float KthLargestOf(std::vector<float>& values, int64_t k) {
  std::ranges::nth_element(values, values.begin() + k - 1, std::greater());
  return values[k - 1];
}

}  // namespace

Sampler::Sampler(const Sampling& sampling, std::span<const int64_t> text, int64_t prompt_length,
                 int64_t vocabulary_size)
    : sampling_(sampling),
      chosen_(uint32_t(std::ssize(text) - prompt_length)),
      is_seen_(sampling.repetition_penalty != 1 ? vocabulary_size : 0),
      maxima_(DivideUp(vocabulary_size, kLogitRun)),
      sums_(maxima_.size()) {
  constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
  for (const int64_t token : text.first(prompt_length))
    prompt_hash_ = (prompt_hash_ + token + 1) * kOddMultiplier;
  for (const int64_t token : text) Note(token);
}

int64_t Sampler::Choose(std::span<float> logits) {
  Penalize(logits);
  Require(kernels_->find_maxima(logits, maxima_.data()),
          "the model gave a logit that is not finite; its weights may be damaged");
  const int64_t token = sampling_.temperature == 0 ? Likeliest(logits) : Sample(logits);
  Note(token);
  ++chosen_;
  return token;
}

void Sampler::Note(int64_t token) {
  if (is_seen_.empty() || is_seen_[token]) return;
  seen_.push_back(token);
  is_seen_[token] = true;
}

void Sampler::Penalize(std::span<float> logits) const {
  const double penalty = sampling_.repetition_penalty;
  for (const int64_t token : seen_) {
    float& logit = logits[token];
    if (std::isfinite(logit)) logit = Saturated(logit < 0 ? logit * penalty : logit / penalty);
  }
}

int64_t Sampler::Likeliest(std::span<const float> logits) const {
  const int64_t run = std::ranges::max_element(maxima_) - maxima_.begin();
  return std::to_address(std::ranges::max_element(RunOf(logits, run))) - logits.data();
}

// top_p keeps a token if those that are likelier weigh less than that share. So this draws from
// all, and tests the token that it drew. If that fails, so would any less likely one: it draws
// again from the likelier ones, whose weights the test has just summed. Each try halves the weight
// that lies outside, on average.
int64_t Sampler::Sample(std::span<const float> logits) {
  const float top = std::ranges::max(maxima_);
  const float scale = std::max(Saturated(1 / sampling_.temperature), 0x1p-126f);
  const bool limits = Range{1, std::ssize(logits)}.contains(sampling_.top_k);
  cpu::Weighing weighing = {top, scale, limits ? KthLargest(logits, sampling_.top_k) : -kInfinity};
  const double nucleus = sampling_.top_p * Weigh(logits, weighing);

  if (sampling_.min_p > 0) {
    const float floor = Saturated(top + sampling_.temperature * std::log(sampling_.min_p));
    weighing.floor = std::max(weighing.floor, floor);
    Weigh(logits, weighing);
  }
  for (uint32_t attempt = 0;; ++attempt) {
    const int64_t token = Draw(logits, weighing, attempt);
    if (sampling_.top_p == 1 || logits[token] == top) return token;
    weighing.floor = std::nextafter(logits[token], kInfinity);
    if (Weigh(logits, weighing) < nucleus) return token;
  }
}

// It is at least the k-th largest of any subset, which few logits reach. The runs' maxima make the
// best one. If they are too few, it takes about as many logits as will then reach the bound.
float Sampler::KthLargest(std::span<const float> logits, int64_t k) {
  const auto enough = size_t(std::sqrt(double(k) * double(logits.size())));
  const std::span<const float> subset = k <= std::ssize(maxima_) ? maxima_ : logits.first(enough);
  candidates_.assign(subset.begin(), subset.end());
  const float bound = KthLargestOf(candidates_, k);
  candidates_.clear();
  for (int64_t run = 0; run < std::ssize(maxima_); ++run) {
    if (maxima_[run] < bound) continue;
    for (const float logit : RunOf(logits, run)) {
      if (logit >= bound) candidates_.push_back(logit);
    }
  }
  return KthLargestOf(candidates_, k);
}

double Sampler::Weigh(std::span<const float> logits, cpu::Weighing weighing) {
  kernels_->sum_weights(logits, maxima_.data(), weighing, sums_.data());
  return std::accumulate(sums_.begin(), sums_.end(), 0.0);
}

// First a run, and then a token within it.
int64_t Sampler::Draw(std::span<const float> logits, cpu::Weighing weighing,
                      uint32_t attempt) const {
  const Philox::Words bits =
      Philox::Generate({chosen_, attempt, uint32_t(prompt_hash_), uint32_t(prompt_hash_ >> 32)},
                       {uint32_t(sampling_.seed), uint32_t(sampling_.seed >> 32)});
  const int64_t run = IndexAt(sums_, Fraction(bits[0], bits[1]));
  const std::span own = RunOf(logits, run);
  std::array<float, kLogitRun> weights = {};
  std::ranges::transform(own, weights.begin(), [&](float logit) {
    return logit < weighing.floor ? 0 : std::exp(weighing.scale * (logit - maxima_[run]));
  });
  return run * kLogitRun +
         IndexAt(std::span(weights).first(own.size()), Fraction(bits[2], bits[3]));
}

}  // namespace seqfuse::models
