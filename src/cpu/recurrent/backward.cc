// The backward time loop. Steps are taken in chunks of a few hundred tokens: each slice of a batch
// walks back through a chunk, leaving the gradients of its products, and the whole team then turns
// those into the gradients of the weights and the inputs with tall products. The chunks depend on
// the lengths alone, so the sums do not depend on the threads.
#include "cpu/recurrent/schedule.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/backward.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/moves-inl.h"
#include "cpu/recurrent/time_loop-inl.h"
#include "cpu/recurrent/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kChunkTokens = 2 * kDepthBlock;

struct Token {
  int64_t step;
  int64_t sample;
  float* grad_input;  // Its row of the layer's.
};

// The scratch of one direction.
struct Buffers {
  Buffers() = default;
  Buffers(Context& context, const Recurrence& r, int64_t capacity) {
    const CellShape& cell = r.cell;
    const int64_t projected = cell.projects() ? 1 : 0;
    tokens = context.Shared<Token>(capacity);
    inputs = SharedMatrix(context, capacity, r.widest_input());
    h_in = SharedMatrix(context, capacity, cell.h_size);
    products = SharedMatrix(context, capacity, cell.product_width());
    unprojected = SharedMatrix(context, projected * capacity, cell.unprojected_size);
    grad_projected = SharedMatrix(context, projected * capacity, cell.h_size);
    grad_unprojected = SharedMatrix(context, projected * r.batch, cell.unprojected_size);
    grad_h = SharedMatrix(context, r.batch, cell.h_size);
    grad_c = SharedMatrix(context, r.batch, cell.c_size);
    c_in = SharedMatrix(context, r.batch, cell.c_size);
    masks = SharedMatrix(context, r.training && r.recurrent_dropout > 0 ? r.batch : 0, cell.h_size);
    sums = SharedMatrix(context, r.batch, SumColumns(cell).end);
  }

  // A row for each token of a chunk, by step and then by place.
  Token* tokens = nullptr;
  Matrix inputs;    // Later, their gradients.
  Matrix h_in;      // What the recurrent product saw.
  Matrix products;  // Their gradients; before that, if the cell recomputes, themselves.
  Matrix unprojected, grad_projected;
  // A row for each place.
  Matrix grad_unprojected, grad_h, grad_c, c_in, masks, sums;
};

// Where a unit finds one of the states that its steps left.
struct StateHistory {
  const Tensor& initial;
  EvenRows saved;
  int64_t plane, width;
};

class BackwardPass {
 public:
  BackwardPass(Context& context, const Recurrence& r, const RecurrentTensors& t,
               const RecurrentTensors& grad, MakeCell make_cell)
      : r_(r),
        t_(t),
        grad_(grad),
        make_cell_(make_cell),
        capacity_(std::max(r.batch, std::min(r.positions, kChunkTokens))),
        sorted_(context, r),
        chunk_starts_(context.Shared<int64_t>(r.steps + 2)),
        multiply_(context, MayRoundSteps(context, r)),
        weight_hh_(context, multiply_, WeightList::Recurrent(r.cell, t), LayerWeights::kBackward,
                   r.directions, r.steps > 2, r.batch),
        weight_hr_(context, multiply_, WeightList::Projection(r.cell, t), LayerWeights::kBackward,
                   r.directions, r.steps > 2, r.batch),
        saved_products_(context, t.saved_products),
        saved_cells_(context, t.saved_cells),
        saved_outputs_(context, t.saved_outputs),
        between_(context.Scratch(DType::kFloat32, {std::min<int64_t>(r.layers - 1, 2), t.x.shape[0],
                                                   t.x.shape[1], r.output_size()})) {
    for (int64_t i = 0; i < r.directions; ++i) buffers_[i] = Buffers(context, r, capacity_);
  }

  void Run(int available) {
    sorted_.Sort();
    CutIntoChunks();
    for (const SavedState* saved : {&saved_products_, &saved_cells_, &saved_outputs_}) {
      saved->CopyIn(available);
    }
    Parallel(RecurrentThreads(available, r_, sorted_), [&](const Team& team) {
      for (int64_t layer = r_.layers - 1; layer >= 0; --layer) RunLayer(team, layer);
    });
  }

