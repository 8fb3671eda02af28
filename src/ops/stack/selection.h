// A step's `rows` and `key_rows`: sparing self attention the queries that nobody reads, and the
// keys that no query sees.
#pragma once

#include "ops/stack/step.h"
#include "seqfuse/multi_head_attention.h"

namespace seqfuse::detail {

class Selection {
 public:
  Selection(Context& context, const StepTensors& t) : context_(context), t_(t) {}

  // If no later block needs all rows, the block's y may come to have only the wanted ones.
  void Narrow(MultiHeadAttentionTensors& a, const MultiHeadAttentionOptions& options, bool is_last);
  // Copies the wanted rows of that last block's dense output.
  void TakeRows(const Tensor& output, const Tensor& y);

 private:
  // Some rows in the order of their samples.
  struct Grouped {
    Tensor rows;     // [count]
    Tensor offsets;  // [samples + 1]
    Tensor places;   // [count]: where each of the given rows now is
  };

  Grouped BySample(const Tensor& rows);
  void Gather(const Tensor& hidden, const Tensor& rows, const Tensor& y);
  const Tensor& HiddenKeys();

  Context& context_;
  const StepTensors& t_;
  Grouped queries_, keys_;
  Tensor gathered_keys_, hidden_keys_;
};

}  // namespace seqfuse::detail
