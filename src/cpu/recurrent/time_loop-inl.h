// The time loops, and what they ask of a cell. They do the matrix products, the threads, layers,
// directions, lengths, resets and dropout. A cell does the arithmetic between the products, for one
// sample at a time, and alone knows its gates, its biases and what it saves. See CellShape.
#if defined(SEQFUSE_CPU_TIME_LOOP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_TIME_LOOP_INL_H_
#undef SEQFUSE_CPU_TIME_LOOP_INL_H_
#else
#define SEQFUSE_CPU_TIME_LOOP_INL_H_
#endif

#include <new>

#include "cpu/simd/simd-inl.h"
#include "ops/recurrence.h"
#include "plan/implementation.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// An operator's tensors, or their gradients, with the shapes that LstmTensors gives. Those that it
// does not have are left out.
struct RecurrentTensors {
  const Tensor &x, &hx, &cx;
  TensorList weight_ih, weight_hh, weight_hr;
  const Tensor &y, &hy, &cy, &cells;
  const Tensor &saved_products, &saved_cells, &saved_outputs;
};

// One sample's rows at one step.
struct ForwardRows {
  const float* products;
  const float* mask;  // The recurrent dropout's factors, if it has a rate.
  float* c;           // Updated in place.
  float* output;      // h, or what is to be projected.
  float* saved;       // Its row of saved_products. Null if nothing is to be written.
};

struct BackwardRows {
  float* products;     // Gets their gradients. In low-memory mode it comes with their values.
  const float* mask;   // As in forward.
  const float* saved;  // Null if saved_products is left out.
  const float* c_in;
  float* output;  // Gets what was projected once more. Null without a projection.
  float* grad_output;
  float* grad_c;  // Goes in as that of the new c, and comes out as that of c_in.
  float* sums;    // The sample's gradients of the cell's own parameters, which are added to.
};

// The cell of one unit. Each thread has its own, so it may keep a step's intermediate values.
class Cell {
 public:
  virtual void Forward(const ForwardRows& rows) = 0;
  virtual void Backward(const BackwardRows& rows) = 0;

  // For a cell whose step goes on after the projection. `output` is then the projected row, which
  // becomes h in place, and grad_output goes the other way. The other samples' Forward() or
  // Backward() lie between the two halves of a step.
  virtual void AfterProjection(const ForwardRows&) {}
  virtual void AfterProjectionBackward(const BackwardRows&) {}

 protected:
  ~Cell() = default;  // Cells lie in scratch, and are never destroyed.
};

// Gives a thread the cell of a unit, in place of the one that it had.
using MakeCell = FunctionRef<Cell&(int64_t unit, int thread)>;

// A MakeCell for Kind(t, options, unit, scratch), where scratch has Kind::ScratchSize() floats.
template <class Kind, class Tensors, class Options>
auto CellMaker(Context& context, const Tensors& t, const Options& options) {
  const PerThread<Kind> cells = context.Private<Kind>(1);
  const PerThread<float> scratch = context.Private<float>(Kind::ScratchSize(options));
  return [&t, &options, cells, scratch](int64_t unit, int thread) -> Cell& {
    return *new (cells[thread]) Kind(t, options, unit, scratch[thread]);
  };
}

// The layout of BackwardRows::sums. Each gradient is the total over the samples from its offset on.
struct ParameterSums {
  struct Gradient {
    TensorList of_units;
    int64_t offset;
  };
  int64_t size;
  std::span<const Gradient> gradients;
};

// Copies a row of x or y to or from float32. For a narrow one, CopyFloats() would take longer to
// find out the dtypes than to copy.
HWY_INLINE void CopyDataRow(Strip from, Strip to, int64_t size) {
  if (from.dtype != to.dtype) return CopyFloats(from, to, size);
  CopyRow(static_cast<const float*>(from.data), static_cast<float*>(to.data), size);
}

// Each is a whole kernel: it takes its scratch, and runs unless the context is planning.
void RunForwardLoop(Context& context, const Recurrence& recurrence, const RecurrentTensors& t,
                    MakeCell make_cell);
void RunBackwardLoop(Context& context, const Recurrence& recurrence, const RecurrentTensors& t,
                     const RecurrentTensors& grad, MakeCell make_cell, const ParameterSums& sums);

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
