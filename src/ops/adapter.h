// The low-rank adapters of Linear and FeedForward, as every back end sees them.
#pragma once

#include "base/dropout.h"
#include "seqfuse/feed_forward.h"
#include "seqfuse/linear.h"

namespace seqfuse {

// Adds scale * dropout(x) · a' · b' to a product. It is false if the weight has no adapter.
struct Adapter {
  Adapter(const Tensor& a, const Tensor& b, const Tensor& seed, const auto& options, int64_t index)
      : a(a), b(b), scale(options.lora_scale) {
    if (!a || !seed) return;
    dropout = {seed, DropoutSite::kAdapter, options.dropout_layer, options.lora_dropout,
               options.training};
    dropout.site += index;  // In the place of a head.
  }

  explicit operator bool() const { return bool(a); }
  int64_t rank() const { return a ? a.shape[0] : 0; }

  const Tensor &a, &b;
  double scale;
  Dropout dropout;
};

inline Adapter AdapterOf(const LinearTensors& t, const LinearOptions& options) {
  return {t.lora_a, t.lora_b, t.seed, options, options.lora_index};
}

// Of tensors that are Unstacked(). Attention's four have the indices before these, so that a layer
// may give both of its blocks one seed. The halves of a stacked gate are one adapter.
struct FeedForwardAdapters {
  FeedForwardAdapters(const FeedForwardTensors& t, const FeedForwardOptions& options)
      : first(t.lora_a1, t.lora_b1, t.seed, options, 4),
        gate(t.gate_lora_a, t.gate_lora_b, t.seed, options, options.stacked_gate ? 4 : 5),
        second(t.lora_a2, t.lora_b2, t.seed, options, 6) {}

  Adapter first, gate, second;
};

}  // namespace seqfuse
