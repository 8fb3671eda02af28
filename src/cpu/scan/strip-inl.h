// What both passes of a linear recurrence are made of.
//
// Channels do not depend on each other, so a *strip* of them goes through all its tokens with its
// state in the first-level cache, one channel in each lane. A token costs three or four
// multiply-adds for each value of the state. The chunked forms that GPUs use need as many, and
// their results depend on where the chunks fall. Here a step of decoding has the bits of a prompt.
#if defined(SEQFUSE_CPU_STRIP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_STRIP_INL_H_
#undef SEQFUSE_CPU_STRIP_INL_H_
#else
#define SEQFUSE_CPU_STRIP_INL_H_
#endif

#include "cpu/simd/math-inl.h"
#include "ops/scan/geometry.h"
#include "plan/implementation.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

using Rule = Scan::Rule;

// A value for each channel of a strip. The lanes past its last channel are read as zeros.
template <int kVectors>
struct Across {
  static constexpr int64_t kWidth = kVectors * kLanes;

  template <class Body>
  static HWY_INLINE Across Of(const Body& body) {
    Across result;
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) result.v[i] = body(i);
    return result;
  }
  static HWY_INLINE Across All(float value) {
    return Of([=](int) { return Splat(value); });
  }
  static HWY_INLINE Across At(const float* row) {
    return Of([=](int i) { return Load(row + i * kLanes); });
  }
  static HWY_INLINE Across At(const float* row, int64_t count) {
    if (count == kWidth) return At(row);
    float padded[kWidth] = {};
    std::copy_n(row, count, padded);
    return At(padded);
  }
  HWY_INLINE void To(float* row) const {
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) Store(row + i * kLanes, v[i]);
  }
  HWY_INLINE void To(float* row, int64_t count) const {
    if (count == kWidth) return To(row);
    float padded[kWidth];
    To(padded);
    std::copy_n(padded, count, row);
  }

  HWY_INLINE Across operator+(const Across& b) const {
    return Of([&](int i) { return v[i] + b.v[i]; });
  }
  HWY_INLINE Across operator-(const Across& b) const {
    return Of([&](int i) { return v[i] - b.v[i]; });
  }
  HWY_INLINE Across operator*(const Across& b) const {
    return Of([&](int i) { return v[i] * b.v[i]; });
  }
  HWY_INLINE void AddProduct(const Across& a, const Across& b) {
    *this = Of([&](int i) { return hn::MulAdd(a.v[i], b.v[i], v[i]); });
  }
  HWY_INLINE Across Exponential() const {
    return Of([&](int i) { return Exp(v[i]); });
  }

  Vec v[kVectors];
};

// What a call works out for each token before any strip starts, since many strips share it.
class Prepared : public Scan {
 public:
  Prepared(Context& context, const Scan& scan)
      : Scan(scan), given(scan), tokens_of(context.Shared<Segment>(scan.samples())) {
    if (rule != Rule::kDelta) {
      dt = context.Scratch(DType::kFloat32, dt.shape);
    } else {
      key = context.Scratch(DType::kFloat32, key.shape);
      query = context.Scratch(DType::kFloat32, query.shape);
    }
  }

  // It ends with a barrier.
  void Fill(const Team& team) const;

  // Calls body(row of the batch, step) on this member's share of the tokens, real or not.
  template <class Body>
  void ForEachToken(const Team& team, const Body& body) const {
    const Range mine = team.Share(batch * steps);
    for (int64_t token = mine.begin; token < mine.end; ++token) body(token / steps, token % steps);
  }
  // Zeroes a token's entries in a tensor of three or four axes, which may be left out.
  static void Clear(const Tensor& tensor, int64_t row, int64_t step);

  // What a key or a query is multiplied by, to normalise it.
  float InverseLength(const float* values) const;
  template <class Place>
  HWY_INLINE Vec Biased(Place at, int64_t row, int64_t step) const {
    const Vec raw = at.Load(given.dt.pointer<float>(row, step));
    return dt_bias ? raw + at.Load(dt_bias.pointer<float>()) : raw;
  }

  // About how long one pass over the tokens takes on one thread.
  double Cycles() const {
    return double(batch * (steps + 1)) * double(segments * width) * double(state_size + 4) *
           (rule == Rule::kDecayByState ? 8 : 2) / kLanes;
  }

  const Scan& given;
  Segment* tokens_of;  // Each sample.
};

// Some channels of one segment of one sample. A state is [state_size][kWidth].
template <Rule kRule, int kVectors>
class ChannelStrip {
 public:
  using Values = Across<kVectors>;
  static constexpr int64_t kWidth = Values::kWidth;

