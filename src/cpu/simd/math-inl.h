// Transcendental functions and activations on vectors. A NaN goes in and comes out of each.
// The polynomials are minimax fits, each with its error beside it.
#if defined(SEQFUSE_CPU_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_MATH_INL_H_
#undef SEQFUSE_CPU_MATH_INL_H_
#else
#define SEQFUSE_CPU_MATH_INL_H_
#endif

#include <numbers>

#include "cpu/simd/simd-inl.h"
#include "seqfuse/options.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
HWY_INLINE Vec Polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Splat(c0);
  } else {
    return hn::MulAdd(Polynomial(x, rest...), x, Splat(c0));
  }
}

// min(x, limit), but a NaN stays. x86 returns the second operand for one; NEON returns the number.
HWY_INLINE Vec AtMost(Vec x, Vec limit) {
  return HWY_ARCH_X86 ? hn::Min(limit, x) : hn::IfThenElse(x > limit, limit, x);
}
HWY_INLINE Vec AtLeast(Vec x, Vec limit) {
  return HWY_ARCH_X86 ? hn::Max(limit, x) : hn::IfThenElse(x < limit, limit, x);
}

// n = round(kFactor * x / ln 2), and 2^n, for n from -127 (giving 0) to 128 (giving infinity).
struct PowerOfTwo {
  Vec exponent;
  Vec value;
};
template <int kFactor = 1>
HWY_INLINE PowerOfTwo NearestPowerOfTwo(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it, with a float's bias, in the low bits.
  const Vec shifter = Splat(0x1.8p23f + 127);
  const Vec shifted = hn::MulAdd(x, Splat(kFactor * std::numbers::log2e_v<float>), shifter);
  const auto bits = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<FloatTag>(), shifted));
  return {shifted - shifter, hn::BitCast(kFloats, bits)};
}

// e^(kFactor * x) = scale * mantissa, for exponents from -88 to 89. The factor is a power of two or
// its negative, so it folds exactly into the constants.
struct Exponential {
  Vec scale;
  Vec mantissa;
  Vec fraction;  // mantissa - 1, without cancelling.
};
template <int kFactor>
HWY_INLINE Exponential SplitExp(Vec x) {
  constexpr float k = kFactor, k2 = k * k, k4 = k2 * k2;
  const PowerOfTwo power = NearestPowerOfTwo<kFactor>(x);
  // ln 2 in two parts; the first has few enough bits for its multiples to be exact.
  Vec r = hn::NegMulAdd(power.exponent, Splat(0x1.63p-1f / k), x);
  r = hn::NegMulAdd(power.exponent, Splat(static_cast<float>(std::numbers::ln2 - 0x1.63p-1) / k),
                    r);
  // (e^kr - 1) / r for |kr| <= ln(2) / 2, to 1.4e-8 of itself.
  const Vec slope = Polynomial(r, k, k2 * 0.499999981f, k2 * k * 0.166665432f, k4 * 0.0416672018f,
                               k4 * k * 0.00836658034f, k4 * k2 * 0.00138825101f);
  return {power.value, hn::MulAdd(slope, r, Splat(1)), slope * r};
}

// e^x for x <= 0, and exactly 0 below -88. It spends two operations fewer than SplitExp() on an
// error of |x| / 2^24, which is largest where the result matters least.
HWY_INLINE Vec ExpOfNonPositive(Vec x) {
  x = AtLeast(x, Splat(-88));
  if constexpr (HWY_TARGET == HWY_SSE4) {  // Without a fused multiply-add, r would lose more bits.
    const Exponential e = SplitExp<1>(x);
    return e.scale * e.mantissa;
  }
  const PowerOfTwo power = NearestPowerOfTwo(x);
  const Vec r = hn::MulSub(x, Splat(std::numbers::log2e_v<float>), power.exponent);
  // 2^r for |r| <= 1/2, to 9.2e-8 of itself.
  return power.value * Polynomial(r, 1.0f, 0.693146978f, 0.240222421f, 0.0555073374f,
                                  0.00967151265f, 0.00132647271f);
}

// e^-x. At the lower limit the scale is infinite and the mantissa positive, so it is infinite too.
HWY_INLINE Vec Odds(Vec x) {
  const Exponential e = SplitExp<-1>(AtMost(AtLeast(x, Splat(-88.8f)), Splat(88)));
  return e.scale * e.mantissa;
}

HWY_INLINE Vec Sigmoid(Vec x) { return Splat(1) / (Odds(x) + Splat(1)); }

// ExpOfNonPositive() for any x. It is infinite from 88.4 on.
HWY_INLINE Vec Exp(Vec x) { return ExpOfNonPositive(AtMost(x, Splat(89))); }

