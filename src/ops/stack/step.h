// A step as an operator's tensors, so that a stack is checked, planned and cached like any other.
#pragma once

#include "ops/attention/geometry.h"
#include "plan/description.h"

namespace seqfuse::detail {

class Program;

// StackStep's, and then its cache's. In memory, a stack's named tensors follow this struct.
struct StepTensors {
  Tensor x, token_lengths, token_offsets;
  Tensor memory, memory_lengths, memory_offsets;
  Tensor rows, key_rows, y;
  Tensor cache, cache_lengths;
  Tensor memory_cache, memory_cache_lengths;  // If `memory` is given, the lengths are zeros.

  // The tensor in this slot of the stack's description.
  const Tensor& operator[](int slot) const { return reinterpret_cast<const Tensor*>(this)[slot]; }

  Sequences Tokens() const { return SequencesOf(x, token_lengths, token_offsets); }
  Sequences Memory() const { return SequencesOf(memory, memory_lengths, memory_offsets); }
  int64_t sources() const { return memory ? Memory().count() : memory_cache.shape[1]; }

 private:
  static Sequences SequencesOf(const Tensor& rows, const Tensor& lengths, const Tensor& offsets) {
    return {rows.ndim() == 3 ? rows.shape[0] : 1, rows.shape[-2], lengths, offsets};
  }
};

struct StepOptions {
  const Program* program = nullptr;
};

using Step = Operator<StepTensors, StepOptions>;

// A stack's own description: that of StepTensors, with these slots after its own.
Description DescribeStep(std::vector<Slot> named);

}  // namespace seqfuse::detail
