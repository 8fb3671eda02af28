#pragma once

#include <memory>

#include "seqfuse/communicator.h"

namespace seqfuse {

// The options of an operator that can be split over ranks.
struct Sharding {
  int64_t nranks = 1;
  int64_t ring_id = -1;
};

// The ranks that share one call. By default, this one alone.
class Ring {
 public:
  Ring() = default;
  // Throws if the ring is unknown or has another size.
  Ring(Sharding sharding, void* stream);

  explicit operator bool() const { return communicator_ != nullptr; }
  int rank() const { return rank_; }

  void AllReduce(const Tensor& dense) const { communicator_->AllReduce(dense, stream_); }
  // Writes rank 0's seed, made particular to this ring, to `agreed` on the same device.
  void AgreeOnSeed(const Tensor& seed, int64_t* agreed) const;

 private:
  std::shared_ptr<Communicator> communicator_;
  void* stream_ = nullptr;
  int rank_ = 0;
};

}  // namespace seqfuse
