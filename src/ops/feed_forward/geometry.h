// Where the two halves of a stacked gate lie. Every back end starts from here.
#pragma once

#include "base/weight_format.h"
#include "seqfuse/feed_forward.h"

namespace seqfuse {

// The same tensors, or their gradients, as a call without stacked_gate would give them.
inline FeedForwardTensors Unstacked(const FeedForwardTensors& given,
                                    const FeedForwardOptions& options) {
  FeedForwardTensors t = given;
  if (!options.stacked_gate) return t;
  const auto split = [](Tensor& stacked, Tensor& gate, const auto& slice) {
    if (!stacked) return;
    gate = slice(stacked, 0);
    stacked = slice(stacked, 1);
  };
  const auto of_outputs = [](const Tensor& parameter, int64_t half) {
    return SliceOutputs(parameter, half * parameter.shape[0] / 2, parameter.shape[0] / 2);
  };
  split(t.weight1, t.gate_weight, of_outputs);
  split(t.bias1, t.gate_bias, of_outputs);
  split(t.lora_b1, t.gate_lora_b, of_outputs);
  t.gate_lora_a = AddTo(t.lora_a1);  // Both halves have a part in its gradient.
  split(t.saved_hidden, t.saved_gate, [](const Tensor& rows, int64_t half) {
    return rows.Slice(1, half * rows.shape[1] / 2, rows.shape[1] / 2);
  });
  return t;
}

inline Backward<FeedForwardTensors> Unstacked(const Backward<FeedForwardTensors>& t,
                                              const FeedForwardOptions& options) {
  return {Unstacked(t.forward, options), Unstacked(t.grad, options)};
}

}  // namespace seqfuse
