// Each expert in turn gathers its tokens, runs the feed-forward block on them, and adds the results
// to y. So a token's sum is in the order of its experts, whatever else is in the batch.
#include "cpu/targets.h"
#include "ops/experts/geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/experts.cc"
#include <hwy/foreach_target.h>

#include "cpu/dense/feed_forward-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

FeedForwardOptions BlockOptions(const ExpertsOptions& options) {
  return {.activation = options.activation,
          .dropout_rate = 0,
          .norm = Norm::kNone,
          .add_residual = false};
}

// Moves rows between the order of the tokens and that of some places.
class Gatherer {
 public:
  Gatherer(Context& context, const ExpertsTensors& t, const ExpertsOptions& options, int64_t rows)
      : routes(context, t.chosen, options.num_experts),
        x(Room(context, t.x, rows)),
        y(Room(context, t.x, rows)),
        t_(t),
        hidden_(Room(context, t.saved_hidden, rows)),
        gate_(Room(context, t.saved_gate, rows)),
        threads_(context.threads()) {}

  // The block for so many rows of scratch.
  FeedForwardTensors Block(FeedForwardTensors expert, int64_t rows) const {
    expert.x = x.Slice(0, 0, rows), expert.y = y.Slice(0, 0, rows);
    expert.saved_hidden = hidden_.Slice(0, 0, rows), expert.saved_gate = gate_.Slice(0, 0, rows);
    return expert;
  }

  // Calls body(row of scratch, place) on each.
  void ByRows(Range places, FunctionRef<void(int64_t, int64_t)> body) const {
    InParallel(places, [&](const Team& team) {
      const Range mine = team.Share(places.size());
      for (int64_t row = mine.begin; row < mine.end; ++row) body(row, places.begin + row);
    });
  }

  void GatherInput(int64_t row, int64_t place) const {
    CopyRow(t_.x.pointer<float>(routes.TokenAt(place)), x.pointer<float>(row), width());
  }
  void MoveSaved(int64_t row, int64_t place, bool saves) const {
    for (const auto& [room, saved] :
         {std::pair{&hidden_, &t_.saved_hidden}, {&gate_, &t_.saved_gate}}) {
      if (!*saved) continue;
      const Strip own = {room->pointer(row), room->dtype},
                  kept = {routes.In(*saved, place), room->dtype};
      CopyFloats(saves ? own : kept, saves ? kept : own, room->shape[1]);
    }
  }

  // A token may have chosen an expert twice, so here threads take the columns.
  void Scatter(Range places, const Tensor& rows, const Tensor& scores, const Tensor& sums) const {
    InParallel(places, [&](const Team& team) {
      const Range mine = team.Share(width(), 16);
      for (int64_t place = places.begin; place < places.end; ++place) {
        const float* from = rows.pointer<float>(place - places.begin, mine.begin);
        float* to = sums.pointer<float>(routes.TokenAt(place), mine.begin);
        const Vec score = Splat(scores ? *routes.In<float>(scores, place) : 1);
        ForEachVector(mine.size(), [=](auto at) {
          at.Store(to, hn::MulAdd(score, at.Load(from), at.Load(to)));
        });
      }
    });
  }

  int64_t width() const { return t_.x.shape[1]; }

  Routes routes;
  Tensor x, y;

 private:
  static Tensor Room(Context& context, const Tensor& like, int64_t rows) {
    if (!like) return {};
    return context.Scratch(like.dtype, {rows, Pitch(like.shape[-1])}).Slice(1, 0, like.shape[-1]);
  }
  void InParallel(Range places, FunctionRef<void(const Team&)> body) const {
    Parallel(ThreadsFor(threads_, double(places.size() * width()) / 2), body);
  }

  const ExpertsTensors& t_;
  Tensor hidden_, gate_;
  int threads_;
};

}  // namespace

void ExpertsKernel(Context& context, const ExpertsTensors& t, const ExpertsOptions& options) {
  constexpr int64_t kMostRows = 1536;
  const int64_t rows = std::min(t.chosen.size(), kMostRows);
  const Gatherer room(context, t, options, rows);
  if (context.planning())
    return FeedForwardKernel(context, room.Block(ExpertOf(t, options, 0), rows),
                             BlockOptions(options));

  ZeroView(t.y, context.threads());
  for (int64_t expert = 0; expert < options.num_experts; ++expert) {
    const Range all = room.routes.PlacesOf(expert);
    for (int64_t first = all.begin; first < all.end; first += rows) {
      const Range places = all.From(first, rows);
      room.ByRows(places, [&](int64_t row, int64_t place) { room.GatherInput(row, place); });
      Context rest = context;
      FeedForwardKernel(rest, room.Block(ExpertOf(t, options, expert), places.size()),
                        BlockOptions(options));
      room.Scatter(places, room.y, t.scores, t.y);
      if (!t.saved_outputs && !t.saved_hidden) continue;
      room.ByRows(places, [&](int64_t row, int64_t place) {
        room.MoveSaved(row, place, true);
        CopyRow(room.y.pointer<float>(row), room.routes.In<float>(t.saved_outputs, place),
                room.width());
      });
    }
  }
}

// The block writes its weights' gradients whole, so it gets all of an expert's tokens at once.
void ExpertsBackwardKernel(Context& context, const Backward<ExpertsTensors>& t,
                           const ExpertsOptions& options) {
  const ExpertsTensors &forward = t.forward, &grad = t.grad;
  const Gatherer room(context, forward, options, forward.chosen.size());
  const Tensor grad_x = grad.x ? context.Scratch(DType::kFloat32, room.x.shape) : Tensor();
  const auto block = [&](int64_t expert, int64_t rows) {
    Backward<FeedForwardTensors> one = {room.Block(ExpertOf(forward, options, expert), rows),
                                        ExpertOf(grad, options, expert)};
    one.grad.x = grad_x.Slice(0, 0, rows), one.grad.y = std::exchange(one.forward.y, {});
    return one;
  };
  if (context.planning())
    return FeedForwardBackwardKernel(context, block(0, forward.chosen.size()),
                                     BlockOptions(options));

  ZeroView(grad.x, context.threads());
  ZeroView(grad.scores);
  for (int64_t expert = 0; expert < options.num_experts; ++expert) {
    const Range places = room.routes.PlacesOf(expert);
    room.ByRows(places, [&](int64_t row, int64_t place) {
      room.GatherInput(row, place);
      room.MoveSaved(row, place, false);
      const float* grad_y = grad.y.pointer<float>(room.routes.TokenAt(place));
      const float* output = room.routes.In<float>(forward.saved_outputs, place);
      const Vec score = Splat(*room.routes.In<float>(forward.scores, place));
      const auto [along] =
          SumOver<1>(room.width(), [=, to = room.y.pointer<float>(row)](auto at, Vec* sums) {
            at.Store(to, score * at.Load(grad_y));
            sums[0] = hn::MulAdd(at.Load(grad_y), at.Load(output), sums[0]);
          });
      if (grad.scores) *room.routes.In<float>(grad.scores, place) = along;
    });
    Context rest = context;
    FeedForwardBackwardKernel(rest, block(expert, places.size()), BlockOptions(options));
    if (grad.x) room.Scatter(places, grad_x, {}, grad.x);
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Experts, ExpertsKernel, .any_dtype = "saved_hidden saved_gate")
SEQFUSE_EXPORT(seqfuse::ExpertsBackward, ExpertsBackwardKernel,
               .any_dtype = "saved_hidden saved_gate")
#endif
