#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/scan/forward.cc"
#include <hwy/foreach_target.h>

#include "cpu/scan/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

float Prepared::InverseLength(const float* values) const {
  if (!epsilon) return 1;
  const auto [squares] = SumOver<1>(state_size, [=](auto at, Vec* sums) {
    sums[0] = hn::MulAdd(at.Load(values), at.Load(values), sums[0]);
  });
  return 1 / std::sqrt(squares + static_cast<float>(*epsilon));
}

void Prepared::Clear(const Tensor& tensor, int64_t row, int64_t step) {
  for (int64_t i = 0; tensor && i < (tensor.ndim() == 4 ? tensor.shape[2] : 1); ++i)
    FillRow(tensor.pointer<float>(row, step, i), tensor.shape[-1]);
}

void Prepared::Fill(const Team& team) const {
  if (team.index() == 0) FindSamples(tokens_of);
  const Vec least = Splat(static_cast<float>(dt_min)), most = Splat(static_cast<float>(dt_max));
  ForEachToken(team, [&](int64_t row, int64_t step) {
    if (!IsReal(row, step)) return Clear(y, row, step);
    if (rule != Rule::kDelta) {
      MapVectors(
          heads,
          [&](auto at) {
            return softplus ? Softplus(Biased(at, row, step)) : Biased(at, row, step);
          },
          [&](auto at, Vec size) {
            at.Store(dt.pointer<float>(row, step), AtMost(AtLeast(size, least), most));
          });
      return;
    }
    for (int64_t i = 0; i < 2 * groups; ++i) {
      const bool is_key = i < groups;
      const float* from = (is_key ? given.key : given.query).pointer<float>(row, step, i % groups);
      float* to = (is_key ? key : query).pointer<float>(row, step, i % groups);
      const Vec factor = Splat(InverseLength(from) * (is_key ? 1 : static_cast<float>(scale)));
      ForEachVector(state_size, [=](auto at) { at.Store(to, at.Load(from) * factor); });
    }
  });
  team.Barrier();
}

namespace {

// The decay, what is written and y take a register each for every vector. With AVX-512, a state of
// 128 values has 32 KB.
constexpr int kVectors = kRegisters / 8;
constexpr int64_t kWidth = kVectors * kLanes;

template <Rule kRule>
HWY_NOINLINE HWY_FLATTEN void RunStrip(const ChannelStrip<kRule, kVectors>& strip, float* state) {
  using Values = Across<kVectors>;
  const Prepared& t = strip.t;
  strip.ReadState(t.state, state);
  for (int64_t step = strip.tokens.begin; step < strip.tokens.end; ++step) {
    if (t.Resets(strip.row, step)) FillRow(state, t.state_size * kWidth);
    const auto token = strip.Read(step);
    Values y = strip.template Advance<true>(token, strip.Error(token, state), state, state);
    if (t.gate) {
      const Values z = Values::At(strip.In(t.gate, step), strip.count);
      y = y * Values::Of([&](int i) { return Activate<Activation::kSilu>(z.v[i]).value; });
    }
    y.To(strip.In(t.y, step), strip.count);
  }
  strip.WriteState(state, t.next_state);
}

void RunScan(Context& context, const Scan& scan) {
  const Prepared t(context, scan);
  const PerThread<float> states = context.Private<float>(t.state_size, kWidth);
  const PerThread<float> rates = context.Private<float>(t.state_size + 1, kWidth);
  if (context.planning()) return;
  const int64_t strips = DivideUp(t.width, kWidth);
  TaskQueue queue(t.samples() * t.segments * strips);
  Parallel(ThreadsFor(context.threads(), t.Cycles()), [&](const Team& team) {
    t.Fill(team);
    for (Range tasks; queue.Take(team, tasks);) {
      for (int64_t task = tasks.begin; task < tasks.end; ++task) {
        WithRule(t.rule, [&](auto rule) {
          RunStrip<rule.value>({t, task / strips / t.segments, task / strips % t.segments,
                                task % strips, rates[team.thread()]},
                               states[team.thread()]);
        });
      }
    }
  });
}

}  // namespace

void SelectiveScanKernel(Context& context, const SelectiveScanTensors& t,
                         const SelectiveScanOptions& options) {
  RunScan(context, {t, options});
}

void GatedDeltaRuleKernel(Context& context, const GatedDeltaRuleTensors& t,
                          const GatedDeltaRuleOptions& options) {
  RunScan(context, {t, options});
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::SelectiveScan, SelectiveScanKernel)
SEQFUSE_EXPORT(seqfuse::GatedDeltaRule, GatedDeltaRuleKernel)
#endif
