#include "ops/reference.h"
#include "ops/formulas.h"
#include "ops/projections/operator.h"

namespace seqfuse::reference {

template <>
void Run(Context& context, const ProjectionsTensors& t, const NoOptions&) {
  if (context.planning()) return;
  for (const auto& [weight, bias, y] : t.Each()) {
    for (int64_t row = 0; row < t.x.shape[0]; ++row)
      Write(y, {row}, Affine(Read(t.x, {row}), weight, bias));
  }
}

}  // namespace seqfuse::reference
