// The gradients of a linear recurrence. A strip first runs forward, and keeps its state at the
// start of each chunk of tokens. It then takes the chunks from the last to the first: it finds that
// chunk's states again, which fit in the second-level cache, and walks back through them.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/scan/backward.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/matmul-inl.h"
#include "cpu/scan/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// Half as wide as forward, since a step back reads two states beside the gradient's.
constexpr int kVectors = 2;
using Values = Across<kVectors>;
constexpr int64_t kWidth = Values::kWidth;
constexpr int64_t kChunk = 32;
// A group's strips all add to the gradients of its keys and queries. So that each sum has one
// order, they are cut into bands with sums of their own, which are about this many for each sample.
constexpr int64_t kBands = 16;

HWY_INLINE Vec Folded(const Values& a, const Values& b) {
  return hn::MulAdd(a.v[0], b.v[0], a.v[1] * b.v[1]);
}

// totals[n] += the sum of the lanes of term(n). A vector's worth of them are folded together, which
// takes three operations for each.
template <class Term>
HWY_INLINE void AddSumsOfLanes(int64_t size, float* totals, const Term& term) {
  ForEachVector(size, [&](auto at) {
    Vec terms[kLanes];
    const int64_t count = std::min(kLanes, size - at.index);
#pragma GCC unroll 1
    for (int64_t i = 0; i < count; ++i) terms[i] = term(at.index + i);
    std::fill(terms + count, terms + kLanes, Zero());
#pragma GCC unroll 4
    for (int64_t half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < half; ++i) {
        terms[i] = hn::ConcatEven(kFloats, terms[2 * i + 1], terms[2 * i]) +
                   hn::ConcatOdd(kFloats, terms[2 * i + 1], terms[2 * i]);
      }
    }
    at.Store(totals, at.Load(totals) + terms[0]);
  });
}

// The terms of gradients that several strips or samples share.
struct Terms {
  Terms(Context& context, const Prepared& t)
      : strips(DivideUp(t.width, kWidth)),
        bands(std::clamp<int64_t>(strips * (t.segments / t.groups), 1, DivideUp(kBands, t.groups))),
        per_head(t.heads_are_channels ? 1 : strips),
        rates(t.rule == Rule::kDecayByState ? t.state_size : 1),
        keys(
            context.Scratch(DType::kFloat32, {t.batch, t.steps, t.groups, bands, 2, t.state_size})),
        scalars(context.Scratch(DType::kFloat32, {t.batch, t.steps, 2, t.heads * per_head})),
        parameters(context.Scratch(DType::kFloat32, {t.samples(), rates + 1, t.heads * per_head})) {
  }

  int64_t strips;    // Of a segment.
  int64_t bands;     // Of a group.
  int64_t per_head;  // Entries on the last axis of `scalars` and `parameters`.
  int64_t rates;
  Tensor keys;        // The key's and the query's.
  Tensor scalars;     // Of dt and beta.
  Tensor parameters;  // Of each rate, and of the skip.
};

// A thread's room. All but the last two hold states.
struct Room {
  float *rates, *grad_rates, *gradient, *starts, *history, *errors, *ungated;
};

template <Rule kRule>
class StripBackward : ChannelStrip<kRule, kVectors> {
  using Base = ChannelStrip<kRule, kVectors>;
  using Base::t, Base::row, Base::count, Base::tokens, Base::In;

 public:
  StripBackward(const Base& strip, const ScanTensors& grad, const Terms& terms, int64_t band,
                const Room& room)
      : Base(strip),
        grad_(grad),
        terms_(terms),
        band_(band),
        room_(room),
        size_(t.state_size * kWidth) {}

  // Nothing passes a reset in either direction, so the runs between them are taken apart.
  void Run() const {
    FillRow(room_.grad_rates, (terms_.rates + 1) * kWidth);
    this->ReadState(grad_.next_state, room_.gradient);
    for (Range run = {tokens.end, tokens.end}; run.begin > tokens.begin;) {
      run = {run.begin - 1, run.begin};
      while (run.begin > tokens.begin && !t.Resets(row, run.begin)) --run.begin;
      const bool resets = t.Resets(row, run.begin);
      this->ReadState(resets ? Entry({}, 0) : t.state, room_.starts);
      const int64_t chunks = DivideUp(run.size(), kChunk);
      for (int64_t i = 0; i + 1 < chunks; ++i) FindNextStart(run.begin + i * kChunk, i);
      for (int64_t i = chunks - 1; i >= 0; --i) {
        const Range chunk = run.From(run.begin + i * kChunk, kChunk);
        CopyRow(room_.starts + i * size_, room_.history, size_);
        t.gate ? FindHistory<true>(chunk) : FindHistory<false>(chunk);
        for (int64_t step = chunk.end - 1; step >= chunk.begin; --step)
          StepBack(step, step - chunk.begin);
      }
      if (resets) FillRow(room_.gradient, size_);
    }
    this->WriteState(room_.gradient, grad_.state);
    for (int64_t n = 0; n <= terms_.rates; ++n) {
      Keep(Values::At(room_.grad_rates + n * kWidth),
           terms_.parameters.pointer<float>(this->sample, n));
    }
  }