// ln(1 + e^x) = max(x, 0) + ln(1 + e^-|x|), and ln(1 + e) = 2 artanh(e / (2 + e)). That quotient is
// at most 1/3, where the series ends within 2e-8 of itself.
HWY_INLINE Vec Softplus(Vec x) {
  const Vec e = Odds(hn::Abs(x)), s = e / (e + Splat(2));
  const Vec series =
      Polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9, 2.0f / 11, 2.0f / 13);
  return hn::MulAdd(s, series, AtLeast(x, Zero()));
}

// (e^2x - 1) / (e^2x + 1), with the numerator formed so that nothing cancels near 0.
HWY_INLINE Vec Tanh(Vec x) {
  const Exponential e = SplitExp<2>(AtMost(AtLeast(x, Splat(-10)), Splat(10)));
  const Vec numerator = hn::MulAdd(e.scale, e.fraction, e.scale - Splat(1));
  return numerator / (numerator + Splat(2));
}

// An activation's value and slope. The compiler drops whichever goes unused.
struct Activated {
  Vec value;
  Vec slope;
};

HWY_INLINE Activated Gelu(Vec x) {
  // The normal distribution's tail beyond |x| is the bell curve times a function that is nearly
  // polynomial in u. The fit is within 1.3e-8 of the tail, and within 1e-5 of its size. The curve
  // is steepest at 0, where u has next to no rounding error.
  const Vec bell = ExpOfNonPositive(Splat(-0.5f) * x * x);
  const Vec u = hn::Abs(x) / (hn::Abs(x) + Splat(4));
  const Vec tail = bell * Polynomial(u, 0.5f, -1.59577012f, 2.40422821f, -2.1060493f, 0.865724146f,
                                     0.138265371f, -0.297182202f, 0.0907838643f);
  const Vec cdf = hn::IfThenElse(x < Zero(), tail, Splat(1) - tail);
  constexpr auto kDensityAtZero =
      static_cast<float>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  return {x * cdf, hn::MulAdd(x * bell, Splat(kDensityAtZero), cdf)};
}

// GELU to within 4e-4, in a third of the operations: max(x, 0) - |x| * tail(|x|). The tail's eighth
// root is close to a cubic, which is made to end at `limit`. An infinity gives NaN.
struct RoughGelu {
  float limit, linear, square, cube;

  HWY_INLINE Vec operator()(Vec x) const {
    const Vec size = hn::Abs(x), u = hn::Max(Splat(limit) - size, Zero());
    Vec tail = u * Polynomial(u, linear, square, cube);
    for (int squaring = 0; squaring < 3; ++squaring) tail *= tail;
    return hn::NegMulAdd(size, tail, hn::Max(x, Zero()));
  }
};
inline constexpr RoughGelu kRoughGelu = {6.5f, 0.000114705092f, 0.0511993079f, -0.00453909145f};
inline constexpr RoughGelu kRoughGeluTanh = {5.75f, 0.0833859133f, 0.0386839474f, -0.00442704455f};

// x * sigmoid(u), given u and its slope in x.
HWY_INLINE Activated SelfGated(Vec x, Vec u, Vec u_slope) {
  const Vec odds = Odds(u);
  const Vec gate = Splat(1) / (odds + Splat(1));
  const Vec rest = hn::IfThenElse(u > Zero(), odds * gate, Splat(1) - gate);  // Without cancelling.
  const Vec value = x * gate;
  return {value, hn::MulAdd(value * rest, u_slope, gate)};
}

// It is even, and from the side of small odds nothing cancels or overflows.
HWY_INLINE Vec SigmoidSlope(Vec x) {
  const Vec odds = Odds(hn::Abs(x)), sum = odds + Splat(1);
  return odds / (sum * sum);
}

template <Activation kActivation>
HWY_INLINE Activated Activate(Vec x) {
  if constexpr (kActivation == Activation::kRelu) {
    return {AtLeast(x, Zero()), hn::IfThenZeroElse(x <= Zero(), Splat(1))};
  } else if constexpr (kActivation == Activation::kGelu) {
    return Gelu(x);
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u). The gate is saturated long before the square is capped.
    constexpr auto kLinear = static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
    constexpr float kCubic = 0.044715f * kLinear;
    const Vec square = AtMost(x * x, Splat(1e4f));
    return SelfGated(x, x * Polynomial(square, kLinear, kCubic),
                     Polynomial(square, kLinear, 3 * kCubic));
  } else if constexpr (kActivation == Activation::kSilu) {
    return SelfGated(x, x, Splat(1));
  } else if constexpr (kActivation == Activation::kQuickGelu) {
    return SelfGated(x, x * Splat(1.702f), Splat(1.702f));
  } else if constexpr (kActivation == Activation::kSigmoid) {
    return {Sigmoid(x), SigmoidSlope(x)};
  } else if constexpr (kActivation == Activation::kTanh) {
    return {Tanh(x), Splat(4) * SigmoidSlope(x + x)};
  } else {
    return {x, Splat(1)};
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
