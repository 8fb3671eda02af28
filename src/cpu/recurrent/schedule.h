// Who does what in a recurrent layer, forward and backward.
#pragma once

#include "cpu/recurrent/rows.h"
#include "ops/recurrence.h"
#include "platform/team.h"

namespace seqfuse::cpu {

// Some places of one direction: neighbours, or with lengths every stride-th, so that slices have
// alike lengths. Slices never wait for each other.
struct BatchSlice {
  int64_t direction;
  int64_t first;
  int64_t stride;
  int64_t rows;

  int64_t place(int64_t row) const { return first + row * stride; }
  int64_t RowsAmong(int64_t places) const {
    if (places > place(rows - 1)) return rows;
    return places > first ? DivideUp(places - first, stride) : 0;
  }
  // Its own among rows that there is one of for each place.
  EvenRows Among(EvenRows of_places) const { return of_places.From(first, stride); }
};

// The samples in order of falling length; a sample's place is its index in that order. Those still
// running at a step hold the first places, so each step is one dense product over real tokens.
class SortedBatch {
 public:
  SortedBatch(Context& context, const Recurrence& recurrence);
  void Sort();
  // Some neighbouring places, as a batch of their own. `scratch` has room for steps + 1 counts.
  SortedBatch Band(Range places, int64_t* scratch) const;

  int64_t longest() const { return longest_; }
  int64_t tokens() const { return tokens_before_[longest_]; }
  int64_t sample(int64_t place) const { return samples_[place]; }
  int64_t tokens_before(int64_t step) const { return tokens_before_[step]; }
  int64_t running(int64_t step) const {
    return 0 <= step && step < longest_ ? tokens_before_[step + 1] - tokens_before_[step] : 0;
  }

  // A slice's rows at one step of a tensor whose leading axes are like x's, from `column` on.
  [[gnu::always_inline]] ScatteredRows Tokens(const Tensor& tensor, int64_t step,
                                              const BatchSlice& slice, int64_t column = 0) const {
    const int64_t outer = r_.packing ? 0 : step;
    const int64_t inner =
        r_.packing == Packing::kByStep ? whole_.tokens_before[step] : step - outer;
    return {reinterpret_cast<intptr_t>(tensor.pointer(outer, inner, column)),
            tensor.strides[1] * SizeOf(tensor.dtype), starts_ + slice.first, slice.stride,
            tensor.dtype};
  }
  // The same of a [units, batch, width] state.
  ScatteredRows States(const Tensor& state, int64_t unit, const BatchSlice& slice) const {
    return {reinterpret_cast<intptr_t>(state.pointer(unit)), state.strides[1] * SizeOf(state.dtype),
            samples_ + slice.first, slice.stride, state.dtype};
  }
  // The same of saved state. Tokens fill it from the start, by plane, step and place, so the pages
  // that padding would take are never touched.
  [[gnu::always_inline]] EvenRows Saved(EvenRows saved, int64_t plane, int64_t step,
                                        const BatchSlice& slice) const {
    return slice.Among(
        saved.From(plane * whole_.tokens + whole_.tokens_before[step] + whole_.first));
  }

  // Whether a row's state is zeroed on its way into `step`.
  bool Resets(const RecurrentUnit& unit, int64_t step, const BatchSlice& slice, int64_t row) const {
    if (!r_.resets) return false;
    const int64_t cut = SequenceWalk{longest_, unit.reversed}.Cut(step);
    return slice.place(row) < running(cut) &&
           *static_cast<const bool*>(Tokens(r_.resets, cut, slice).At(row));
  }

 private:
  void CountTokens(int64_t places);

  const Recurrence& r_;
  int64_t* samples_;
  int64_t* starts_;  // Where each place's first token is on the second axis of x.
  int64_t* tokens_before_;
  int64_t longest_ = 0;
  // Where a band lies in the whole batch.
  struct {
    const int64_t* tokens_before;
    int64_t tokens, first;
  } whole_ = {};
};

// How many threads a recurrence can use.
int RecurrentThreads(int available, const Recurrence& recurrence, const SortedBatch& sorted);

// Cuts a layer into slices of at most `most_rows`, and calls body(subteam, slice) for each on the
// threads that share it. A subteam of several cuts each product by columns, so that each thread
// keeps its part of the weights in its own cache, at the price of two barriers a step.
void ForEachSlice(const Team& team, const Recurrence& recurrence, int64_t most_rows,
                  FunctionRef<void(const Team& subteam, const BatchSlice&)> body);

// team.Share(rows), less the divisions that a short step would feel.
inline Range ShareOfRows(const Team& team, int64_t rows) {
  return team.size() == 1 ? Range{0, rows} : team.Share(rows);
}

}  // namespace seqfuse::cpu
