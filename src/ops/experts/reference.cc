#include "ops/reference.h"

#include "base/scalar.h"
#include "ops/experts/geometry.h"
#include "ops/formulas.h"

namespace seqfuse::reference {
namespace {

// One token in one expert.
struct Choice {
  Choice(const ExpertsTensors& t, const ExpertsOptions& options, int64_t token, int64_t j)
      : token(token), j(j), index(IndexAt(t.chosen.Select(0, token), j)) {
    if (index == options.num_experts) return;
    expert = ExpertOf(t, options, index);
    x = Read(t.x, {token});
    a = Affine(x, expert.weight1, expert.bias1);
    if (options.gated) gate = Affine(x, expert.gate_weight, expert.gate_bias);
    h = options.gated ? Row(Activate(options.activation, gate) * a)
                      : Activate(options.activation, a);
    output = Affine(h, expert.weight2, expert.bias2);
  }

  int64_t token, j, index;
  FeedForwardTensors expert;
  Row x, a, gate, h, output;
};

void ForEachChoice(const ExpertsTensors& t, const ExpertsOptions& options,
                   FunctionRef<void(const Choice&, double score)> body) {
  for (int64_t i = 0, top_k = t.chosen.shape[1]; i < t.chosen.size(); ++i) {
    const Choice choice(t, options, i / top_k, i % top_k);
    if (choice.index < options.num_experts)
      body(choice, t.scores.at<double>(choice.token, choice.j));
  }
}

}  // namespace

template <>
void Run(Context& context, const ExpertsTensors& t, const ExpertsOptions& options) {
  if (context.planning()) return;
  Zero({t.y});
  ForEachChoice(t, options, [&](const Choice& c, double score) {
    Write(t.saved_hidden, {c.token, c.j}, c.a);
    Write(t.saved_gate, {c.token, c.j}, c.gate);
    Write(t.saved_outputs, {c.token, c.j}, c.output);
    Add(t.y, {c.token}, score * c.output);
  });
}

template <>
void Run(Context& context, const Backward<ExpertsTensors>& t, const ExpertsOptions& options) {
  if (context.planning()) return;
  const ExpertsTensors& grad = t.grad;
  Zero({grad.x, grad.scores, grad.weight1, grad.bias1, grad.weight2, grad.bias2});
  ForEachChoice(t.forward, options, [&](const Choice& c, double score) {
    const FeedForwardTensors of = ExpertOf(grad, options, c.index);
    const Row grad_y = Read(grad.y, {c.token});
    if (grad.scores) grad.scores.at<double>(c.token, c.j) = Sum(grad_y * c.output);
    const Row grad_h = AffineBackward(c.h, c.expert.weight2, score * grad_y, of.weight2, of.bias2);
    const Row grad_a = grad_h * (options.gated ? Activate(options.activation, c.gate)
                                               : ActivationSlope(options.activation, c.a));
    Add(grad.x, {c.token}, AffineBackward(c.x, c.expert.weight1, grad_a, of.weight1, of.bias1));
    if (!options.gated) return;
    const Row grad_gate = grad_h * c.a * ActivationSlope(options.activation, c.gate);
    Add(grad.x, {c.token},
        AffineBackward(c.x, c.expert.gate_weight, grad_gate, of.gate_weight, of.gate_bias));
  });
}

}  // namespace seqfuse::reference
