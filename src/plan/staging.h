// Giving an implementation each tensor in the form that it asks for.
#pragma once

#include "plan/description.h"

namespace seqfuse::detail {

struct Stage {
  Tensor seen;  // What the implementation gets, but for the address.

  bool copies = false;  // Through scratch; otherwise `seen` is a view of the caller's memory.
  Tensor outside;       // The two ends of the copy, but for their addresses.
  Tensor inside;
  int64_t bytes = 0;
};

// `expected` is the shape that the slot's pattern stands for in this call.
Stage PlanStage(const Slot& slot, const Tensor& given, const Shape& expected, Staging staging,
                const Abilities& abilities);

}  // namespace seqfuse::detail
