#include "ops/reference.h"

#include <vector>

#include "ops/formulas.h"
#include "ops/scan/geometry.h"

namespace seqfuse::reference {
namespace {

double Value(const Tensor& tensor, double otherwise, auto... at) {
  return tensor ? tensor.at<double>(at...) : otherwise;
}
void Accumulate(const Tensor& tensor, double term, auto... at) {
  if (tensor) tensor.at<double>(at...) += term;
}

// What a key or a query is divided by.
double Length(const Scan& t, const Row& row) {
  return t.epsilon ? std::sqrt(Sum(row * row) + *t.epsilon) : 1;
}

// One channel of one sample.
struct Channel {
  int64_t sample, row, segment, index;

  Row Of(const Tensor& states, int64_t size) const {
    return Read(states.Transposed(), {sample, segment, index}, size);
  }
};

// One token's step in it.
struct Step {
  Step(const Scan& t, const Channel& c, int64_t token, const Row& state)
      : token(token),
        head(t.HeadOf(c.segment, c.index)),
        group(t.GroupOf(c.segment)),
        x(t.x.at<double>(c.row, token, c.segment, c.index)),
        raw(t.dt.at<double>(c.row, token, head) + Value(t.dt_bias, 0, head)),
        unclamped(t.softplus ? std::max(raw, 0.0) + std::log1p(std::exp(-std::abs(raw))) : raw),
        size(std::clamp(unclamped, t.dt_min, t.dt_max)),
        key(Read(t.key, {c.row, token, group})),
        query(Read(t.query, {c.row, token, group})),
        key_length(Length(t, key)),
        query_length(Length(t, query)),
        rate(t.rule == Scan::Rule::kDecayByState ? Read(t.rate, {head})
                                                 : Filled(t.state_size, Value(t.rate, 1, head))),
        decay(std::exp(size * rate)),
        decayed(decay * (t.Resets(c.row, token) ? Filled(t.state_size) : state)) {
    key /= key_length, query /= query_length;
    error = t.beta ? x - Sum(key * decayed) : x;
    strength = Value(t.beta, size, c.row, token, head);
    next = decayed + strength * error * key;
    ungated = t.scale * Sum(query * next) + (t.skip ? t.skip.at<double>(head) * x : 0);
  }

