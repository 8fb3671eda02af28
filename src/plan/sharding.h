// What the kernels of sharded operators share.
#pragma once

#include "base/scalar.h"
#include "plan/implementation.h"
#include "seqfuse/embedding.h"

namespace seqfuse {

// A tensor that is the sum of every rank's part. With no ring, the part is the tensor itself.
// It is for the CPU.
class SumOverRanks {
 public:
  SumOverRanks(Context& context, const Tensor& total)
      : context_(context), total_(total), part_(total) {
    if (!context.sharded() || !total) return;
    const Tensor dense(nullptr, AccumulatorOf(total.dtype), total.shape);
    if (total.dtype != dense.dtype || total.strides != dense.strides || total.accumulate) {
      part_ = context.Scratch(dense.dtype, dense.shape);
    }
  }

  const Tensor& part() const { return part_; }

  // After this, the part holds the sum. It may be worked on further before it is delivered.
  void Reduce() const {
    if (context_.sharded() && part_) context_.ring().AllReduce(part_);
  }
  void Deliver() const {
    if (part_.data != total_.data) CopyView(part_, total_, context_.threads());
  }

 private:
  const Context& context_;
  Tensor total_, part_;
};

// The rows of an embedding table that this rank holds.
struct TableShard {
  TableShard(const Context& context, int64_t rows, const EmbeddingOptions& options)
      : held(Range{0, rows} + context.ring().rank() * rows) {
    if (!options.padding_idx) return;
    padding = RowOf(*options.padding_idx + (*options.padding_idx < 0 ? rows * options.nranks : 0));
  }

  // -1 if another rank has it.
  constexpr int64_t RowOf(int64_t index) const {
    return held.contains(index) ? index - held.begin : -1;
  }

  Range held;
  int64_t padding = -1;  // The row that gets no gradient.
};

}  // namespace seqfuse
