// The list of operators that the bindings expose.
#pragma once

#include <span>

#include "plan/description.h"

namespace seqfuse::detail {

std::span<const Description* const> PublicOperators();

}  // namespace seqfuse::detail
