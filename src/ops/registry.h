// The list of operators that the bindings expose.
#pragma once

#include <span>

#include "plan/description.h"

namespace seqfuse::detail {

std::span<const Description* const> PublicOperators();

// Each gives null if there is none.
const Description* FindOperator(std::string_view name);
const Description* BackwardOf(const Description& forward);

}  // namespace seqfuse::detail