 private:
  // There is always one chunk, so that the weights' gradients are written even with no tokens.
  void CutIntoChunks() {
    chunk_starts_[0] = 0;
    chunks_ = 1;
    for (int64_t step = 0; step < sorted_.longest(); ++step) {
      if (Tokens({chunk_starts_[chunks_ - 1], step + 1}) > capacity_)
        chunk_starts_[chunks_++] = step;
    }
    chunk_starts_[chunks_] = sorted_.longest();
  }
  int64_t Tokens(Range steps) const {
    return sorted_.tokens_before(steps.end) - sorted_.tokens_before(steps.begin);
  }
  Range ChunkAt(const RecurrentUnit& unit, int64_t done) const {
    const int64_t chunk = unit.reversed ? done : chunks_ - 1 - done;
    return {chunk_starts_[chunk], chunk_starts_[chunk + 1]};
  }
  BatchSlice EveryPlace() const { return {.first = 0, .stride = 1, .rows = r_.batch}; }

  // The gradient of a layer's input, and so of the output of the layer below.
  Tensor GradInput(int64_t layer) const {
    if (layer == r_.layers) return grad_.y;
    return layer == 0 ? grad_.x : between_.Select(0, (layer - 1) % 2);
  }

  StateHistory HistoryOfH(const RecurrentUnit& unit) const {
    const EvenRows outputs = saved_outputs_ ? saved_outputs_.rows() + unit.column : EvenRows();
    return {t_.hx, outputs, unit.index / r_.directions, r_.cell.h_size};
  }
  // That of c, if it is a state of its own.
  StateHistory HistoryOfCell(const RecurrentUnit& unit) const {
    if (!saved_cells_) return HistoryOfH(unit);
    return {t_.cx, saved_cells_.rows(), unit.index, r_.cell.c_size};
  }

