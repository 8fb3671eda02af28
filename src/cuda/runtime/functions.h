// Activations, and sums over the threads that share a row.
#pragma once

#include "cuda/runtime/view.h"
#include "seqfuse/options.h"

namespace seqfuse::cuda {

inline constexpr float kLog2E = 1.4426950408889634f;

SEQFUSE_DEVICE float Sigmoid(float x) { return Reciprocal(1 + Exp2(-kLog2E * x)); }

struct ValueAndSlope {
  float value, slope;
};

// Abramowitz and Stegun's 7.1.26 is within 1e-7 of the normal distribution in half the instructions
// of erff(), and has the density as a factor.
SEQFUSE_DEVICE ValueAndSlope Gelu(float x) {
  const float bell = Exp2(-0.5f * kLog2E * x * x);
  const float t = Reciprocal(1 + 0.23164189f * fabsf(x));
  const float tail =
      bell * t *
      (0.127414796f +
       t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
  const float below = x < 0 ? tail : 1 - tail;
  return {x * below, below + 0.39894228f * x * bell};
}

// x * sigmoid(inner), given the slope of `inner`.
SEQFUSE_DEVICE ValueAndSlope SelfGated(float x, float inner, float inner_slope) {
  const float gate = Sigmoid(inner);
  return {x * gate, gate + x * gate * (1 - gate) * inner_slope};
}

SEQFUSE_DEVICE ValueAndSlope GeluTanh(float x) {
  constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;  // Twice tanh's argument.
  const float square = fminf(x * x, 1e4f);  // The gate is 0 or 1 long before this overflows.
  return SelfGated(x, x * (kLinear + kCubic * square), kLinear + 3 * kCubic * square);
}

// The compiler drops whichever half is not used.
struct Activated {
  SEQFUSE_DEVICE Activated(Activation activation, const Pack& pack) {
    const auto apply = [&](const auto& function) {
      SEQFUSE_UNROLL
      for (int i = 0; i < Pack::kSize; ++i) {
        const ValueAndSlope result = function(pack[i]);
        value[i] = result.value, slope[i] = result.slope;
      }
    };
    if (activation == Activation::kRelu) {
      apply([](float x) { return ValueAndSlope{x < 0 ? 0 : x, x <= 0 ? 0.0f : 1.0f}; });
    } else if (activation == Activation::kGelu) {
      apply([](float x) { return Gelu(x); });
    } else if (activation == Activation::kGeluTanh) {
      apply([](float x) { return GeluTanh(x); });
    } else if (activation == Activation::kSilu) {
      apply([](float x) { return SelfGated(x, x, 1); });
    } else {
      apply([](float x) { return ValueAndSlope{x, 1}; });
    }
  }

  Pack value, slope;
};

struct TwoSums {
  float first = 0, second = 0;
};

// The start of shared memory that TeamSum() uses for a team of more than a warp.
inline constexpr int kTeamSumBytes = kBlock / kWarp * sizeof(TwoSums);

// Over each team of `lanes` neighbours, a power of two. The whole block calls it.
SEQFUSE_DEVICE TwoSums TeamSum(TwoSums sums, int lanes) {
  for (int bit = Min(lanes, kWarp) / 2; bit > 0; bit /= 2) {
    sums.first += FromPartner(sums.first, bit);
    sums.second += FromPartner(sums.second, bit);
  }
  if (lanes <= kWarp) return sums;
  auto* of_warp = reinterpret_cast<TwoSums*>(SharedMemory());
  SyncBlock();
  if (Lane() == 0) of_warp[Warp()] = sums;
  SyncBlock();
  const int warps = lanes / kWarp, first = Warp() & -warps;
  sums = {};
  for (int warp = first; warp < first + warps; ++warp)
    sums.first += of_warp[warp].first, sums.second += of_warp[warp].second;
  return sums;
}

// Of a row. The mean is held as two floats, so one far from zero costs no accuracy.
struct Moments {
  float pivot = 0, offset = 0;
  float variance = 0;
  float inverse_deviation = 1;

  // A row whose squares overflow is measured again in this unit.
  static constexpr float kSmallUnit = 0x1p-80f;

  // From the sums of unit * x - pivot and of its square.
  static SEQFUSE_DEVICE Moments Of(float pivot, TwoSums sums, float inverse_width, float epsilon,
                                   float unit = 1) {
    const float offset = sums.first * inverse_width, back = unit == 1 ? 1 : 1 / kSmallUnit;
    const float variance = Max(sums.second * inverse_width - offset * offset, 0);  // Keeps NaN.
    return {pivot * back, offset * back, variance * back * back,
            variance == 0 ? rsqrtf(epsilon) : rsqrtf(variance + epsilon * unit * unit) * unit};
  }
  static SEQFUSE_DEVICE Moments Known(float mean, float variance, float epsilon) {
    return {mean, 0, variance, rsqrtf(variance + epsilon)};
  }

  SEQFUSE_DEVICE float Normalize(float x) const { return (x - pivot - offset) * inverse_deviation; }
  // `means` are those over the row of `gradient` and of gradient * normalized. A gradient that is a
  // product is a RoundedProduct(), since an exact one would not cancel with its mean.
  SEQFUSE_DEVICE float Backward(float gradient, float normalized, TwoSums means) const {
    return (gradient - means.first - normalized * means.second) * inverse_deviation;
  }
};

}  // namespace seqfuse::cuda
