#pragma once

#include <cstdint>
#include <memory>

#include "seqfuse/tensor.h"

namespace seqfuse {

// The ranks over which a block is split. A failed collective throws.
class SEQFUSE_API Communicator {
 public:
  virtual ~Communicator();

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Rank 0's number among all processes. It enters the dropout seed, so that data-parallel copies
  // of a block get different masks even if their generators agree.
  virtual int first_global_rank() const = 0;

  // Both work in place on a dense tensor, and leave the same bits on every rank.
  virtual void AllReduce(const Tensor& summed, void* stream) = 0;          // float32 or float64
  virtual void Broadcast(const Tensor& from_rank_zero, void* stream) = 0;  // int64
};

// Names a communicator for the operators' ring_id, in place of any that had this id. Null removes
// it.
SEQFUSE_API void register_ring(int64_t ring_id, std::shared_ptr<Communicator> communicator);

}  // namespace seqfuse
