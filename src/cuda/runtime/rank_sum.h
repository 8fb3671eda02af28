#pragma once

#include "cuda/runtime/packs.h"

namespace seqfuse::cuda {

// SumOverRanks on a GPU: a tensor that is the sum of every rank's part, or with no ring the part.
class RankSum {
 public:
  RankSum(Context& context, const Tensor& total)
      : context_(context),
        total_(total),
        part_(context.sharded() && total ? context.Scratch(DType::kFloat32, total.shape) : total) {}

  const Tensor& part() const { return part_; }

  void Deliver() const {
    if (!context_.sharded() || !total_ || context_.planning()) return;
    context_.ring().AllReduce(part_);
    Copy(context_, part_, total_);
  }

 private:
  const Context& context_;
  Tensor total_, part_;
};

}  // namespace seqfuse::cuda
