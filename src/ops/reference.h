// The reference: plain loops in double precision that read like the formulas. It runs on one
// thread and allocates as it likes. Everything else is tested against it.
#pragma once

#include "plan/implementation.h"

namespace seqfuse::reference {

inline constexpr Backend kBackend = {
    .name = "reference",
    .staging = Staging::kFloat64,
    .refusal = [](DType data, bool forced) -> std::string_view {
      return forced || data == DType::kFloat64 ? "" : "it takes only float64 unless it is forced";
    }};

// Specialised in each operator's reference.cc.
template <class Tensors, class Options>
void Run(Context& context, const Tensors& t, const Options& options);

}  // namespace seqfuse::reference