 private:
  HWY_NOINLINE HWY_FLATTEN void FindNextStart(int64_t first, int64_t chunk) const {
    float* to = room_.starts + (chunk + 1) * size_;
    const float* from = to - size_;
    for (int64_t step = first; step < first + kChunk; ++step, from = to) {
      const auto token = this->Read(step);
      this->template Advance<false>(token, this->Error(token, from), from, to);
    }
  }

  template <bool kReads>
  HWY_NOINLINE HWY_FLATTEN void FindHistory(Range chunk) const {
    for (int64_t i = 0; i < chunk.size(); ++i) {
      PrefetchRow(In(grad_.y, chunk.begin + i), kWidth);
      float* state = room_.history + i * size_;
      const auto token = this->Read(chunk.begin + i);
      const Values error = this->Error(token, state);
      error.To(room_.errors + i * kWidth);
      this->template Advance<kReads>(token, error, state, state + size_)
          .To(room_.ungated + i * kWidth);
    }
  }

  // The strip's term, or one for each channel if those are heads.
  HWY_INLINE void Keep(const Values& values, float* terms) const {
    if (t.heads_are_channels) return values.To(terms + this->head, count);
    terms[this->head * terms_.strips + this->first / kWidth] =
        SumOfLanes(values.v[0] + values.v[1]);
  }

  HWY_INLINE void Accumulate(int64_t rate, const Values& a, const Values& b) const {
    Values sum = Values::At(room_.grad_rates + rate * kWidth);
    sum.AddProduct(a, b);
    sum.To(room_.grad_rates + rate * kWidth);
  }

  HWY_INLINE Values ThroughGate(int64_t step, int64_t i) const {
    const Values grad_y = Values::At(In(grad_.y, step), count);
    if (!t.gate) return grad_y;
    const Values z = Values::At(In(t.gate, step), count);
    const Activated low = Activate<Activation::kSilu>(z.v[0]),
                    high = Activate<Activation::kSilu>(z.v[1]);
    if (grad_.gate) {
      (grad_y * Values::At(room_.ungated + i * kWidth) * Values{low.slope, high.slope})
          .To(In(grad_.gate, step), count);
    }
    return grad_y * Values{low.value, high.value};
  }

  // `i` is the step's place in its chunk.
  HWY_NOINLINE HWY_FLATTEN void StepBack(int64_t step, int64_t i) const {
    const auto token = this->Read(step);
    const float *before = room_.history + i * size_, *after = before + size_;
    float* const gradient = room_.gradient;
    float* const grad_key = terms_.keys.pointer<float>(row, step, this->group, band_);
    const Values grad_y = ThroughGate(step, i), error = Values::At(room_.errors + i * kWidth);

    Values grad_written = Values::All(0);
    AddSumsOfLanes(t.state_size, grad_key + t.state_size, [&](int64_t n) {
      Values g = Values::At(gradient + n * kWidth);
      g.AddProduct(Values::All(token.query[n]), grad_y);
      grad_written.AddProduct(Values::All(token.key[n]), g);
      g.To(gradient + n * kWidth);
      return Folded(Values::At(after + n * kWidth), grad_y);
    });

    Values grad_x = grad_written * token.strength, grad_dt = Values::All(0);
    const Values written = token.strength * error, grad_recalled = Values::All(0) - grad_x;
    const Values onto_key = grad_recalled * token.decay;
    AddSumsOfLanes(t.state_size, grad_key, [&](int64_t n) {
      Values g = Values::At(gradient + n * kWidth);
      const Values state = Values::At(before + n * kWidth);
      Vec term = Folded(g, written);
      if constexpr (kRule == Rule::kDelta) {
        term += Folded(state, onto_key);
        g.AddProduct(Values::All(token.key[n]), grad_recalled);
      }
      g = g * this->Decay(token, n);
      g.To(gradient + n * kWidth);
      if constexpr (kRule == Rule::kDecayByState) {
        grad_dt.AddProduct(g * state, Values::At(room_.rates + n * kWidth));
        Accumulate(n, g * state, token.dt);
      } else {
        grad_dt.AddProduct(g, state);  // So far, the exponent's.
      }
      return term;
    });

    if constexpr (kRule == Rule::kScalarDecay) {
      Accumulate(0, grad_dt, token.dt);
      grad_dt = grad_dt * Values::At(room_.rates);
    }
    if constexpr (kRule == Rule::kDelta) {
      Keep(grad_written * error, terms_.scalars.pointer<float>(row, step, 1));
    } else {
      grad_dt.AddProduct(grad_written, error);
    }
    Keep(grad_dt, terms_.scalars.pointer<float>(row, step));
    if (t.skip) {
      Accumulate(terms_.rates, grad_y, token.x);
      grad_x.AddProduct(grad_y, this->ByHead(t.skip.template pointer<float>()));
    }
    if (grad_.x) grad_x.To(In(grad_.x, step), count);
  }

