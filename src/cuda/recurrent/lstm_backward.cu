// The rounds run in reverse, and leave the gradients of the gate products. Those of the weights and
// of the input are then products over all steps at once.
#include "cuda/recurrent/lstm_backward.h"

#include "cuda/kernels.h"
#include "cuda/recurrent/lstm_persistent.h"
#include "cuda/runtime/packs.h"
#include "cuda/runtime/product.h"

namespace seqfuse::cuda {
namespace {

SEQFUSE_DEVICE float FromNextStep(const LstmBackwardPass& pass, const StateElement& at) {
  return pass.grad_h.Get(at.direction, at.sample, at.column) *
         pass.layer.RecurrentFactor(at.direction, at.sample, at.column);
}

// With a projection: gathers the gradient of h, for this round's product and for the weight's.
struct ProjectedKernel {
  LstmBackwardPass pass;
  View of_round, of_steps;
  int64_t taken;

  SEQFUSE_DEVICE void operator()(int64_t index) const {
    const StateElement at(pass.layer, pass.layer.output, index);
    const bool real = taken < at.walk.length;
    const float gradient = real ? pass.OfH(at, taken, FromNextStep(pass, at)) : 0;
    of_round.Set(gradient, at.direction, at.sample, at.column);
    of_steps.Set(gradient, at.direction, real ? at.walk.Step(taken) : taken, at.sample, at.column);
  }
};

struct CellKernel {
  LstmBackwardPass pass;
  View of_round;          // [directions, batch, 4 hidden]: the gradient of the state's product.
  View grad_gates;        // Likewise in float32, with a norm: the gradient before it.
  View grad_unprojected;  // [directions, batch, hidden], float32, with a projection.
  View unprojected;       // [directions, steps, batch, hidden], likewise: computed again.
  int64_t taken;

  // Of one of the four gates' columns.
  SEQFUSE_DEVICE void Emit(const CellBlock& block, int64_t step, int64_t at, float of_x,
                           float of_h) const {
    pass.grad_products[0].Set(of_x, block.direction, step, block.sample, at);
    pass.grad_products[1].Set(of_h, block.direction, step, block.sample, at);
    of_round.Set(of_h, block.direction, block.sample, at);
  }

