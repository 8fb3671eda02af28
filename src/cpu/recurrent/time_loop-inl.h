// The time loops. They do the matrix products, the threads, layers, directions, lengths, resets and
// dropout, and leave what lies between the products to a Cell. See CellShape.
#if defined(SEQFUSE_CPU_TIME_LOOP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_TIME_LOOP_INL_H_
#undef SEQFUSE_CPU_TIME_LOOP_INL_H_
#else
#define SEQFUSE_CPU_TIME_LOOP_INL_H_
#endif

#include <new>

#include "cpu/recurrent/cell-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Gives a thread the cell of a unit, in place of the one that it had.
using MakeCell = FunctionRef<Cell&(int64_t unit, int thread)>;

// Forward, and with `grad` backward. Each takes its scratch, and runs unless the context is
// planning.
void RunTimeLoop(Context& context, const Recurrence& recurrence, MakeCell make_cell,
                 const RecurrentTensors& t);
void RunTimeLoop(Context& context, const Recurrence& recurrence, MakeCell make_cell,
                 const RecurrentTensors& t, const RecurrentTensors& grad);

// The same as an operator's whole kernel, whose cell is Kind(shape, t, options, unit, scratch).
template <class Kind, class Options, class... Gradients>
void RunTimeLoop(Context& context, const Options& options, const RecurrentTensors& t,
                 const Gradients&... grad) {
  const Recurrence r = RecurrenceOf(t, options);
  const PerThread<Kind> cells = context.Private<Kind>(1);
  const PerThread<float> scratch = context.Private<float>(Cell::ScratchSize(r.cell));
  const auto make_cell = [&](int64_t unit, int thread) -> Cell& {
    return *new (cells[thread]) Kind(r.cell, t, options, unit, scratch[thread]);
  };
  RunTimeLoop(context, r, make_cell, t, grad...);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
