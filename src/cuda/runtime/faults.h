// Bad indices, lengths and offsets, which only a kernel can see. It stays within its tensors, gives
// NaN, and leaves a note for Handle::check().
#pragma once

#include <string_view>

#include "cuda/runtime/view.h"
#include "ops/attention/geometry.h"

namespace seqfuse::cuda {

struct Fault {
  int claimed;
  char name[28];
  int64_t position;  // In row-major order.
  int64_t value;
  int64_t least, most;
};

// Guards the entries of one tensor.
class Guard {
 public:
  explicit Guard(std::string_view name);

  // Whether the value is allowed. If not, it becomes the device's fault, unless there is one.
  SEQFUSE_DEVICE bool Allows(int64_t value, Range allowed, int64_t position) const {
    if (allowed.contains(value)) return true;
    if (Claim(&fault_->claimed)) {
      SEQFUSE_ROLLED
      for (size_t i = 0; i < sizeof(name_); ++i) fault_->name[i] = name_[i];
      fault_->position = position, fault_->value = value;
      fault_->least = allowed.begin, fault_->most = allowed.end - 1;
    }
    return false;
  }

 private:
  Fault* fault_;
  char name_[sizeof(Fault::name)] = {};
};

// Waits for the stream, then throws the current device's fault and clears it.
void RaiseFault(cudaStream_t stream);

// Sequences that are safe to use whatever their lengths or offsets held.
struct Segments {
  // `side` is the prefix of the names "lengths" and "offsets".
  Segments(Context& context, const Sequences& sequences, std::string_view side);

  SEQFUSE_DEVICE Segment operator[](int64_t sample) const {
    return table != nullptr ? table[sample] : Segment{sample, {0, positions}};
  }
  // To be added to results: NaN after a fault, and otherwise 0.
  SEQFUSE_DEVICE float Poison() const { return table != nullptr ? *poison : 0; }

  // The sample that a position belongs to, or pads.
  SEQFUSE_DEVICE int64_t SampleAt(int64_t batch, int64_t position) const {
    if (!packed) return batch;
    return FirstThat({0, count - 1}, [&](int64_t i) { return table[i].positions.end > position; });
  }

  int64_t count, positions;
  bool packed;
  Segment* table = nullptr;  // Null if every sample is whole.
  float* poison = nullptr;
};

}  // namespace seqfuse::cuda