  SEQFUSE_DEVICE void operator()(int64_t number) const {
    const LstmLayer& layer = pass.layer;
    const int64_t hidden = layer.hidden;
    CellBlock block(layer, number);
    const int64_t direction = block.direction, sample = block.sample;
    if (taken >= block.walk.length) {
      return block.ForEachColumn([&](int64_t column) {
        for (int gate = 0; gate < 4; ++gate) Emit(block, taken, gate * hidden + column, 0, 0);
        unprojected.Set(0, direction, taken, sample, column);
      });
    }
    const int64_t step = block.walk.Step(taken);
    block.Begin(pass.products[0].At<float>(direction, step, sample, 0),
                pass.products[1] ? pass.products[1].At<float>(direction, step, sample, 0) : nullptr,
                pass.CellBefore(block.unit, sample, block.walk, taken));
    float* grad_c = pass.grad_c.At<float>(direction, sample, 0);
    float* grad_vectors = pass.grad_vectors.At<float>(direction, sample, 0);
    float* before_norm = grad_gates.At<float>(direction, sample, 0);

    struct Output {
      Gates gates;
      float h, grad_o;
      float grad_shown, grad_cell;  // What reaches the cell through its norm, and round it.
    };
    const auto output_at = [&](int64_t column) {
      const StateElement at(block, column);
      const Gates gates = block.GatesAt(column);
      const float squashed = tanhf(block.Shown(gates.cell, column));
      const float of_h = layer.projects ? grad_unprojected.Get(direction, sample, column)
                                        : pass.OfH(at, taken, FromNextStep(pass, at));
      const float of_c = pass.OfC(at, taken, grad_c[column]);
      const float through = of_h * gates.o * (1 - squashed * squashed);
      const bool carries_shown = layer.norm == LstmNorm::kSummedGates;
      return Output{gates, gates.o * squashed, of_h * squashed,
                    carries_shown ? through + of_c : through, carries_shown ? 0 : of_c};
    };
    const auto means_of = [](TwoSums sums, int64_t width) {
      sums = TeamSum(sums, kBlock);
      return TwoSums{sums.first / width, sums.second / width};
    };

    TwoSums cell_means;
    if (layer.normed()) {
      block.ForEachColumn([&](int64_t column) {
        const Output output = output_at(column);
        const float normalized = block.cell_moments.Normalize(output.gates.cell);
        const float scaled = output.grad_shown * block.Vector(kCellScale, column);
        cell_means.first += scaled, cell_means.second += scaled * normalized;
        grad_vectors[kCellScale * hidden + column] += output.grad_shown * normalized;
        grad_vectors[kCellShift * hidden + column] += output.grad_shown;
      });
      cell_means = means_of(cell_means, hidden);
    }

    TwoSums gate_means[2];
    block.ForEachColumn([&](int64_t column) {
      const Output output = output_at(column);
      float through = output.grad_shown;
      if (layer.normed()) {
        through = block.cell_moments.Backward(
            RoundedProduct(through, block.Vector(kCellScale, column)),
            block.cell_moments.Normalize(output.gates.cell), cell_means);
      }
      const Gates::Gradients gradients =
          output.gates.Backward(through + output.grad_cell, output.grad_o);
      grad_c[column] = gradients.c_in;
      unprojected.Set(output.h, direction, step, sample, column);
      SEQFUSE_UNROLL
      for (int gate = 0; gate < 4; ++gate) {
        const int64_t at = gate * hidden + column;
        const float gradient = gradients.gate[gate];
        grad_vectors[kOffset * hidden + at] += gradient;
        if (!layer.normed()) {
          Emit(block, step, at, gradient, gradient);
          continue;
        }
        before_norm[at] = gradient;
        SEQFUSE_UNROLL
        for (int which = 0; which < 2; ++which) {
          if (which == block.products()) break;
          const LstmVector scale = which == 0 ? kGateScale : kRecurrentScale;
          const float normalized = block.Normalized(which, at),
                      scaled = gradient * block.Vector(scale, at);
          gate_means[which].first += scaled, gate_means[which].second += scaled * normalized;
          grad_vectors[scale * hidden + at] += gradient * normalized;
        }
      }
    });
    if (!layer.normed()) return;

    gate_means[0] = means_of(gate_means[0], 4 * hidden);
    if (block.products() == 2) gate_means[1] = means_of(gate_means[1], 4 * hidden);
    block.ForEachColumn([&](int64_t column) {
      for (int64_t at = column; at < 4 * hidden; at += hidden) {
        const auto through_norm = [&](int which, LstmVector scale) {
          return block.gate_moments[which].Backward(
              RoundedProduct(before_norm[at], block.Vector(scale, at)), block.Normalized(which, at),
              gate_means[which]);
        };
        const float of_x = through_norm(0, kGateScale);
        Emit(block, step, at, of_x,
             block.products() == 2 ? through_norm(1, kRecurrentScale) : of_x);
      }
    });
  }
};

// The h that went into each step's product, as [directions, steps, batch, output]; zero for
// padding.
void GatherStates(Queue queue, const LstmLayer& layer, const View& hx, const View& outputs,
                  const View& states) {
  ForEachPack(queue, layer.directions * layer.steps * layer.batch, layer.output,
              [=] __device__(int64_t row, int64_t column) {
                const int64_t sample = row % layer.batch, taken = row / layer.batch % layer.steps;
                const int64_t direction = row / layer.batch / layer.steps;
                const SequenceWalk walk = layer.Walk(direction, sample);
                Pack pack = {};
                if (taken < walk.length && !layer.Resets(walk, taken, sample)) {
                  View before =
                      taken == 0 ? hx.From(layer.first_unit + direction, 0, 0)
                                 : outputs.From(walk.Step(taken - 1), 0, direction * layer.output);
                  before.width = Min(before.width, layer.output);
                  pack = before.Load(sample, column) *
                         DropoutFactors(layer.recurrent_dropout[direction], {0, sample}, column);
                }
                states.From(direction, taken < walk.length ? walk.Step(taken) : taken, 0, 0)
                    .Store(pack, sample, column);
              });
}

void Finish(Queue queue, const LstmBackwardPass& pass, const View& grad_hx, const View& grad_cx) {
  if (!grad_hx && !grad_cx) return;
  const LstmLayer& layer = pass.layer;
  ForEachIndex(queue, layer.directions * layer.batch * layer.hidden, [=] __device__(int64_t index) {
    const StateElement at(pass.layer, pass.layer.hidden, index);
    grad_cx.Set(
        pass.Carried(at, -1, pass.grad_c.Get(at.direction, at.sample, at.column), pass.grad_cy),
        at.unit, at.sample, at.column);
    if (at.column < pass.layer.output)
      grad_hx.Set(pass.Carried(at, -1, FromNextStep(pass, at), pass.grad_hy), at.unit, at.sample,
                  at.column);
  });
}

void SumVectors(Context& context, const Tensor& of_samples, const LstmTensors& grad, int64_t unit,
                int64_t hidden) {
  const auto sum = [&](const TensorList& list, LstmVector which) {
    const Tensor& total = Entry(list, unit);
    if (total) SumPartials(context, of_samples.Slice(1, which * hidden, total.size()), total);
  };
  for (const TensorList& list :
       {grad.bias_ih, grad.bias_hh, grad.gate_norm_shift, grad.recurrent_norm_shift})
    sum(list, kOffset);
  sum(grad.gate_norm_scale, kGateScale);
  sum(grad.recurrent_norm_scale, kRecurrentScale);
  sum(grad.cell_norm_scale, kCellScale);
  sum(grad.cell_norm_shift, kCellShift);
}

// The scratch that every layer uses in turn.
struct Buffers {
  Buffers(Context& context, const LstmLayer& layer, const LstmTensors& t,
          const LstmOptions& options) {
    const DType data = t.x.dtype, sums = DType::kFloat32;
    const int64_t gates = 4 * layer.hidden;
    const auto per_step = [&](DType dtype, int64_t width, bool used = true) {
      return used ? PaddedScratch(context, dtype,
                                  {layer.directions, layer.steps, layer.batch, width})
                  : Tensor();
    };
    const auto per_round = [&](DType dtype, int64_t width, bool used = true) {
      return used ? PaddedScratch(context, dtype, {layer.directions, layer.batch, width})
                  : Tensor();
    };
    for (int64_t later = 0; later < Min<int64_t>(options.num_layers, 2); ++later) {
      const Shape shape = {layer.steps, layer.batch,
                           later == 1 ? layer.directions * layer.output : t.x.shape[2]};
      input[later] = PaddedScratch(context, data, shape);
      grad_input[later] = PaddedScratch(context, sums, shape);
    }
    states = per_step(data, layer.output);
    for (Tensor& product : products) product = per_step(sums, gates, options.low_memory);
    grad_products[0] = per_step(data, gates);
    grad_products[1] = per_step(data, gates, options.norm == LstmNorm::kEachProduct);
    of_round = per_round(data, gates);
    grad_gates = per_round(sums, gates, layer.normed());
    grad_vectors = per_round(sums, layer.vector_width());
    grad_h = per_round(sums, layer.output);
    grad_c = per_round(sums, layer.hidden);
    unprojected = per_step(data, layer.hidden, layer.projects);
    grad_unprojected = per_round(sums, layer.hidden, layer.projects);
    projected_of_round = per_round(data, layer.output, layer.projects);
    projected_of_steps = per_step(data, layer.output, layer.projects);
  }