  // `rates` is room for a state.
  ChannelStrip(const Prepared& t, int64_t sample, int64_t segment, int64_t index, float* rates)
      : t(t),
        sample(sample),
        row(t.tokens_of[sample].batch),
        segment(segment),
        group(t.GroupOf(segment)),
        first(index * kWidth),
        count(std::min(kWidth, t.width - first)),
        head(t.HeadOf(segment, first)),
        tokens(t.tokens_of[sample].positions),
        rates(rates) {
    for (int64_t n = 0; n < (kRule == Rule::kDecayByState ? t.state_size : 1); ++n) {
      Values::All(t.rate ? t.rate.at<float>(head, n) : 1).To(rates + n * kWidth);
      for (int64_t i = 1; t.heads_are_channels && i < count; ++i)
        rates[n * kWidth + i] = t.rate.at<float>(head + i, n);
    }
  }

  // Zeros, if the tensor is left out.
  void ReadState(const Tensor& states, float* state) const {
    for (int64_t n = 0; n < t.state_size; ++n) {
      (states ? Values::At(states.pointer<float>(sample, segment, n, first), count)
              : Values::All(0))
          .To(state + n * kWidth);
    }
  }
  void WriteState(const float* state, const Tensor& states) const {
    for (int64_t n = 0; states && n < t.state_size; ++n)
      Values::At(state + n * kWidth).To(states.pointer<float>(sample, segment, n, first), count);
  }

  // Of a tensor with a value for each channel, and of one with a value for each head.
  HWY_INLINE float* In(const Tensor& tensor, int64_t step) const {
    return tensor.pointer<float>(row, step, segment, first);
  }
  HWY_INLINE Values ByHead(const float* heads) const {
    return t.heads_are_channels ? Values::At(heads + head, count) : Values::All(heads[head]);
  }

  struct Token {
    const float *key, *query;
    Values x, dt;
    Values decay;     // Unless it differs along the state.
    Values strength;  // With which it writes.
  };
  HWY_INLINE Token Read(int64_t step) const {
    constexpr int64_t kAhead = 4;  // A strip's rows are too far apart for the hardware.
    PrefetchRow(In(t.x, step + kAhead), kWidth);
    if (t.gate) PrefetchRow(In(t.gate, step + kAhead), kWidth);
    if (t.heads_are_channels) PrefetchRow(t.dt.pointer<float>(row, step + kAhead, head), kWidth);
    const Values dt = ByHead(t.dt.pointer<float>(row, step));
    return {t.key.pointer<float>(row, step, group),
            t.query.pointer<float>(row, step, group),
            Values::At(In(t.x, step), count),
            dt,
            kRule == Rule::kDecayByState ? dt : (dt * Values::At(rates)).Exponential(),
            kRule == Rule::kDelta ? ByHead(t.beta.pointer<float>(row, step)) : dt};
  }
  HWY_INLINE Values Decay(const Token& token, int64_t n) const {
    if constexpr (kRule != Rule::kDecayByState) return token.decay;
    return (token.dt * Values::At(rates + n * kWidth)).Exponential();
  }

  // What the token would write at full strength.
  HWY_INLINE Values Error(const Token& token, const float* state) const {
    if constexpr (kRule != Rule::kDelta) return token.x;
    Values even = Values::All(0), odd = even;  // Two chains hide the multiply-add's latency.
    int64_t n = 0;
    for (; n + 1 < t.state_size; n += 2) {
      even.AddProduct(Values::All(token.key[n]), Values::At(state + n * kWidth));
      odd.AddProduct(Values::All(token.key[n + 1]), Values::At(state + (n + 1) * kWidth));
    }
    if (n < t.state_size)
      even.AddProduct(Values::All(token.key[n]), Values::At(state + n * kWidth));
    return token.x - token.decay * (even + odd);
  }

  // Takes the state through a token, perhaps in place. If it kReads, returns y before the gate.
  template <bool kReads>
  HWY_INLINE Values Advance(const Token& token, const Values& error, const float* from,
                            float* to) const {
    const Values written = token.strength * error;
    Values y = Values::All(0);
    for (int64_t n = 0, size = t.state_size; n < size; ++n) {
      Values state = Decay(token, n) * Values::At(from + n * kWidth);
      state.AddProduct(Values::All(token.key[n]), written);
      if constexpr (kReads) y.AddProduct(Values::All(token.query[n]), state);
      state.To(to + n * kWidth);
    }
    if (kReads && t.skip) y.AddProduct(ByHead(t.skip.pointer<float>()), token.x);
    return y;
  }

  const Prepared& t;
  const int64_t sample, row, segment, group, first, count, head;
  const Range tokens;
  float* const rates;
};

// Calls body(r), where r.value is `rule` as a constant.
template <class Body>
HWY_INLINE void WithRule(Rule rule, const Body& body) {
  using enum Rule;
  if (rule == kScalarDecay) return body(std::integral_constant<Rule, kScalarDecay>());
  if (rule == kDecayByState) return body(std::integral_constant<Rule, kDecayByState>());
  body(std::integral_constant<Rule, kDelta>());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
