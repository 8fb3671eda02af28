#include "ops/reference.h"
#include "ops/formulas.h"
#include "ops/rotate/operator.h"

namespace seqfuse::reference {
namespace {

// (a, b) as (-b, a). Its transpose is its negative.
Row QuarterTurn(const Row& x) {
  const size_t half = x.size() / 2;
  Row turned(x.size());
  for (size_t i = 0; i < half; ++i) turned[i] = -x[half + i], turned[half + i] = x[i];
  return turned;
}

}  // namespace

template <>
void Run(Context& context, const RotateTensors& t, const RotateOptions& options) {
  if (context.planning()) return;
  for (int64_t sample = 0; sample < t.x.shape[0]; ++sample) {
    for (int64_t token = 0; token < t.x.shape[1]; ++token) {
      const Row cos = Read(t.cos, {sample, token}), sin = Read(t.sin, {sample, token});
      for (int64_t head = 0; head < t.x.shape[2]; ++head) {
        const Row x = Read(t.x, {sample, token, head});
        Write(t.y, {sample, token, head},
              options.transposed ? Row(x * cos - QuarterTurn(x * sin))
                                 : Row(x * cos + QuarterTurn(x) * sin));
      }
    }
  }
}

}  // namespace seqfuse::reference