  int64_t token, head, group;
  double x, raw, unclamped, size;
  Row key, query;
  double key_length, query_length;
  Row rate, decay, decayed, next;
  double error, strength, ungated;
};

// Calls body(a channel, its steps, its last state).
void ForEachChannel(const Scan& t,
                    FunctionRef<void(const Channel&, const std::vector<Step>&, const Row&)> body) {
  std::vector<Segment> samples(t.samples());
  t.FindSamples(samples.data());
  for (int64_t sample = 0; sample < t.samples(); ++sample) {
    const auto& [row, tokens] = samples[sample];
    for (int64_t channel = 0; channel < t.segments * t.width; ++channel) {
      const Channel c = {sample, row, channel / t.width, channel % t.width};
      std::vector<Step> steps;
      steps.reserve(tokens.size());
      Row state = c.Of(t.state, t.state_size);
      for (int64_t token = tokens.begin; token < tokens.end; ++token)
        state = steps.emplace_back(t, c, token, state).next;
      body(c, steps, state);
    }
  }
}

Row Gate(const Scan& t, const Channel& c, const Step& step) {
  return {t.gate.at<double>(c.row, step.token, c.segment, c.index)};
}

void Forward(const Scan& t) {
  Zero({t.y});
  ForEachChannel(t, [&](const Channel& c, const std::vector<Step>& steps, const Row& last) {
    for (const Step& step : steps) {
      t.y.at<double>(c.row, step.token, c.segment, c.index) =
          step.ungated * (t.gate ? Activate(Activation::kSilu, Gate(t, c, step))[0] : 1);
    }
    Write(t.next_state.Transposed(), {c.sample, c.segment, c.index}, last);
  });
}

// Takes the gradient of the state after the step to that of the state before it.
void StepBack(const Scan& t, const ScanTensors& grad, const Channel& c, const Step& s,
              Row& grad_state) {
  const auto through_length = [&](const Row& unit, double length, const Row& gradient) -> Row {
    return t.epsilon ? Row((gradient - unit * Sum(unit * gradient)) / length) : gradient;
  };
  double grad_y = grad.y.at<double>(c.row, s.token, c.segment, c.index);
  if (t.gate) {
    Accumulate(grad.gate, grad_y * s.ungated * ActivationSlope(Activation::kSilu, Gate(t, c, s))[0],
               c.row, s.token, c.segment, c.index);
    grad_y *= Activate(Activation::kSilu, Gate(t, c, s))[0];
  }
  Accumulate(grad.skip, grad_y * s.x, s.head);
  Add(grad.query, {c.row, s.token, s.group},
      through_length(s.query, s.query_length, t.scale * grad_y * s.next));
  grad_state += t.scale * grad_y * s.query;

  const double grad_written = Sum(grad_state * s.key), grad_error = grad_written * s.strength;
  Accumulate(grad.x, grad_error + (t.skip ? grad_y * t.skip.at<double>(s.head) : 0), c.row, s.token,
             c.segment, c.index);
  Accumulate(grad.beta, grad_written * s.error, c.row, s.token, s.head);
  Row grad_key = s.strength * s.error * grad_state;
  if (t.beta) grad_key -= grad_error * s.decayed, grad_state -= grad_error * s.key;
  Add(grad.key, {c.row, s.token, s.group}, through_length(s.key, s.key_length, grad_key));

  const Row grad_exponent = grad_state * s.decayed;
  Add(grad.rate, {s.head},
      t.rule == Scan::Rule::kDecayByState ? Row(s.size * grad_exponent)
                                          : Row{s.size * Sum(grad_exponent)});
  double grad_dt = Sum(grad_exponent * s.rate) + (t.beta ? 0 : grad_written * s.error);
  if (s.unclamped < t.dt_min || s.unclamped > t.dt_max) grad_dt = 0;
  if (t.softplus) grad_dt *= Sigmoid({s.raw})[0];
  Accumulate(grad.dt, grad_dt, c.row, s.token, s.head);
  Accumulate(grad.dt_bias, grad_dt, s.head);
  grad_state = t.Resets(c.row, s.token) ? Filled(t.state_size) : Row(grad_state * s.decay);
}

void BackwardPass(const Scan& t, const ScanTensors& grad) {
  Zero({grad.x, grad.gate, grad.key, grad.query, grad.dt, grad.beta, grad.rate, grad.skip,
        grad.dt_bias});
  ForEachChannel(t, [&](const Channel& c, const std::vector<Step>& steps, const Row&) {
    Row grad_state = c.Of(grad.next_state, t.state_size);
    for (auto step = steps.rbegin(); step != steps.rend(); ++step)
      StepBack(t, grad, c, *step, grad_state);
    Write(grad.state.Transposed(), {c.sample, c.segment, c.index}, grad_state);
  });
}

}  // namespace

template <>
void Run(Context& context, const SelectiveScanTensors& t, const SelectiveScanOptions& options) {
  if (!context.planning()) Forward({t, options});
}
template <>
void Run(Context& context, const GatedDeltaRuleTensors& t, const GatedDeltaRuleOptions& options) {
  if (!context.planning()) Forward({t, options});
}
template <>
void Run(Context& context, const Backward<SelectiveScanTensors>& t,
         const SelectiveScanOptions& options) {
  const Scan scan(t.forward, options);
  if (!context.planning()) BackwardPass(scan, scan.View(t.grad));
}
template <>
void Run(Context& context, const Backward<GatedDeltaRuleTensors>& t,
         const GatedDeltaRuleOptions& options) {
  if (!context.planning()) BackwardPass({t.forward, options}, Scan::View(t.grad));
}

}  // namespace seqfuse::reference
