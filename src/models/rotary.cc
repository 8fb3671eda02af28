// Values are rounded to float32 where transformers rounds them, since a far position magnifies the
// difference.
#include "models/rotary.h"

#include <cmath>
#include <numbers>

namespace seqfuse::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

double PositiveOr(const Json& value, double otherwise) {
  return value ? value.Positive() : otherwise;
}

// A config may leave these at 0.
double NonZeroOr(const Json& value, double otherwise) {
  return value && value.Number() != 0 ? value.Positive() : otherwise;
}

// transformers 5 has "rope_parameters", for each type of layer if the family has two bases.
// Version 4 has "rope_scaling", and fields of their own for the bases.
Json ParametersOf(const Family& family, bool is_local) {
  const Json old = family.config["rope_scaling"], given = family.config["rope_parameters"];
  if (!family.model["config"]["local_rotary_base"]) return old && old.Dump() != "{}" ? old : given;
  if (given) {
    given.ForEachMember([](const std::string& key, const Json& value) {
      if (key != kGlobalLayer && key != kLocalLayer)
        FailToSupport(value, "set for no type of layer");
    });
  }
  const Json own = given[std::string(is_local ? kLocalLayer : kGlobalLayer)];
  const bool is_scaled = !is_local || family.Setting("scales_local_rotary").FlagOr(true);
  return is_scaled ? own.PatchedWith(old) : own;
}

double BaseOf(const Family& family, const Json& parameters, bool is_local) {
  if (const Json base = parameters["rope_theta"]) return base.Positive();
  const Json local = is_local ? family.Setting("local_rotary_base") : Json();
  return (local ? local : family.Setting("rotary_base")).Positive();
}

// Positions a radian, for each pair of features.
std::vector<float> Periods(double base, int64_t rotated) {
  std::vector<float> periods;
  for (int64_t i = 0; i < rotated; i += 2)
    periods.push_back(static_cast<float>(std::pow(double(float(base)), float(i) / float(rotated))));
  return periods;
}

std::vector<float> Reciprocals(std::vector<float> values) {
  for (float& value : values) value = 1 / value;
  return values;
}

}  // namespace

Rotary::Rotary(const Family& family, bool is_local, int64_t head_dim)
    : max_positions_(family.Size("positions")) {
  const Json parameters = ParametersOf(family, is_local);
  const Json named = parameters[parameters["rope_type"] ? "rope_type" : "type"];
  const std::string given = named.TextOr("default");
  const std::string type = family.model["rotary_aliases"][given].TextOr(given);
  base_ = BaseOf(family, parameters, is_local);

  // Most families' own code for the default type rotates the whole head, whatever the config says.
  const bool may_be_partial = type != "default" || family.Setting("is_partly_rotary").FlagOr(false);
  const Json own_share = parameters["partial_rotary_factor"];
  const Json share = own_share ? own_share : family.Field("partial_rotary_factor");
  const double fraction = may_be_partial ? PositiveOr(share, 1) : 1;
  Require(fraction <= 1, share.name(), " must be at most 1, got ", fraction);
  const auto partial = static_cast<int64_t>(double(head_dim) * fraction);
  rotated_ = type == "proportional" ? head_dim : partial;
  frequencies_ = Reciprocals(Periods(base_, rotated_));
  Require(Range{1, head_dim + 1}.contains(width()), family.config.name(),
          ": rotary heads must have an even size, got ", rotated_);

  const Json factor = parameters["factor"];
  const auto original = [&] {
    constexpr const char* kName = "original_max_position_embeddings";
    const Json length = family.Field(kName) ? family.Field(kName) : parameters[kName];
    return length ? length.Integer({2, kSizes.end}) : max_positions_;
  };
  const auto stretch = [&] {
    return PositiveOr(factor, double(max_positions_) / double(original()));
  };
  const auto reach = [&](double positions) {
    max_positions_ = std::max(max_positions_, int64_t(std::min(positions, double(kSizes.end))));
  };
  if (type == "linear") {
    for (float& frequency : frequencies_) frequency /= float(factor.Positive());
  } else if (type == "ntk") {
    if (parameters["mixed_b"]) FailToSupport(parameters["mixed_b"], "set");
    Require(factor.Number() >= 1, factor.name(), " must be at least 1, got ", factor.Number());
    frequencies_ = Reciprocals(Periods(base_ * factor.Positive(), rotated_));
    for (float& frequency : frequencies_)
      frequency /= float(std::pow(factor.Positive(), 2 / double(rotated_)));
  } else if (type == "proportional") {
    for (float& frequency : frequencies_) frequency /= float(PositiveOr(factor, 1));
    std::fill(frequencies_.begin() + partial / 2, frequencies_.end(), 0);
  } else if (type == "dynamic") {
    Require(rotated_ > 2, named.name(), " is dynamic, which needs heads of more than 2 features");
    growth_ = factor.Positive();
    steady_length_ = max_positions_;
    reach(growth_ * double(steady_length_));
  } else if (type == "yarn") {
    ScaleByYarn(parameters, stretch(), double(original()));
    reach(stretch() * double(original()));
  } else if (type == "longrope") {
    ScaleByLongRope(parameters, stretch(), original());
  } else if (type == "llama3") {
    ScaleByLlama3(parameters, double(original()));
  } else if (type != "default") {
    FailToSupport(named, given);
  }
  if (family.Setting("most_positions")) reach(double(family.Size("most_positions")));
}

