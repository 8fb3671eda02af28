// A stack's cache may hold float16 where the data is float32. The public operators refuse that, as
// neither their backward passes nor a GPU could take it. So a stack runs private twins of them.
#pragma once

#include "plan/description.h"

namespace seqfuse::detail {

// The operator, but that no gradient passes through `slots`, which may then be narrow. An operator
// has one twin, so every caller names the same slots.
template <class Op>
const Description& WithNarrowCache(std::string_view slots) {
  static const Description twin = [&] {
    Description description = Op::description();
    for (Slot& slot : description.slots) {
      if (Mentions(slots, slot.name)) slot.traits |= kCache | kConstant;
    }
    return description;
  }();
  return twin;
}

}  // namespace seqfuse::detail