  void RunLayer(const Team& team, int64_t layer) const {
    const auto each_unit = [&](const auto& body) {
      for (int64_t i = 0; i < r_.directions; ++i) body(RecurrentUnit(r_, layer, i), buffers_[i]);
    };
    const LayerInput input(r_, sorted_, t_.x, layer, saved_outputs_.rows(), layer - 1);
    const Tensor grad_input = GradInput(layer), grad_output = GradInput(layer + 1);
    const int long_axis = t_.x.shape[0] > 1 ? 0 : 1;
    const Range to_zero = team.Share(t_.x.shape[long_axis]);
    ZeroView(grad_input.Slice(long_axis, to_zero.begin, to_zero.size()));
    weight_hh_.Prepare(team, layer);
    weight_hr_.Prepare(team, layer);
    each_unit(
        [&](const RecurrentUnit& unit, const Buffers& buffers) { Begin(team, unit, buffers); });
    team.Barrier();

    for (int64_t done = 0; done < chunks_; ++done) {
      each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
        Gather(team, input, unit, buffers, ChunkAt(unit, done), grad_input);
      });
      if (r_.cell.recomputes) {
        team.Barrier();
        each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
          Recompute(team, input, unit, buffers, Tokens(ChunkAt(unit, done)));
        });
        team.Barrier();
      }
      ForEachSlice(team, r_, kMaxElements, [&](const Team& subteam, const BatchSlice& slice) {
        const RecurrentUnit unit(r_, layer, slice.direction);
        WalkBack(subteam, slice, unit, ChunkAt(unit, done), grad_output);
      });
      team.Barrier();
      each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
        AddToWeights(team, input, unit, buffers, Tokens(ChunkAt(unit, done)), done > 0);
      });
      each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
        team.Barrier();  // The two directions may add to the same rows.
        if (grad_input) AddToInput(team, input, unit, buffers, Tokens(ChunkAt(unit, done)));
      });
      team.Barrier();
    }
    each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) { End(team, unit, buffers); });
    team.Barrier();
  }

  void Begin(const Team& team, const RecurrentUnit& unit, const Buffers& buffers) const {
    const Range mine = team.Share(r_.batch);
    for (const auto& [from, to] :
         {std::pair(&grad_.hy, &buffers.grad_h), std::pair(&grad_.cy, &buffers.grad_c)}) {
      ReadStates(sorted_, *from, unit.index, EveryPlace(), mine, EvenRows::Of(*to), to->columns);
    }
    for (int64_t place = mine.begin; place < mine.end; ++place)
      FillRow(buffers.sums.At(place), buffers.sums.columns);
    DrawMasks(sorted_, unit, EveryPlace(), mine, EvenRows::Of(buffers.masks));
  }

  // Copies the state that `step` started from: the step before's, the initial one, or zeros.
  HWY_INLINE void CopyBefore(const StateHistory& history, const RecurrentUnit& unit, int64_t step,
                             const BatchSlice& slice, Range rows, EvenRows to) const {
    const int64_t under_way = slice.RowsAmong(sorted_.running(unit.Previous(step)));
    if (under_way > 0) {
      CopyRows(sorted_.Saved(history.saved, history.plane, unit.Previous(step), slice), to,
               Intersect(rows, {0, under_way}), history.width);
    }
    if (under_way < rows.end) {
      ReadStates(sorted_, history.initial, unit.index, slice,
                 Intersect(rows, {under_way, rows.end}), to, history.width);
    }
    for (int64_t row = rows.begin; t_.resets && row < rows.end; ++row) {
      if (sorted_.Resets(unit, step, slice, row)) FillRow(to[row], history.width);
    }
  }

  // Collects the left operands of a chunk's forward products.
  void Gather(const Team& team, const LayerInput& input, const RecurrentUnit& unit,
              const Buffers& buffers, Range steps, const Tensor& grad_input) const {
    const Range mine = team.Share(Tokens(steps));
    const StateHistory history = HistoryOfH(unit);
    const BatchSlice all = EveryPlace();
    const EvenRows masks = EvenRows::Of(buffers.masks);
    for (int64_t step = steps.begin; step < steps.end; ++step) {
      const int64_t first = Tokens({steps.begin, step});
      const Range places = Intersect(mine - first, {0, sorted_.running(step)});
      if (places.empty()) continue;
      input.Gather(step, all, places, EvenRows::Of(buffers.inputs).From(first));
      const EvenRows h_in = EvenRows::Of(buffers.h_in).From(first);
      CopyBefore(history, unit, step, all, places, h_in);
      for (int64_t place = places.begin; masks && place < places.end; ++place)
        MultiplyRows(h_in[place], masks[place], h_in[place], history.width);
      if (!grad_input) continue;
      const ScatteredRows gradients = sorted_.Tokens(grad_input, step, all);
      for (int64_t place = places.begin; place < places.end; ++place)
        buffers.tokens[first + place] = {step, sorted_.sample(place), gradients[place]};
    }
  }

  void Recompute(const Team& team, const LayerInput& input, const RecurrentUnit& unit,
                 const Buffers& buffers, int64_t tokens) const {
    const Range rows = {0, tokens};
    const CellShape& cell = r_.cell;
    multiply_(team, {buffers.inputs.Block(rows, {0, input.width()}),
                     WeightList::Input(cell, t_).Transposed(unit.index),
                     buffers.products.Block(rows, cell.input_gates)});
    multiply_(team,
              {buffers.h_in.Rows(rows), WeightList::Recurrent(cell, t_).Transposed(unit.index),
               buffers.products.Block(rows, cell.recurrent_gates), cell.sums_products()});
  }

  // Takes the states' gradients back across what happened to the states on their way into `step`.
  HWY_INLINE void CrossInto(const RecurrentUnit& unit, const Buffers& buffers, int64_t step,
                            const BatchSlice& slice, Range rows) const {
    if (!t_.resets && buffers.masks.rows == 0) return;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t place = slice.place(row);
      float* grad_h = buffers.grad_h.At(place);
      if (sorted_.Resets(unit, step, slice, row)) {
        FillRow(grad_h, buffers.grad_h.columns);
        FillRow(buffers.grad_c.At(place), buffers.grad_c.columns);
      } else if (buffers.masks.rows > 0) {
        MultiplyRows(grad_h, buffers.masks.At(place), grad_h, buffers.grad_h.columns);
      }
    }
  }

  void WalkBack(const Team& subteam, const BatchSlice& slice, const RecurrentUnit& unit,
                Range steps, const Tensor& grad_output) const {
    const Buffers& buffers = buffers_[slice.direction];
    const CellShape& shape = r_.cell;
    const StateHistory history = HistoryOfCell(unit);
    const int64_t at_once = RowsAtOnce(shape);
    const auto of_slice = [&](const Matrix& matrix) { return slice.Among(EvenRows::Of(matrix)); };
    const EvenRows grad_h = of_slice(buffers.grad_h), grad_c = of_slice(buffers.grad_c),
                   masks = of_slice(buffers.masks), sums = of_slice(buffers.sums),
                   grad_unprojected = of_slice(buffers.grad_unprojected);
    const Matrix all_grad_h = grad_h.AsMatrix(slice.rows, shape.h_size);
    StepProduct recurrent(
        multiply_, subteam,
        {of_slice(buffers.products).AsMatrix(slice.rows, shape.recurrent_gates.size()),
         weight_hh_[unit.index], all_grad_h});
    StepProduct projection(multiply_, subteam,
                           {all_grad_h, weight_hr_[unit.index],
                            grad_unprojected.AsMatrix(slice.rows, shape.unprojected_size)});
    Cell& cell = make_cell_(unit.index, subteam.thread());

    for (int64_t done = 0; done < steps.size(); ++done) {
      const int64_t step = unit.reversed ? steps.begin + done : steps.end - 1 - done;
      const auto rows_at = [&](int64_t at) { return slice.RowsAmong(sorted_.running(at)); };
      const auto of_step = [&](const Matrix& of_tokens) {
        return slice.Among(EvenRows::Of(of_tokens).From(Tokens({steps.begin, step})));
      };
      const int64_t rows = rows_at(step);
      if (rows == 0) continue;
      const Range mine = ShareOfRows(subteam, rows);

      // What this step's outputs got joins the gradients that come from the next step.
      CrossInto(unit, buffers, unit.Next(step), slice,
                Intersect(mine, {0, rows_at(unit.Next(step))}));
      AddRows(sorted_.Tokens(grad_output, step, slice, unit.column), grad_h, mine, shape.h_size);
      if (grad_.cells) {
        AddRows(sorted_.Tokens(grad_.cells.Select(0, unit.index), step, slice), grad_c, mine,
                shape.c_size);
      }

      EvenRows c_in = of_slice(buffers.c_in);
      if (!t_.resets && rows_at(unit.Previous(step)) >= rows) {
        c_in = sorted_.Saved(history.saved, history.plane, unit.Previous(step), slice);
      } else if (shape.c_size > 0) {
        CopyBefore(history, unit, step, slice, mine, c_in);
      }
      const EvenRows products = of_step(buffers.products), outputs = of_step(buffers.unprojected),
                     saved = sorted_.Saved(saved_products_.rows(), unit.index, step, slice),
                     state = sorted_.Saved(history.saved, history.plane, step, slice);
      const auto run_cell = [&](void (Cell::*part)(const BackwardRows&), EvenRows grad_outputs) {
        for (int64_t first = mine.begin; first < mine.end; first += at_once) {
          (cell.*part)({.count = std::min(at_once, mine.end - first),
                        .products = products.From(first),
                        .masks = masks.From(first),
                        .saved = saved.From(first),
                        .c_in = c_in.From(first),
                        .state = state.From(first),
                        .output = outputs.From(first),
                        .grad_output = grad_outputs.From(first),
                        .grad_c = grad_c.From(first),
                        .sums = sums.From(first)});
        }
      };

      if (shape.projects()) {
        run_cell(&Cell::AfterProjectionBackward, grad_h);
        CopyRows(grad_h, of_step(buffers.grad_projected), mine, shape.h_size);
        subteam.Barrier();
        projection(rows, grad_h.first, grad_unprojected.first);
        subteam.Barrier();
      }
      run_cell(&Cell::Backward, shape.projects() ? grad_unprojected : grad_h);
      subteam.Barrier();
      recurrent(rows, products.first + shape.recurrent_gates.begin, grad_h.first);
      subteam.Barrier();
    }
  }

  void AddToWeights(const Team& team, const LayerInput& input, const RecurrentUnit& unit,
                    const Buffers& buffers, int64_t tokens, bool add) const {
    const Range rows = {0, tokens};
    const CellShape& cell = r_.cell;
    const auto outer = [&](const WeightList& gradients, const Matrix& grad_out, const Matrix& in) {
      if (Entry(gradients.entries, unit.index))
        multiply_(team, {grad_out.Transposed(), in, gradients[unit.index], add});
    };
    outer(WeightList::Input(cell, grad_), buffers.products.Block(rows, cell.input_gates),
          buffers.inputs.Block(rows, {0, input.width()}));
    outer(WeightList::Recurrent(cell, grad_), buffers.products.Block(rows, cell.recurrent_gates),
          buffers.h_in.Rows(rows));
    outer(WeightList::Projection(cell, grad_), buffers.grad_projected.Rows(rows),
          buffers.unprojected.Rows(rows));
  }

  void AddToInput(const Team& team, const LayerInput& input, const RecurrentUnit& unit,
                  const Buffers& buffers, int64_t tokens) const {
    const Dropout& dropout = input.dropout();
    const Matrix gradients = buffers.inputs.Block({0, tokens}, {0, input.width()});
    const auto scatter = [&](Range rows, Range columns) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const auto [step, sample, grad_input] = buffers.tokens[row];
        float* values = gradients.At(row, columns.begin);
        if (dropout.active()) DropRow(dropout, {step, sample}, columns, values, values);
        AddRow(values, grad_input + columns.begin, columns.size());
      }
    };
    multiply_(team,
              {buffers.products.Block({0, tokens}, r_.cell.input_gates),
               Matrix::Of(t_.weight_ih[unit.index]), gradients},
              scatter);
  }

  void End(const Team& team, const RecurrentUnit& unit, const Buffers& buffers) const {
    const CellShape& cell = r_.cell;
    const Range mine = team.Share(r_.batch);
    // No reset lies before the step that a reversed walk starts with.
    CrossInto(unit, buffers, unit.reversed ? sorted_.longest() : 0, EveryPlace(),
              Intersect(mine, {0, sorted_.running(0)}));
    const EvenRows grad_h = EvenRows::Of(buffers.grad_h), grad_c = EvenRows::Of(buffers.grad_c);
    if (cell.c_is_h && grad_.hx) AddRows(grad_c, grad_h, mine, cell.h_size);
    WriteStates(sorted_, grad_.hx, unit.index, EveryPlace(), mine, grad_h, cell.h_size);
    WriteStates(sorted_, grad_.cx, unit.index, EveryPlace(), mine, grad_c, cell.c_size);

    // Some elements of a gradient are the samples' sums from `column` on.
    const auto total = [&](TensorList gradients, Range elements, int64_t column) {
      const Tensor& gradient = Entry(gradients, unit.index);
      if (!gradient) return;
      SumRows(team, buffers.sums.Columns(Range{0, elements.size()} + column),
              gradient.pointer<float>() + elements.begin);
    };
    const SumColumns columns(cell);
    const Range gates = cell.input_gates, apart = {gates.end - cell.apart_biases, gates.end};
    for (const TensorList list : {grad_.bias_ih, grad_.gate_norm_shift}) total(list, gates, 0);
    for (const TensorList list : {grad_.bias_hh, grad_.recurrent_norm_shift}) {
      total(list, {0, apart.begin}, 0);
      total(list, apart, columns.apart_bias);
    }
    total(grad_.gate_norm_scale, gates, columns.gate_scale);
    total(grad_.recurrent_norm_scale, gates, columns.recurrent_scale);
    total(grad_.cell_norm_scale, {0, cell.c_size}, columns.cell_scale);
    total(grad_.cell_norm_shift, {0, cell.c_size}, columns.cell_shift);
  }

  const Recurrence& r_;
  const RecurrentTensors& t_;
  const RecurrentTensors& grad_;
  MakeCell make_cell_;
  int64_t capacity_;  // The most tokens in a chunk.
  SortedBatch sorted_;
  int64_t* chunk_starts_;
  int64_t chunks_ = 0;
  Multiplier multiply_;
  LayerWeights weight_hh_, weight_hr_;
  SavedState saved_products_, saved_cells_, saved_outputs_;
  Tensor between_;
  std::array<Buffers, 2> buffers_;
};

}  // namespace

void RunTimeLoop(Context& context, const Recurrence& recurrence, MakeCell make_cell,
                 const RecurrentTensors& t, const RecurrentTensors& grad) {
  BackwardPass pass(context, recurrence, t, grad, make_cell);
  if (!context.planning()) pass.Run(context.threads());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
