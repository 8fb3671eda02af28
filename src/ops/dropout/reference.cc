#include "ops/reference.h"
#include "ops/dropout/mask.h"
#include "ops/formulas.h"

namespace seqfuse::reference {

template <>
void Run(Context& context, const DropoutTensors& t, const DropoutOptions& options) {
  if (context.planning()) return;
  for (int64_t row = 0; row < t.x.shape[0]; ++row)
    Write(t.y, {row}, Read(t.x, {row}) * DropoutFactors(MaskOf(t, options), {row}, t.x.shape[1]));
}

template <>
void Run(Context& context, const Backward<DropoutTensors>& t, const DropoutOptions& options) {
  Run(context, OfGradients(t), options);
}

}  // namespace seqfuse::reference
