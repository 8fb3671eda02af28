// Who does what in an LSTM layer, forward and backward.
#pragma once

#include "ops/lstm/geometry.h"
#include "plan/implementation.h"
#include "platform/team.h"

namespace seqfuse::cpu {

// The samples in order of falling length. Those still running at a step are then the first so many
// ranks, so each step is one dense product and the work follows the real tokens.
class LengthOrder {
 public:
  LengthOrder(Context& context, const LstmTensors& t);
  void Sort();

  int64_t sample(int64_t rank) const { return samples_[rank]; }
  int64_t running(int64_t step) const { return tokens_before_[step + 1] - tokens_before_[step]; }
  int64_t tokens_before(int64_t step) const { return tokens_before_[step]; }

  // A token's row in a [planes, steps, batch, width] tensor of saved state. Tokens fill it from the
  // start, by plane, step and rank, so the pages that padding would take are never touched.
  float* Row(const Tensor& saved, int64_t plane, int64_t step, int64_t rank) const {
    if (!t_.lengths) return saved.pointer<float>(plane, step, rank);
    const int64_t steps = saved.shape[1], batch = saved.shape[2];
    const int64_t row = plane * tokens_before_[steps] + tokens_before_[step] + rank;
    return saved.pointer<float>(row / batch / steps, row / batch % steps, row % batch);
  }

 private:
  const LstmTensors& t_;
  int64_t* samples_;
  int64_t* tokens_before_;
};

// Some ranks of one direction: neighbours, or with lengths every stride-th, so that strands have
// alike lengths. Strands never wait for each other.
struct Strand {
  int64_t direction;
  int64_t first;
  int64_t stride;
  int64_t rows;

  int64_t rank(int64_t row) const { return first + row * stride; }
  int64_t RowsAmong(int64_t ranks) const {
    return ranks > rank(rows - 1) ? rows : DivideUp(ranks - first, stride);
  }
};

// How many threads an LSTM can use.
int LstmThreads(int available, const LstmTensors& t, const LstmOptions& options);

// Cuts a layer into strands of at most `most_rows`, and calls body(crew, strand) for each on the
// threads that share it. A crew of several cuts each product by columns, so that each thread keeps
// its slice of the weights in its own cache, at the price of two barriers a step.
void ForEachStrand(const Team& team, const LstmTensors& t, const LstmOptions& options,
                   int64_t most_rows, FunctionRef<void(const Team& crew, const Strand&)> body);

}  // namespace seqfuse::cpu