  const ScanTensors& grad_;
  const Terms& terms_;
  int64_t band_;
  Room room_;
  int64_t size_;  // Of a state.
};

class BackwardPass {
 public:
  BackwardPass(Context& context, const Scan& scan, const ScanTensors& grad)
      : t_(context, scan),
        grad_(grad),
        terms_(context, t_),
        grad_dt_(context.Scratch(DType::kFloat32, t_.dt.shape)) {
    const auto states = [&](int64_t count) {
      return context.Private<float>(count, t_.state_size + 2, kWidth);
    };
    rooms_ = {states(1),
              states(1),
              states(1),
              states(DivideUp(t_.steps, kChunk)),
              states(kChunk + 1),
              context.Private<float>(kChunk, kWidth),
              context.Private<float>(kChunk, kWidth)};
  }

  void Run(int threads) const {
    TaskQueue queue(t_.samples() * t_.groups * terms_.bands);
    Parallel(ThreadsFor(threads, 4 * t_.Cycles()), [&](const Team& team) {
      t_.Fill(team);
      for (int64_t task = 0; queue.Take(task);) RunBand(team.thread(), task);
      team.Barrier();
      t_.ForEachToken(team, [&](int64_t row, int64_t step) { FinishToken(row, step); });
      team.Barrier();
      SumRows(team, {grad_dt_.data, t_.batch * t_.steps, t_.heads, t_.heads},
              grad_.dt_bias.pointer<float>());
      FinishParameters(team.Share(t_.heads));
    });
  }

