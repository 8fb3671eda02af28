// The backward time loop. Steps are taken in chunks of a few hundred tokens: each slice of a batch
// walks back through a chunk, leaving the gradients of its products, and the whole team then turns
// those into the gradients of the weights and the inputs with tall products. The chunks depend on
// the lengths alone, so the sums do not depend on the threads.
//
// A narrow layer's weights are too few to share out, and a large batch of its states outgrows the
// caches. Such a batch is cut into bands, each of which one thread takes through all of that.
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

// The weights of a step's three products.
constexpr std::array kWeightLists = {WeightList::Input, WeightList::Recurrent,
                                     WeightList::Projection};

int64_t CountWeights(const Recurrence& r) {
  return r.cell.gates() * (r.widest_input() + r.cell.h_size);
}

// It depends on the shapes alone, since each band's sums are rounded by themselves.
int64_t CountBands(const Recurrence& r) {
  constexpr int64_t kMostWeights = 32 << 10, kMostRows = 64;
  if (CountWeights(r) > kMostWeights || r.batch < 2 * kMostRows) return 1;
  return RoundUp(DivideUp(r.batch, kMostRows), 4);
}

// Each chunk packs weight_ih anew and makes a pass over the weights' gradients. Where those outgrow
// the caches, longer chunks repay their scratch.
int64_t TokensInChunk(const Recurrence& r, int64_t bands) {
  constexpr int64_t kMostCachedWeights = 2 << 20;
  return (bands > 1 ? 1 : CountWeights(r) > kMostCachedWeights ? 4 : 2) * kDepthBlock;
}

struct Token {
  int64_t step;
  int64_t sample;
  float* grad_input;  // Its row of the layer's.
};

// The scratch of one direction of a band. It is laid out from `memory` on, which may be null.
struct Buffers {
  Buffers(const Recurrence& r, int64_t places, int64_t capacity, float* memory) {
    const auto take = [&](int64_t rows, int64_t columns) {
      const Matrix matrix = ScratchMatrix(memory ? memory + floats : nullptr, rows, columns);
      floats += CheckedProduct({rows, matrix.row_stride});
      return matrix;
    };
    const CellShape& cell = r.cell;
    const int64_t projected = cell.projects() ? 1 : 0;
    tokens = static_cast<Token*>(take(1, capacity * int64_t{sizeof(Token) / sizeof(float)}).data);
    inputs = take(capacity, r.widest_input());
    h_in = take(capacity, cell.h_size);
    products = take(capacity, cell.product_width());
    unprojected = take(projected * capacity, cell.unprojected_size);
    grad_projected = take(projected * capacity, cell.h_size);
    grad_unprojected = take(projected * places, cell.unprojected_size);
    grad_h = take(places, cell.h_size);
    grad_c = take(places, cell.c_size);
    c_in = take(places, cell.c_size);
    masks = take(r.training && r.recurrent_dropout > 0 ? places : 0, cell.h_size);
    sums = take(places, SumColumns(cell).end);
  }

  int64_t floats = 0;
  // A row for each token of a chunk, by step and then by place.
  Token* tokens;
  Matrix inputs;    // Later, their gradients.
  Matrix h_in;      // What the recurrent product saw.
  Matrix products;  // Their gradients; before that, if the cell recomputes, themselves.
  Matrix unprojected, grad_projected;
  // A row for each place.
  Matrix grad_unprojected, grad_h, grad_c, c_in, masks, sums;
  // Where the gradients of kWeightLists go. One that is not wanted is empty.
  std::array<Matrix, 3> grad_weights;
};

// Where a unit finds one of the states that its steps left.
struct StateHistory {
  const Tensor& initial;
  EvenRows saved;
  int64_t plane, width;
};

// What the bands of one layer share.
struct Layer {
  int64_t index;
  const RecurrentTensors &t, &grad;
  MakeCell make_cell;
  const Multiplier& multiply;
  const LayerWeights &weight_hh, &weight_hr;
  EvenRows saved_products, saved_cells, saved_outputs;
  Tensor grad_input, grad_output;
};

