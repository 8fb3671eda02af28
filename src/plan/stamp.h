// Tying saved state to the plan that saved it.
#pragma once

#include "plan/description.h"

namespace seqfuse::detail {

// An int64 scalar in host memory, whatever the device, so that checking it waits for nothing.
inline constexpr const char* kStampName = "saved_plan";

// A hash of what a forward plan and its backward plan must agree on: the operator, the options, and
// the inputs' presence, dtypes and shapes. Strides, threads and the implementation may differ.
//
// Backward also reads a cache's lengths, which the next call may advance in place. So on the CPU,
// forward flips the stamp's low half by a hash of the lengths that it leaves.
class Stamp {
 public:
  Stamp() = default;
  Stamp(const Description& description, const void* tensors, const void* options);

  int64_t value() const { return value_; }

  // Backward throws if it finds another stamp, and forward writes it. Without one, neither acts.
  void Check(const void* tensors) const;
  void Write(const void* tensors) const;

 private:
  uint32_t HashOfLengths(const void* tensors) const;

  const Slot* slot_ = nullptr;
  const Slot* lengths_ = nullptr;
  int64_t value_ = 0;
};

}  // namespace seqfuse::detail