 private:
  void RunBand(int thread, int64_t task) const {
    const int64_t band = task % terms_.bands, group = task / terms_.bands % t_.groups;
    const int64_t sample = task / terms_.bands / t_.groups;
    const auto [row, tokens] = t_.tokens_of[sample];
    for (int64_t step = tokens.begin; step < tokens.end; ++step)
      FillRow(terms_.keys.pointer<float>(row, step, group, band), 2 * t_.state_size);
    const Room room = {rooms_[0][thread], rooms_[1][thread], rooms_[2][thread], rooms_[3][thread],
                       rooms_[4][thread], rooms_[5][thread], rooms_[6][thread]};
    const Range strips =
        Range{0, t_.segments * terms_.strips}.Part(group, t_.groups).Part(band, terms_.bands);
    for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
      WithRule(t_.rule, [&](auto rule) {
        StripBackward<rule.value>(
            {t_, sample, strip / terms_.strips, strip % terms_.strips, room.rates}, grad_, terms_,
            band, room)
            .Run();
      });
    }
  }

  float SumOfHead(const float* terms, int64_t head) const {
    float sum = 0;
    for (int64_t i = 0; i < terms_.per_head; ++i) sum += terms[head * terms_.per_head + i];
    return sum;
  }

  void FinishToken(int64_t row, int64_t step) const {
    if (!t_.IsReal(row, step)) {
      for (const Tensor* gradient :
           {&grad_.x, &grad_.gate, &grad_.key, &grad_.query, &grad_.dt, &grad_.beta, &grad_dt_})
        Prepared::Clear(*gradient, row, step);
      return;
    }
    for (int64_t group = 0; group < t_.groups; ++group) {
      FinishKey(row, step, group, 0, t_.given.key, grad_.key, 1);
      FinishKey(row, step, group, 1, t_.given.query, grad_.query, static_cast<float>(t_.scale));
    }
    float* grad_dt = grad_dt_.pointer<float>(row, step);
    const float* terms = terms_.scalars.pointer<float>(row, step);
    for (int64_t head = 0; terms_.per_head != 1 && head < t_.heads; ++head)
      grad_dt[head] = SumOfHead(terms, head);
    for (int64_t head = 0; grad_.beta && head < t_.heads; ++head)
      grad_.beta.at<float>(row, step, head) =
          SumOfHead(terms_.scalars.pointer<float>(row, step, 1), head);
    const Vec least = Splat(static_cast<float>(t_.dt_min)),
              most = Splat(static_cast<float>(t_.dt_max));
    const bool clamps = std::isfinite(t_.dt_min) || std::isfinite(t_.dt_max);
    ForEachVector(t_.heads, [&](auto at) {
      const Vec raw = t_.Biased(at, row, step);
      Vec gradient = at.Load(terms_.per_head == 1 ? terms : grad_dt);
      if (clamps) {
        const Vec size = t_.softplus ? Softplus(raw) : raw;
        gradient = hn::IfThenZeroElse(hn::Or(size<least, size> most), gradient);
      }
      if (t_.softplus) gradient *= Sigmoid(raw);
      at.Store(grad_dt, gradient);
      if (grad_.dt) at.Store(grad_.dt.pointer<float>(row, step), gradient);
    });
  }

  // Or a query: adds up the bands, and goes back through the normalisation.
  void FinishKey(int64_t row, int64_t step, int64_t group, int64_t which, const Tensor& given,
                 const Tensor& gradient, float scale) const {
    if (!gradient) return;
    const float* values = given.pointer<float>(row, step, group);
    float* sum = gradient.pointer<float>(row, step, group);
    FillRow(sum, t_.state_size);
    for (int64_t band = 0; band < terms_.bands; ++band)
      AddRow(terms_.keys.pointer<float>(row, step, group, band, which), sum, t_.state_size);
    const Vec inverse = Splat(t_.InverseLength(values));
    const auto [along] = SumOver<1>(t_.epsilon ? t_.state_size : 0, [=](auto at, Vec* sums) {
      sums[0] = hn::MulAdd(at.Load(values) * inverse, at.Load(sum), sums[0]);
    });
    ForEachVector(t_.state_size, [=, along = Splat(along), normalizes = bool(t_.epsilon)](auto at) {
      const Vec across =
          normalizes ? hn::NegMulAdd(at.Load(values) * inverse, along, at.Load(sum)) : at.Load(sum);
      at.Store(sum, across * inverse * Splat(scale));
    });
  }

  void FinishParameters(Range heads) const {
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      for (int64_t n = 0; n <= terms_.rates; ++n) {
        if (!(n < terms_.rates ? grad_.rate : grad_.skip)) continue;
        float sum = 0;
        for (int64_t sample = 0; sample < t_.samples(); ++sample)
          sum += SumOfHead(terms_.parameters.pointer<float>(sample, n), head);
        (n < terms_.rates ? grad_.rate.at<float>(head, n) : grad_.skip.at<float>(head)) = sum;
      }
    }
  }

  Prepared t_;
  const ScanTensors& grad_;
  Terms terms_;
  Tensor grad_dt_;  // Dense, for the bias.
  std::array<PerThread<float>, sizeof(Room) / sizeof(float*)> rooms_;
};

void RunBackward(Context& context, const Scan& scan, const ScanTensors& grad) {
  const BackwardPass pass(context, scan, grad);
  if (!context.planning()) pass.Run(context.threads());
}

}  // namespace

void SelectiveScanBackwardKernel(Context& context, const Backward<SelectiveScanTensors>& t,
                                 const SelectiveScanOptions& options) {
  const Scan scan(t.forward, options);
  RunBackward(context, scan, scan.View(t.grad));
}

void GatedDeltaRuleBackwardKernel(Context& context, const Backward<GatedDeltaRuleTensors>& t,
                                  const GatedDeltaRuleOptions& options) {
  RunBackward(context, {t.forward, options}, Scan::View(t.grad));
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::SelectiveScanBackward, SelectiveScanBackwardKernel)
SEQFUSE_EXPORT(seqfuse::GatedDeltaRuleBackward, GatedDeltaRuleBackwardKernel)
#endif