  Tensor input[2], grad_input[2];  // Of the first layer, and of the later ones.
  Tensor states, products[2], grad_products[2], of_round, grad_gates, grad_vectors, grad_h, grad_c;
  Tensor unprojected, grad_unprojected, projected_of_round, projected_of_steps;
};

void StepBack(Context& context, const Multiplier& multiply, const LstmBackwardPass& pass,
              const Buffers& buffers, const Tensor& weight_hh, const Tensor& weight_hr) {
  Fill(context, buffers.grad_vectors, 0);
  const Product unproject(multiply,
                          {buffers.projected_of_round, weight_hr, buffers.grad_unprojected});
  const Product recur(multiply, {buffers.of_round, weight_hh, buffers.grad_h});
  for (int64_t taken = pass.layer.steps - 1; taken >= 0 && !context.planning(); --taken) {
    if (pass.layer.projects) {
      ForEachIndex(
          context, buffers.projected_of_round.size(),
          ProjectedKernel{pass, buffers.projected_of_round, buffers.projected_of_steps, taken});
    }
    unproject();
    Launch(context, CellBlock::Count(pass.layer),
           CellKernel{pass, buffers.of_round, buffers.grad_gates, buffers.grad_unprojected,
                      buffers.unprojected, taken},
           kTeamSumBytes);
    recur();
  }
}

void RunLayers(Context& context, const Backward<LstmTensors>& t, const LstmOptions& options,
               bool persists) {
  const LstmTensors& forward = t.forward;
  const LstmTensors& grad = t.grad;
  LstmLayer layer(context, forward, options);
  const int64_t directions = layer.directions, gates = 4 * layer.hidden;
  const auto persistence = persists ? Persistence::For(context, layer, true) : std::nullopt;
  const Buffers buffers(context, layer, forward, options);
  const Multiplier multiply(context,
                            Max(buffers.grad_products[0].size(), forward.weight_hh[0].size()));
  const Tensor& grad_of_h = buffers.grad_products[buffers.grad_products[1] ? 1 : 0];

  for (int64_t number = options.num_layers - 1; number >= 0; --number) {
    layer.Select(context, forward, options, number);
    const Tensor& input = buffers.input[number > 0];
    const Tensor& grad_input = buffers.grad_input[number > 0];
    const Dropout dropout = RecurrenceOf(forward, options).InputDropout(number);
    PassTokens(context, layer,
               number == 0 ? forward.x : forward.saved_outputs.Select(0, number - 1), dropout,
               input);
    GatherStates(context, layer, forward.hx, forward.saved_outputs.Select(0, number),
                 buffers.states);
    const Tensor weight_ih = StackWeights(context, layer, forward.weight_ih);
    const Tensor weight_hh = StackWeights(context, layer, forward.weight_hh);

    LstmBackwardPass pass = {layer,
                             forward.cx,
                             forward.saved_cells,
                             {buffers.products[0], buffers.products[1]},
                             number + 1 == options.num_layers ? grad.y : buffers.grad_input[1],
                             grad.hy,
                             grad.cy,
                             grad.cells,
                             {buffers.grad_products[0], buffers.grad_products[1]},
                             buffers.grad_vectors,
                             buffers.grad_h,
                             buffers.grad_c};
    if (options.low_memory) {
      for (int64_t direction = 0; direction < directions; ++direction) {
        multiply({AsTokens(input), weight_ih.Select(0, direction).Transposed(),
                  AsTokens(buffers.products[0]).Select(0, direction)});
      }
      multiply({AsTokens(buffers.states), weight_hh.Transposed(), AsTokens(buffers.products[1])});
    } else {
      const Tensor saved = forward.saved_products.Slice(0, layer.first_unit, directions);
      pass.products[0] = saved;
      if (buffers.grad_products[1]) pass.products[1] = saved.Slice(3, gates, gates);
    }
    if (persistence) {
      persistence->Reset(context);
      persistence->Backward(context, pass, weight_hh);
    } else {
      StepBack(context, multiply, pass, buffers, weight_hh,
               StackWeights(context, layer, forward.weight_hr));
    }
    Finish(context, pass, grad.hx, grad.cx);

    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t unit = layer.first_unit + direction;
      const auto tokens = [&](const Tensor& per_step) {
        return AsTokens(per_step).Select(0, direction);
      };
      const Tensor grad_of_x = tokens(buffers.grad_products[0]);
      multiply({grad_of_x.Transposed(), AsTokens(input), Entry(grad.weight_ih, unit)});
      multiply(
          {tokens(grad_of_h).Transposed(), tokens(buffers.states), Entry(grad.weight_hh, unit)});
      multiply({tokens(buffers.projected_of_steps).Transposed(), tokens(buffers.unprojected),
                Entry(grad.weight_hr, unit)});
      SumVectors(context, buffers.grad_vectors.Select(0, direction), grad, unit, layer.hidden);
      if (number == 0 && !grad.x) continue;
      multiply({grad_of_x, weight_ih.Select(0, direction),
                direction == 0 ? AsTokens(grad_input) : AddTo(AsTokens(grad_input))});
    }
    if (number == 0 || dropout.active())
      PassTokens(context, layer, grad_input, dropout, number == 0 ? grad.x : grad_input);
  }
}

}  // namespace

template <>
void Run(Context& context, const Backward<LstmTensors>& t, const LstmOptions& options) {
  RunLayers(context, t, options, false);
}

template <>
void RunPersistent(Context& context, const Backward<LstmTensors>& t, const LstmOptions& options) {
  RunLayers(context, t, options, true);
}

}  // namespace seqfuse::cuda
