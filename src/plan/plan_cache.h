#pragma once

#include <memory>

#include "plan/plan.h"

namespace seqfuse::detail {

// The cache drops the plan that has gone unused for longest.
inline constexpr size_t kPlanCacheCapacity = 1024;

// The plan for exactly these layouts and options, made if the cache does not hold it.
std::shared_ptr<const Plan> CachedPlan(const Description& description,
                                       std::optional<int> implementation_index, const void* tensors,
                                       const void* options);

}  // namespace seqfuse::detail
