#include "plan/ring.h"

#include <map>
#include <mutex>

#include "base/fail.h"
#include "plan/gpu.h"

namespace seqfuse {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<Communicator>> rings;
};

// Never destroyed: by then MPI or Python, which a communicator calls, may be gone.
Registry& TheRegistry() {
  static Registry& registry = *new Registry;
  return registry;
}

}  // namespace

Communicator::~Communicator() = default;

void register_ring(int64_t ring_id, std::shared_ptr<Communicator> communicator) {
  Require(ring_id >= 0, "register_ring: ring_id must be at least 0, got ", ring_id);
  const std::scoped_lock lock(TheRegistry().mutex);
  TheRegistry().rings[ring_id].swap(communicator);  // The old one is destroyed outside the lock.
}

Ring::Ring(Sharding sharding, void* stream) : stream_(stream) {
  if (sharding.ring_id == -1) return;
  {
    const std::scoped_lock lock(TheRegistry().mutex);
    const auto found = TheRegistry().rings.find(sharding.ring_id);
    if (found != TheRegistry().rings.end()) communicator_ = found->second;
  }
  Require(communicator_ != nullptr, "ring_id ", sharding.ring_id, " has not been registered");
  Require(communicator_->size() == sharding.nranks, "nranks must be ", communicator_->size(),
          " like the size of ring ", sharding.ring_id, ", got ", sharding.nranks);
  rank_ = communicator_->rank();
}

void Ring::AgreeOnSeed(const Tensor& seed, int64_t* agreed) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;  // Spreads neighbouring rings far apart.
  const uint64_t offset = kGoldenRatio * communicator_->first_global_rank();
  if (seed.device.type == DeviceType::kCpu) {
    *agreed = static_cast<int64_t>(seed.at<int64_t>() + offset);
  } else {
    Gpu::Get().OffsetSeed(seed.pointer<int64_t>(), offset, agreed, stream_);
  }
  communicator_->Broadcast(Tensor(agreed, {}, {}, seed.device), stream_);
}

}  // namespace seqfuse
