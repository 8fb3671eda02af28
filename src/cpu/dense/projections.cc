#include "cpu/targets.h"
#include "ops/projections/operator.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/projections.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// With many rows each thread takes its own. With few, each narrows them all, which is quicker than
// sharing them, and takes a part of each weight.
void ProjectionsKernel(Context& context, const ProjectionsTensors& t, const NoOptions&) {
  constexpr int64_t kRowsToWorkAlone = kWholeTiles / 2;
  const int64_t rows = t.x.shape[0], depth = t.x.shape[1];
  const Multiplier multiply(context);
  const PrivateMatrix room(context, std::min(rows, kNarrowedRows), NarrowWidth(depth));
  if (context.planning()) return;
  const int64_t columns = t.queries.shape[1] + t.keys.shape[1] + t.values.shape[1];
  Parallel(
      ThreadsFor(context.threads(), ProductCycles(rows, depth, columns)), [&](const Team& all) {
        const bool alone = rows >= kRowsToWorkAlone * all.size() || multiply.KeepsRows(all, rows);
        const Team team = alone ? all.Subteam(1) : all;
        const Range mine = alone ? all.Share(rows) : Range{0, rows};
        for (int64_t i = 0, blocks = DivideUp(mine.size(), kNarrowedRows); i < blocks; ++i) {
          const Range some = mine.Part(i, blocks, multiply.tile_rows());
          const Matrix x = Matrix::Of(t.x).Rows(some), first = Matrix::OfWeight(t.query_weight);
          const Matrix narrowed = multiply.NarrowedIn(room[all.thread()], x, first);
          multiply.Narrow(x, first, narrowed);
          for (const ProjectionsTensors::Projection& projection : t.Each()) {
            const Matrix weight = Matrix::OfWeight(projection.weight);
            const Matrix y = Matrix::Of(projection.y).Rows(some);
            const auto add_bias = [&](Range strip, Range part) {
              const float* bias = projection.bias.pointer<float>(part.begin);
              for (int64_t row = strip.begin; row < strip.end; ++row)
                AddRow(bias, y.At(row, part.begin), part.size());
            };
            multiply(team, {multiply.NarrowsAlike(first, weight) ? narrowed : x, weight, y},
                     projection.bias ? add_bias : Epilogue());
          }
        }
      });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Projections, ProjectionsKernel)
#endif
