// What the CPU back end offers to the operators.
#pragma once

#include <vector>

#include "ops/token_movement/operators.h"
#include "plan/implementation.h"

namespace seqfuse::cpu {

// One per instruction set that the kernels are compiled for, the widest first.
const std::vector<Backend>& Backends();

// An operator's tuned kernel on each of them. Defined by SEQFUSE_EXPORT, beside the kernel.
template <class Op>
std::vector<Implementation> Implementations();

// These copy bytes, so they serve every dtype and instruction set.
void MoveTokens(Context& context, const ClearRowsTensors& t, const NoOptions&);
void MoveTokens(Context& context, const RepackTensors& t, const RepackOptions& options);
void MoveTokens(Context& context, const AllReduceTensors& t, const Sharding&);
void MoveTokens(Context& context, const AppendToCacheTensors& t, const NoOptions&);
void MoveTokens(Context& context, const Backward<AppendToCacheTensors>& t, const NoOptions&);

}  // namespace seqfuse::cpu
