// A layer's input products are taken for all steps at once. Each round is then one batched product
// for both directions and one kernel, and with a projection one more of each.
#include "cuda/recurrent/lstm_forward.h"

#include "cuda/kernels.h"
#include "cuda/recurrent/lstm_persistent.h"
#include "cuda/runtime/packs.h"
#include "cuda/runtime/product.h"

namespace seqfuse::cuda {
namespace {

SEQFUSE_DEVICE void Feed(const LstmForward& pass, const StateElement& at, float h) {
  pass.h.Set(h * pass.layer.RecurrentFactor(at.direction, at.sample, at.column), at.direction,
             at.sample, at.column);
}

void Start(Queue queue, const LstmForward& pass, const View& hx, const View& cx) {
  const LstmLayer& layer = pass.layer;
  ForEachIndex(queue, layer.directions * layer.batch * layer.hidden, [=] __device__(int64_t index) {
    const StateElement at(pass.layer, pass.layer.hidden, index);
    pass.c.Set(pass.Carry(at, -1, cx.Get(at.unit, at.sample, at.column), pass.cy), at.direction,
               at.sample, at.column);
    if (at.column < pass.layer.output)
      Feed(pass, at, pass.Carry(at, -1, hx.Get(at.unit, at.sample, at.column), pass.hy));
  });
}

struct CellKernel {
  LstmForward pass;
  View from_h;       // [directions, batch, 4 hidden], float32
  View unprojected;  // [directions, batch, hidden], with a projection
  int64_t taken;

  SEQFUSE_DEVICE void operator()(int64_t number) const {
    const LstmLayer& layer = pass.layer;
    CellBlock block(layer, number);
    if (taken >= block.walk.length)
      return block.ForEachColumn([&](int64_t column) { pass.EmitPadding({block, column}, taken); });

    const int64_t step = block.walk.Step(taken);
    const View c = pass.c.From(block.direction, block.sample, 0);
    block.Begin(pass.from_x.At<float>(block.direction, step, block.sample, 0),
                from_h.At<float>(block.direction, block.sample, 0), c);
    float* saved = pass.saved_products.At<float>(block.unit, step, block.sample, 0);
    block.ForEachColumn([&](int64_t column) {
      const StateElement at(block, column);
      const Gates gates = block.GatesAt(column);
      for (int part = 0; pass.saved_products && part < 4 * block.products(); ++part)
        saved[part * layer.hidden + column] =
            block.Product(part / 4, part % 4 * layer.hidden + column);
      const float shown = block.Shown(gates.cell, column), h = gates.o * tanhf(shown);
      c.Set(pass.EmitC(at, taken, layer.norm == LstmNorm::kSummedGates ? shown : gates.cell),
            column);
      if (layer.projects) {
        unprojected.Set(h, block.direction, block.sample, column);
      } else {
        Feed(pass, at, pass.EmitH(at, taken, h));
      }
    });
  }
};

struct ProjectedKernel {
  LstmForward pass;
  View projected;  // [directions, batch, output], float32
  int64_t taken;

  SEQFUSE_DEVICE void operator()(int64_t index) const {
    const StateElement at(pass.layer, pass.layer.output, index);
    if (taken >= at.walk.length) return;
    Feed(pass, at, pass.EmitH(at, taken, projected.Get(at.direction, at.sample, at.column)));
  }
};

void RunLayers(Context& context, const LstmTensors& t, const LstmOptions& options, bool persists) {
  LstmLayer layer(context, t, options);
  const auto persistence = persists ? Persistence::For(context, layer, false) : std::nullopt;
  const int64_t steps = layer.steps, batch = layer.batch, directions = layer.directions;
  const int64_t gates = 4 * layer.hidden, outputs = directions * layer.output;
  const auto operand = [&](const Shape& shape) { return PaddedScratch(context, t.x.dtype, shape); };
  const auto sums = [&](const Shape& shape) {
    return PaddedScratch(context, DType::kFloat32, shape);
  };

  const bool stacked = options.num_layers > 1;
  const Tensor first_input = operand(t.x.shape);
  const Tensor later_input = stacked ? operand({steps, batch, outputs}) : Tensor();
  const Tensor between = stacked && !t.saved_outputs ? sums({steps, batch, outputs}) : Tensor();
  const Tensor from_x = sums({directions, steps, batch, gates}),
               from_h = sums({directions, batch, gates});
  const Tensor h =
      persistence ? persistence->first_operand() : operand({directions, batch, layer.output});
  const Tensor c = sums({directions, batch, layer.hidden});
  const Tensor unprojected = layer.projects ? operand(c.shape) : Tensor();
  const Tensor projected = layer.projects ? sums(h.shape) : Tensor();
  const Multiplier multiply(context, from_x.size());

  Tensor below = t.x;
  for (int64_t number = 0; number < options.num_layers; ++number) {
    layer.Select(context, t, options, number);
    const Tensor& input = number == 0 ? first_input : later_input;
    PassTokens(context, layer, below, RecurrenceOf(t, options).InputDropout(number), input);
    const Tensor weight_ih = StackWeights(context, layer, t.weight_ih);
    for (int64_t direction = 0; direction < directions; ++direction) {
      multiply({AsTokens(input), weight_ih.Select(0, direction).Transposed(),
                AsTokens(from_x).Select(0, direction)});
    }

    const bool last = number + 1 == options.num_layers;
    below = t.saved_outputs ? t.saved_outputs.Select(0, number) : last ? Tensor() : between;
    const LstmForward pass = {layer,
                              from_x,
                              h,
                              c,
                              below,
                              last ? t.y : Tensor(),
                              t.hy,
                              t.cy,
                              t.cells,
                              t.saved_products,
                              t.saved_cells};
    const Tensor weight_hh = StackWeights(context, layer, t.weight_hh);
    if (persistence) persistence->Reset(context);
    Start(context, pass, t.hx, t.cx);
    if (persistence) {
      persistence->Forward(context, pass, weight_hh);
      continue;
    }
    const Product recur(multiply, {h, weight_hh.Transposed(), from_h});
    const Product project(
        multiply, {unprojected, StackWeights(context, layer, t.weight_hr).Transposed(), projected});
    for (int64_t taken = 0; taken < steps && !context.planning(); ++taken) {
      recur();
      Launch(context, CellBlock::Count(layer), CellKernel{pass, from_h, unprojected, taken},
             kTeamSumBytes);
      project();
      if (projected)
        ForEachIndex(context, projected.size(), ProjectedKernel{pass, projected, taken});
    }
  }
}

}  // namespace

template <>
void Run(Context& context, const LstmTensors& t, const LstmOptions& options) {
  RunLayers(context, t, options, false);
}

template <>
void RunPersistent(Context& context, const LstmTensors& t, const LstmOptions& options) {
  RunLayers(context, t, options, true);
}

}  // namespace seqfuse::cuda