// Pairs that turn often within the original length keep their frequency, and those that turn
// seldom are slowed by the whole factor. A ramp joins the two.
void Rotary::ScaleByYarn(const Json& parameters, double factor, double original) {
  const auto pair_that_turns = [&](double times) {
    return double(rotated_) * std::log(original / (times * kTurn)) / (2 * std::log(base_));
  };
  double low = pair_that_turns(NonZeroOr(parameters["beta_fast"], 32));
  double high = pair_that_turns(NonZeroOr(parameters["beta_slow"], 1));
  if (parameters["truncate"].FlagOr(true)) low = std::floor(low), high = std::ceil(high);
  low = std::max(low, 0.0), high = std::min(high, double(rotated_ - 1));
  if (low == high) high += 0.001;
  const std::vector<float> periods = Periods(base_, rotated_);
  for (size_t i = 0; i < periods.size(); ++i) {
    const float kept = 1 - std::clamp((float(i) - float(low)) / float(high - low), 0.0f, 1.0f);
    frequencies_[i] = 1 / (float(factor) * periods[i]) * (1 - kept) + frequencies_[i] * kept;
  }

  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double above = NonZeroOr(parameters["mscale"], 0);
  const double below = NonZeroOr(parameters["mscale_all_dim"], 0);
  const double suggested = above > 0 && below > 0 ? gain(above) / gain(below) : gain(1);
  magnitude_ = float(PositiveOr(parameters["attention_factor"], suggested));
}

// Each pair has a factor of its own, from one list for short samples and another for long ones.
void Rotary::ScaleByLongRope(const Json& parameters, double factor, int64_t original) {
  const auto slowed_by = [&](const Json& factors) {
    std::vector<float> periods = Periods(base_, rotated_);
    Require(factors.size() == std::ssize(periods), factors.name(), " must have ", periods.size(),
            " entries, got ", factors.size());
    for (int64_t i = 0; i < factors.size(); ++i) periods[i] *= float(factors.At(i).Positive());
    return Reciprocals(periods);
  };
  frequencies_ = slowed_by(parameters["short_factor"]);
  long_frequencies_ = slowed_by(parameters["long_factor"]);
  steady_length_ = original;
  const double gain = std::sqrt(1 + std::log(std::max(factor, 1.0)) / std::log(double(original)));
  magnitude_ = float(PositiveOr(parameters["attention_factor"], gain));
}

// As yarn, but the ramp goes by the number of turns, and not by the pair's index.
void Rotary::ScaleByLlama3(const Json& parameters, double original) {
  const auto factor = float(parameters["factor"].Positive());
  const double low = parameters["low_freq_factor"].Positive();
  const double high = parameters["high_freq_factor"].Positive();
  for (float& frequency : frequencies_) {
    const float wavelength = 1 / frequency * float(kTurn);
    if (wavelength > float(original / low)) {
      frequency /= factor;
    } else if (wavelength >= float(original / high)) {
      const float kept = (1 / wavelength * float(original) - float(low)) / float(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

std::vector<float> Rotary::FrequenciesPast(int64_t length) const {
  if (growth_ == 0) return long_frequencies_;
  const float stretch = float(growth_) * float(length) / float(steady_length_) - float(growth_ - 1);
  const auto power = float(std::pow(double(stretch), double(rotated_) / double(rotated_ - 2)));
  return Reciprocals(Periods(float(base_) * power, rotated_));
}

void Rotary::Angles(std::span<const int64_t> positions, std::span<const int64_t> lengths,
                    float* cos, float* sin) const {
  const int64_t half = std::ssize(frequencies_);
  std::vector<float> scaled;
  int64_t scaled_for = 0;
  for (size_t token = 0; token < positions.size(); ++token, cos += 2 * half, sin += 2 * half) {
    const bool is_steady = lengths[token] <= steady_length_;
    if (!is_steady && lengths[token] != scaled_for)
      scaled = FrequenciesPast(scaled_for = lengths[token]);
    for (int64_t i = 0; i < half; ++i) {
      const float angle = float(positions[token]) * (is_steady ? frequencies_ : scaled)[i];
      cos[i] = cos[half + i] = std::cos(angle) * magnitude_;
      sin[i] = sin[half + i] = std::sin(angle) * magnitude_;
    }
  }
}

}  // namespace seqfuse::models
