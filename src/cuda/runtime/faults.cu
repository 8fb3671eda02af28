#include "cuda/runtime/faults.h"

#include <string>

namespace seqfuse::cuda {
namespace {

// One per device, not per stream: a graph may be replayed on another stream than it was captured
// on.
__device__ Fault device_fault;

Fault* DeviceFault() {
  void* address = nullptr;
  Check(cudaGetSymbolAddress(&address, static_cast<const void*>(&device_fault)),
        "cudaGetSymbolAddress");
  return static_cast<Fault*>(address);
}

// One block.
struct SegmentKernel {
  Segments segments;
  View given;
  Guard guard;

  SEQFUSE_DEVICE Range Allowed(int64_t i) const {
    const int64_t end = segments.positions + 1;
    if (!segments.packed) return {0, end};
    const Range rising = i == 0 ? Range{0, 1} : Range{Max(given.Integer(i - 1), 0), end};
    return i == segments.count ? Intersect(rising, {end - 1, end}) : rising;
  }

  SEQFUSE_DEVICE void operator()(int64_t) const {
    bool bad = false;
    for (int64_t i = Thread(); i < given.width; i += kBlock)
      bad |= !guard.Allows(given.Integer(i), Allowed(i), i);
    bad = AnyInBlock(bad);
    if (Thread() == 0) *segments.poison = bad ? kNan : 0;
    // After a fault, every position is padding, or else part of the last packed sample.
    for (int64_t i = Thread(); i < segments.count; i += kBlock) {
      if (!segments.packed) {
        segments.table[i] = {i, {0, bad ? 0 : given.Integer(i)}};
      } else if (bad) {
        segments.table[i] = {0, {0, i + 1 == segments.count ? segments.positions : 0}};
      } else {
        segments.table[i] = {0, {given.Integer(i), given.Integer(i + 1)}};
      }
    }
  }
};

}  // namespace

Guard::Guard(std::string_view name) : fault_(DeviceFault()) { name.copy(name_, sizeof(name_) - 1); }

void RaiseFault(cudaStream_t stream) {
  Fault fault{};
  Check(cudaMemcpyAsync(&fault, DeviceFault(), sizeof(fault), cudaMemcpyDeviceToHost, stream),
        "cudaMemcpyAsync");
  Check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  if (fault.claimed == 0) return;
  Check(cudaMemsetAsync(DeviceFault(), 0, sizeof(fault), stream), "cudaMemsetAsync");
  Check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  Fail<ErrorCode::kOutOfRange>(fault.name, " must be from ", fault.least, " to ", fault.most,
                               ", got ", fault.value, " at position [", fault.position, "]");
}

Segments::Segments(Context& context, const Sequences& sequences, std::string_view side)
    : count(sequences.count()), positions(sequences.positions), packed(sequences.offsets) {
  if (!packed && !sequences.lengths) return;
  table = context.Shared<Segment>(count + 1);
  poison = context.Shared<float>(1);
  const Guard guard(std::string(side) + (packed ? "offsets" : "lengths"));
  Launch(context, 1, SegmentKernel{*this, packed ? sequences.offsets : sequences.lengths, guard});
}

}  // namespace seqfuse::cuda