// One layer, for one band. It leaves each place's gradients of the cell's parameters in `sums`.
class BandPass {
 public:
  // `r` has the band's batch. `chunk_starts` has room for steps + 2.
  BandPass(const Layer& layer, const Recurrence& r, const SortedBatch& sorted,
           std::span<const Buffers> buffers, int64_t* chunk_starts)
      : layer_(layer),
        r_(r),
        t_(layer.t),
        grad_(layer.grad),
        sorted_(sorted),
        input_(r, sorted, t_.x, layer.index, layer.saved_outputs, layer.index - 1),
        buffers_(buffers),
        chunk_starts_(chunk_starts) {
    CutIntoChunks();
  }

  void Run(const Team& team) const {
    const auto each_unit = [&](const auto& body) {
      for (int64_t i = 0; i < r_.directions; ++i)
        body(RecurrentUnit(r_, layer_.index, i), buffers_[i]);
    };
    each_unit(
        [&](const RecurrentUnit& unit, const Buffers& buffers) { Begin(team, unit, buffers); });
    team.Barrier();

    for (int64_t done = 0; done < chunks_; ++done) {
      each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
        Gather(team, unit, buffers, ChunkAt(unit, done));
      });
      if (r_.cell.recomputes) {
        team.Barrier();
        each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
          Recompute(team, unit, buffers, Tokens(ChunkAt(unit, done)));
        });
        team.Barrier();
      }
      ForEachSlice(team, r_, kMaxElements, [&](const Team& subteam, const BatchSlice& slice) {
        const RecurrentUnit unit(r_, layer_.index, slice.direction);
        WalkBack(subteam, slice, unit, ChunkAt(unit, done));
      });
      team.Barrier();
      each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
        AddToWeights(team, buffers, Tokens(ChunkAt(unit, done)), done > 0);
      });
      each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
        team.Barrier();  // The two directions may add to the same rows.
        if (layer_.grad_input) AddToInput(team, unit, buffers, Tokens(ChunkAt(unit, done)));
      });
      team.Barrier();
    }
    each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) { End(team, unit, buffers); });
  }

 private:
  // There is always one chunk, so that the weights' gradients are written even with no tokens.
  void CutIntoChunks() {
    chunk_starts_[0] = 0;
    chunks_ = 1;
    for (int64_t step = 0; step < sorted_.longest(); ++step) {
      if (Tokens({chunk_starts_[chunks_ - 1], step + 1}) > buffers_[0].products.rows)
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

  StateHistory HistoryOfH(const RecurrentUnit& unit) const {
    const EvenRows outputs = layer_.saved_outputs ? layer_.saved_outputs + unit.column : EvenRows();
    return {t_.hx, outputs, unit.index / r_.directions, r_.cell.h_size};
  }
  // That of c, if it is a state of its own.
  StateHistory HistoryOfCell(const RecurrentUnit& unit) const {
    if (!layer_.saved_cells) return HistoryOfH(unit);
    return {t_.cx, layer_.saved_cells, unit.index, r_.cell.c_size};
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
  void Gather(const Team& team, const RecurrentUnit& unit, const Buffers& buffers,
              Range steps) const {
    const Range mine = team.Share(Tokens(steps));
    const StateHistory history = HistoryOfH(unit);
    const BatchSlice all = EveryPlace();
    const EvenRows masks = EvenRows::Of(buffers.masks);
    for (int64_t step = steps.begin; step < steps.end; ++step) {
      const int64_t first = Tokens({steps.begin, step});
      const Range places = Intersect(mine - first, {0, sorted_.running(step)});
      if (places.empty()) continue;
      input_.Gather(step, all, places, EvenRows::Of(buffers.inputs).From(first));
      const EvenRows h_in = EvenRows::Of(buffers.h_in).From(first);
      CopyBefore(history, unit, step, all, places, h_in);
      for (int64_t place = places.begin; masks && place < places.end; ++place)
        MultiplyRows(h_in[place], masks[place], h_in[place], history.width);
      if (!layer_.grad_input) continue;
      const ScatteredRows gradients = sorted_.Tokens(layer_.grad_input, step, all);
      for (int64_t place = places.begin; place < places.end; ++place)
        buffers.tokens[first + place] = {step, sorted_.sample(place), gradients[place]};
    }
  }

  void Recompute(const Team& team, const RecurrentUnit& unit, const Buffers& buffers,
                 int64_t tokens) const {
    const Range rows = {0, tokens};
    const CellShape& cell = r_.cell;
    layer_.multiply(team, {buffers.inputs.Block(rows, {0, input_.width()}),
                           WeightList::Input(cell, t_).Transposed(unit.index),
                           buffers.products.Block(rows, cell.input_gates)});
    layer_.multiply(
        team, {buffers.h_in.Rows(rows), WeightList::Recurrent(cell, t_).Transposed(unit.index),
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
                Range steps) const {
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
        layer_.multiply, subteam,
        {of_slice(buffers.products).AsMatrix(slice.rows, shape.recurrent_gates.size()),
         layer_.weight_hh[unit.index], all_grad_h});
    StepProduct projection(layer_.multiply, subteam,
                           {all_grad_h, layer_.weight_hr[unit.index],
                            grad_unprojected.AsMatrix(slice.rows, shape.unprojected_size)});
    Cell& cell = layer_.make_cell(unit.index, subteam.thread());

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
      AddRows(sorted_.Tokens(layer_.grad_output, step, slice, unit.column), grad_h, mine,
              shape.h_size);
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
                     saved = sorted_.Saved(layer_.saved_products, unit.index, step, slice),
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

  void AddToWeights(const Team& team, const Buffers& buffers, int64_t tokens, bool add) const {
    const Range rows = {0, tokens};
    const auto outer = [&](const Matrix& gradient, const Matrix& grad_out, const Matrix& in) {
      if (gradient.rows > 0) layer_.multiply(team, {grad_out.Transposed(), in, gradient, add});
    };
    const auto& [of_input, of_recurrent, of_projection] = buffers.grad_weights;
    outer(of_input, buffers.products.Block(rows, r_.cell.input_gates),
          buffers.inputs.Block(rows, {0, input_.width()}));
    outer(of_recurrent, buffers.products.Block(rows, r_.cell.recurrent_gates),
          buffers.h_in.Rows(rows));
    outer(of_projection, buffers.grad_projected.Rows(rows), buffers.unprojected.Rows(rows));
  }

  void AddToInput(const Team& team, const RecurrentUnit& unit, const Buffers& buffers,
                  int64_t tokens) const {
    const Dropout& dropout = input_.dropout();
    const Matrix gradients = buffers.inputs.Block({0, tokens}, {0, input_.width()});
    const auto scatter = [&](Range rows, Range columns) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const auto [step, sample, grad_input] = buffers.tokens[row];
        float* values = gradients.At(row, columns.begin);
        if (dropout.active()) DropRow(dropout, {step, sample}, columns, values, values);
        AddRow(values, grad_input + columns.begin, columns.size());
      }
    };
    layer_.multiply(team,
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
  }

  const Layer& layer_;
  const Recurrence& r_;
  const RecurrentTensors &t_, &grad_;
  const SortedBatch& sorted_;
  LayerInput input_;
  std::span<const Buffers> buffers_;  // By direction.
  int64_t* chunk_starts_;
  int64_t chunks_ = 0;
};

class BackwardPass {
 public:
  BackwardPass(Context& context, const Recurrence& r, const RecurrentTensors& t,
               const RecurrentTensors& grad, MakeCell make_cell)
      : r_(r),
        t_(t),
        grad_(grad),
        make_cell_(make_cell),
        bands_(CountBands(r)),
        places_(DivideUp(r.batch, bands_)),
        capacity_(std::max(places_, std::min(r.positions, TokensInChunk(r, bands_)))),
        sorted_(context, r),
        multiply_(context, MayRoundSteps(context, r)),
        weight_hh_(context, multiply_, WeightList::Recurrent(r.cell, t), LayerWeights::kBackward,
                   r.directions, r.steps > 2, r.batch),
        weight_hr_(context, multiply_, WeightList::Projection(r.cell, t), LayerWeights::kBackward,
                   r.directions, r.steps > 2, r.batch),
        saved_products_(context, t.saved_products),
        saved_cells_(context, t.saved_cells),
        saved_outputs_(context, t.saved_outputs),
        between_(context.Scratch(DType::kFloat32, {std::min<int64_t>(r.layers - 1, 2), t.x.shape[0],
                                                   t.x.shape[1], r.output_size()})),
        counts_(context.Private<int64_t>(2, r.steps + 2)) {
    const int64_t floats = Buffers(r, places_, capacity_, nullptr).floats;
    if (bands_ == 1) {
      buffers_ = {context.Shared<std::byte>(r.directions, floats, sizeof(float)), 0};
      return;
    }
    buffers_ = context.Private<float>(r.directions, floats);
    const CellShape& cell = r.cell;
    const int64_t parameters = SumColumns(cell).end + cell.gates() * r.widest_input() +
                               (cell.recurrent_gates.size() + cell.unprojected_size) * cell.h_size;
    partial_ = SharedMatrix(context, r.directions * (bands_ + 1), parameters);
  }

  void Run(int available) {
    sorted_.Sort();
    for (const SavedState* saved : {&saved_products_, &saved_cells_, &saved_outputs_}) {
      saved->CopyIn(available);
    }
    Parallel(RecurrentThreads(available, r_, sorted_), [&](const Team& team) {
      for (int64_t layer = r_.layers - 1; layer >= 0; --layer) RunLayer(team, layer);
    });
  }

 private:
  // The gradient of a layer's input, and so of the output of the layer below.
  Tensor GradInput(int64_t layer) const {
    if (layer == r_.layers) return grad_.y;
    return layer == 0 ? grad_.x : between_.Select(0, (layer - 1) % 2);
  }

  void RunLayer(const Team& team, int64_t index) const {
    const Layer layer = {index,
                         t_,
                         grad_,
                         make_cell_,
                         multiply_,
                         weight_hh_,
                         weight_hr_,
                         saved_products_.rows(),
                         saved_cells_.rows(),
                         saved_outputs_.rows(),
                         GradInput(index),
                         GradInput(index + 1)};
    const int long_axis = t_.x.shape[0] > 1 ? 0 : 1;
    const Range to_zero = team.Share(t_.x.shape[long_axis]);
    ZeroView(layer.grad_input.Slice(long_axis, to_zero.begin, to_zero.size()));
    weight_hh_.Prepare(team, index);
    weight_hr_.Prepare(team, index);
    bands_ == 1 ? RunWhole(team, layer) : RunInBands(team, layer);
    team.Barrier();
  }

  // With the weights' own gradients as their places.
  std::array<Buffers, 2> BuffersOf(const Team& team, const Layer& layer) const {
    float* memory = buffers_[team.thread()];
    const Buffers first(r_, places_, capacity_, memory);
    std::array both = {first, Buffers(r_, places_, capacity_, memory + first.floats)};
    for (int64_t direction = 0; direction < r_.directions; ++direction) {
      for (size_t i = 0; i < kWeightLists.size(); ++i) {
        both[direction].grad_weights[i] =
            kWeightLists[i](r_.cell, grad_)[layer.index * r_.directions + direction];
      }
    }
    return both;
  }

  void RunWhole(const Team& team, const Layer& layer) const {
    const std::array<Buffers, 2> buffers = BuffersOf(team, layer);
    BandPass(layer, r_, sorted_, buffers, counts_[team.thread()]).Run(team);
    for (int64_t direction = 0; direction < r_.directions; ++direction)
      WriteSums(team, layer.index * r_.directions + direction, buffers[direction].sums);
  }

  // A row of partial_ has a band's sums, and then its gradients of the weights. The row after the
  // last band's has their totals.
  float* Partial(int64_t direction, int64_t band) const {
    return partial_.At(direction * (bands_ + 1) + band);
  }
  // Each takes the order in which its product fills more lanes.
  std::array<Matrix, 3> WeightsIn(float* row, std::array<Matrix, 3> like) const {
    row += SumColumns(r_.cell).end;
    for (Matrix& weight : like) {
      const int64_t out = weight.rows, in = weight.columns;
      weight = in * RoundUp(out, kLanes) < out * RoundUp(in, kLanes)
                   ? Matrix{row, in, out, out}.Transposed()
                   : Matrix{row, out, in, in};
      row += out * in;
    }
    return like;
  }

  void RunInBands(const Team& team, const Layer& layer) const {
    const std::array<Buffers, 2> whole = BuffersOf(team, layer);
    const Team alone = team.Subteam(1);
    int64_t* counts = counts_[team.thread()];
    team.Barrier();
    for (int64_t band = team.index(); band < bands_; band += team.size()) {
      const Range places = Range{0, r_.batch}.Part(band, bands_);
      Recurrence r = r_;
      r.batch = places.size();
      std::array<Buffers, 2> buffers = whole;
      for (int64_t i = 0; i < r.directions; ++i)
        buffers[i].grad_weights = WeightsIn(Partial(i, band), whole[i].grad_weights);
      BandPass(layer, r, sorted_.Band(places, counts + r.steps + 2), buffers, counts).Run(alone);
      for (int64_t i = 0; i < r.directions; ++i)
        SumRows(alone, buffers[i].sums.Rows({0, r.batch}), Partial(i, band));
    }
    team.Barrier();
    for (int64_t i = 0; i < r_.directions; ++i) AddBandsUp(team, layer, i, whole[i].grad_weights);
  }

  void AddBandsUp(const Team& team, const Layer& layer, int64_t direction,
                  const std::array<Matrix, 3>& gradients) const {
    float* total = Partial(direction, bands_);
    const int64_t sums = SumColumns(r_.cell).end;
    int64_t used = sums;
    for (const Matrix& gradient : gradients) used += gradient.rows * gradient.columns;
    SumRows(team, {Partial(direction, 0), bands_, used, partial_.row_stride}, total);
    team.Barrier();
    WriteSums(team, layer.index * r_.directions + direction, {total, 1, sums, sums});
    const std::array<Matrix, 3> totals = WeightsIn(total, gradients);
    for (size_t i = 0; i < totals.size(); ++i) {
      const Range mine = team.Share(totals[i].rows);
      for (int64_t out = mine.begin; out < mine.end; ++out) {
        for (int64_t in = 0; in < totals[i].columns; ++in)
          *gradients[i].At(out, in) = *totals[i].At(out, in);
      }
    }
  }

  // The gradients of the cell's own parameters, from rows that are laid out as SumColumns says.
  void WriteSums(const Team& team, int64_t unit, const Matrix& sums) const {
    const CellShape& cell = r_.cell;
    const auto total = [&](const TensorList& gradients, Range elements, int64_t column) {
      const Tensor& gradient = Entry(gradients, unit);
      if (!gradient) return;
      SumRows(team, sums.Columns(Range{0, elements.size()} + column),
              gradient.pointer<float>() + elements.begin);
    };
    const SumColumns columns(cell);
    const Range gates = cell.input_gates, apart = {gates.end - cell.apart_biases, gates.end};
    for (const TensorList& list : {grad_.bias_ih, grad_.gate_norm_shift}) total(list, gates, 0);
    for (const TensorList& list : {grad_.bias_hh, grad_.recurrent_norm_shift}) {
      total(list, {0, apart.begin}, 0);
      total(list, apart, columns.apart_bias);
    }
    total(grad_.gate_norm_scale, gates, columns.gate_scale);
    total(grad_.recurrent_norm_scale, gates, columns.recurrent_scale);
    total(grad_.cell_norm_scale, {0, cell.c_size}, columns.cell_scale);
    total(grad_.cell_norm_shift, {0, cell.c_size}, columns.cell_shift);
  }

  const Recurrence& r_;
  const RecurrentTensors &t_, &grad_;
  MakeCell make_cell_;
  int64_t bands_;
  int64_t places_, capacity_;  // The most in a band, and the most tokens in a chunk.
  SortedBatch sorted_;
  Multiplier multiply_;
  LayerWeights weight_hh_, weight_hr_;
  SavedState saved_products_, saved_cells_, saved_outputs_;
  Tensor between_;
  PerThread<int64_t>
      counts_;                // Of a band: where its chunks start, and its tokens before each step.
  PerThread<float> buffers_;  // With one band, all threads have the same.
  Matrix partial_;
};

}  // namespace

void RunTimeLoop(Context& context, const Recurrence& recurrence, MakeCell make_cell,
                 const RecurrentTensors& t, const RecurrentTensors& grad) {
  BackwardPass pass(context, recurrence, t, grad, make_cell);
  if (!context.planning()) pass.Run(context.threads());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
