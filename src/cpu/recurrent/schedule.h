// Who does what in a recurrent layer, forward and backward.
#pragma once

#include "ops/recurrence.h"
#include "plan/implementation.h"
#include "platform/team.h"

namespace seqfuse::cpu {

// The samples in order of falling length; a sample's place is its index in that order. Those still
// running at a step hold the first places, so each step is one dense product over real tokens.
class SortedBatch {
 public:
  SortedBatch(Context& context, const Recurrence& recurrence);
  void Sort();

  int64_t sample(int64_t place) const { return samples_[place]; }
  int64_t running(int64_t step) const { return tokens_before_[step + 1] - tokens_before_[step]; }
  int64_t tokens_before(int64_t step) const { return tokens_before_[step]; }

  // A token's row in a [planes, steps, batch, width] tensor of saved state, or null if that is left
  // out. Tokens fill it from the start, by plane, step and place, so the pages that padding would
  // take are never touched.
  [[gnu::always_inline]] float* Row(const Tensor& saved, int64_t plane, int64_t step,
                                    int64_t place) const {
    if (!saved) return nullptr;
    if (recurrence_.lengths) {
      const int64_t steps = recurrence_.steps, batch = recurrence_.batch;
      const int64_t row = plane * tokens_before_[steps] + tokens_before_[step] + place;
      plane = row / batch / steps, step = row / batch % steps, place = row % batch;
    }
    const Shape& strides = saved.strides;
    return static_cast<float*>(saved.data) + plane * strides[0] + step * strides[1] +
           place * strides[2];
  }

 private:
  const Recurrence& recurrence_;
  int64_t* samples_;
  int64_t* tokens_before_;
};

// Some places of one direction: neighbours, or with lengths every stride-th, so that slices have
// alike lengths. Slices never wait for each other.
struct BatchSlice {
  int64_t direction;
  int64_t first;
  int64_t stride;
  int64_t rows;

  int64_t place(int64_t row) const { return first + row * stride; }
  int64_t RowsAmong(int64_t places) const {
    return places > place(rows - 1) ? rows : DivideUp(places - first, stride);
  }
};

// How many threads a recurrence can use.
int RecurrentThreads(int available, const Recurrence& recurrence);

// Cuts a layer into slices of at most `most_rows`, and calls body(subteam, slice) for each on the
// threads that share it. A subteam of several cuts each product by columns, so that each thread
// keeps its part of the weights in its own cache, at the price of two barriers a step.
void ForEachSlice(const Team& team, const Recurrence& recurrence, int64_t most_rows,
                  FunctionRef<void(const Team& subteam, const BatchSlice&)> body);

}  // namespace seqfuse::cpu
