// The backward time loop. Steps are taken in chunks of a few hundred tokens: each slice of a batch
// walks back through a chunk, leaving the gradients of its products, and the whole team then turns
// those into the gradients of the weights and the inputs with tall products. The chunks depend on
// the lengths alone, so the sums do not depend on the threads.
#include "cpu/recurrent/schedule.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/backward.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/time_loop-inl.h"
#include "cpu/recurrent/weights-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kChunkTokens = 2 * kDepthBlock;

struct Token {
  int64_t step;
  int64_t sample;
};

// The scratch of one direction.
struct Buffers {
  Buffers() = default;
  Buffers(Context& context, const Recurrence& r, int64_t capacity, int64_t sums_size) {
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
    masks = SharedMatrix(context, r.recurrent_dropout > 0 ? r.batch : 0, cell.h_size);
    sums = SharedMatrix(context, r.batch, sums_size);
  }

  // A row for each token of a chunk, by step and then by place.
  Token* tokens = nullptr;
  Matrix inputs;    // Later, their gradients.
  Matrix h_in;      // What the recurrent product saw.
  Matrix products;  // Their gradients; before that, in low-memory mode, themselves.
  Matrix unprojected, grad_projected;
  // A row for each place.
  Matrix grad_unprojected, grad_h, grad_c, masks, sums;
};

class BackwardPass {
 public:
  BackwardPass(Context& context, const Recurrence& r, const RecurrentTensors& t,
               const RecurrentTensors& grad, MakeCell make_cell, const ParameterSums& sums)
      : r_(r),
        t_(t),
        grad_(grad),
        make_cell_(make_cell),
        sums_(sums),
        capacity_(std::max(r.batch, std::min(r.steps * r.batch, kChunkTokens))),
        sorted_(context, r),
        chunk_starts_(context.Shared<int64_t>(r.steps + 2)),
        multiply_(context, MayRoundSteps(context, r)),
        weight_hh_(context, multiply_, t.weight_hh, LayerWeights::kBackward, r.directions,
                   r.steps > 2, r.batch),
        weight_hr_(context, multiply_, t.weight_hr, LayerWeights::kBackward, r.directions,
                   r.steps > 2, r.batch),
        zeros_(context.Shared<float>(widest_state())),
        between_(context.Scratch(DType::kFloat32, {std::min<int64_t>(r.layers - 1, 2), r.steps,
                                                   r.batch, r.output_size()})) {
    for (int64_t i = 0; i < r.directions; ++i)
      buffers_[i] = Buffers(context, r, capacity_, sums.size);
  }

  void Run(int available) {
    sorted_.Sort();
    CutIntoChunks();
    FillRow(zeros_, widest_state());
    Parallel(RecurrentThreads(available, r_), [&](const Team& team) {
      for (int64_t layer = r_.layers - 1; layer >= 0; --layer) RunLayer(team, layer);
    });
  }

 private:
  int64_t widest_state() const { return std::max(r_.cell.h_size, r_.cell.c_size); }

  // There is always one chunk, so that the weights' gradients are written even with no tokens.
  void CutIntoChunks() {
    chunk_starts_[0] = 0;
    chunks_ = 1;
    int64_t step = 0;
    for (; step < r_.steps && sorted_.running(step) > 0; ++step) {
      if (Tokens({chunk_starts_[chunks_ - 1], step + 1}) > capacity_)
        chunk_starts_[chunks_++] = step;
    }
    chunk_starts_[chunks_] = step;
  }
  int64_t Tokens(Range steps) const {
    return sorted_.tokens_before(steps.end) - sorted_.tokens_before(steps.begin);
  }
  Range ChunkAt(const RecurrentUnit& unit, int64_t done) const {
    const int64_t chunk = unit.reversed ? done : chunks_ - 1 - done;
    return {chunk_starts_[chunk], chunk_starts_[chunk + 1]};
  }

  // The gradient of a layer's input, and so of the output of the layer below.
  Tensor GradInput(int64_t layer) const {
    if (layer == r_.layers) return grad_.y;
    return layer == 0 ? grad_.x : between_.Select(0, (layer - 1) % 2);
  }

  void RunLayer(const Team& team, int64_t layer) const {
    const auto each_unit = [&](const auto& body) {
      for (int64_t i = 0; i < r_.directions; ++i) body(RecurrentUnit(r_, layer, i), buffers_[i]);
    };
    const Tensor grad_input = GradInput(layer), grad_output = GradInput(layer + 1);
    const Range my_steps = team.Share(r_.steps);
    ZeroView(grad_input.Slice(0, my_steps.begin, my_steps.size()));
    weight_hh_.Prepare(team, layer);
    weight_hr_.Prepare(team, layer);
    each_unit(
        [&](const RecurrentUnit& unit, const Buffers& buffers) { Begin(team, unit, buffers); });
    team.Barrier();

    for (int64_t done = 0; done < chunks_; ++done) {
      each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
        Gather(team, layer, unit, buffers, ChunkAt(unit, done));
      });
      if (r_.low_memory) {
        team.Barrier();
        each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
          Recompute(team, unit, buffers, Tokens(ChunkAt(unit, done)));
        });
        team.Barrier();
      }
      ForEachSlice(team, r_, kMaxElements, [&](const Team& subteam, const BatchSlice& slice) {
        const RecurrentUnit unit(r_, layer, slice.direction);
        WalkBack(subteam, slice, unit, ChunkAt(unit, done), grad_output);
      });
      team.Barrier();
      each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
        AddToWeights(team, unit, buffers, Tokens(ChunkAt(unit, done)), done > 0);
      });
      each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) {
        team.Barrier();  // The two directions may add to the same rows.
        if (grad_input)
          AddToInput(team, layer, unit, buffers, Tokens(ChunkAt(unit, done)), grad_input);
      });
      team.Barrier();
    }
    each_unit([&](const RecurrentUnit& unit, const Buffers& buffers) { End(team, unit, buffers); });
    team.Barrier();
  }

  void Begin(const Team& team, const RecurrentUnit& unit, const Buffers& buffers) const {
    const Dropout dropout = r_.RecurrentDropout(unit.index);
    const Range mine = team.Share(r_.batch);
    for (int64_t place = mine.begin; place < mine.end; ++place) {
      const int64_t sample = sorted_.sample(place);
      CopyRow(StateOr(grad_.hy, unit, sample), buffers.grad_h.At(place), buffers.grad_h.columns);
      CopyRow(StateOr(grad_.cy, unit, sample), buffers.grad_c.At(place), buffers.grad_c.columns);
      FillRow(buffers.sums.At(place), buffers.sums.columns);
      if (buffers.masks.rows > 0) {
        DropRow(dropout, {0, sample}, {0, buffers.masks.columns}, nullptr, buffers.masks.At(place));
      }
    }
  }

  // A sample's row of a state or of its gradient, which is zero if it is left out.
  const float* StateOr(const Tensor& state, const RecurrentUnit& unit, int64_t sample) const {
    return state ? state.pointer<float>(unit.index, sample) : zeros_;
  }
  // The state that `step` started from. The steps before it saved theirs from `column` of `plane`.
  const float* Before(const RecurrentUnit& unit, int64_t step, int64_t place, const Tensor& initial,
                      const Tensor& saved, int64_t plane, int64_t column = 0) const {
    const int64_t sample = sorted_.sample(place);
    if (unit.Resets(step, sample)) return zeros_;
    if (step == unit.FirstStep(sample)) return StateOr(initial, unit, sample);
    return sorted_.Row(saved, plane, unit.Previous(step), place) + column;
  }

  // Collects the left operands of a chunk's forward products.
  void Gather(const Team& team, int64_t layer, const RecurrentUnit& unit, const Buffers& buffers,
              Range steps) const {
    const Dropout dropout = r_.InputDropout(layer);
    const Range mine = team.Share(Tokens(steps));
    for (int64_t step = steps.begin; step < steps.end; ++step) {
      const int64_t first = Tokens({steps.begin, step});
      const Range rows = Intersect(mine, {first, first + sorted_.running(step)});
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t place = row - first, sample = sorted_.sample(place);
        buffers.tokens[row] = {step, sample};
        if (layer == 0) {
          CopyDataRow({t_.x.pointer(step, sample), t_.x.dtype},
                      {buffers.inputs.At(row), DType::kFloat32}, r_.input_size);
        } else {
          DropRow(dropout, {step, sample}, {0, r_.output_size()},
                  sorted_.Row(t_.saved_outputs, layer - 1, step, place), buffers.inputs.At(row));
        }
        const float* h = Before(unit, step, place, t_.hx, t_.saved_outputs, layer, unit.column);
        buffers.masks.rows > 0
            ? MultiplyRows(h, buffers.masks.At(place), buffers.h_in.At(row), buffers.h_in.columns)
            : CopyRow(h, buffers.h_in.At(row), buffers.h_in.columns);
      }
    }
  }

  Matrix Inputs(const RecurrentUnit& unit, const Buffers& buffers, int64_t tokens) const {
    return buffers.inputs.Block({0, tokens}, {0, t_.weight_ih[unit.index].shape[1]});
  }

  void Recompute(const Team& team, const RecurrentUnit& unit, const Buffers& buffers,
                 int64_t tokens) const {
    const Range rows = {0, tokens};
    multiply_(team, {Inputs(unit, buffers, tokens), Matrix::OfWeight(t_.weight_ih[unit.index]),
                     buffers.products.Block(rows, r_.cell.input_gates)});
    multiply_(team,
              {buffers.h_in.Rows(rows), Matrix::OfWeight(t_.weight_hh[unit.index]),
               buffers.products.Block(rows, r_.cell.recurrent_gates), r_.cell.sums_products()});
  }

  // Takes a place's state gradients back across what happened to the state on its way into `step`.
  void CrossInto(const RecurrentUnit& unit, const Buffers& buffers, int64_t place,
                 int64_t step) const {
    float* grad_h = buffers.grad_h.At(place);
    if (unit.Resets(step, sorted_.sample(place))) {
      FillRow(grad_h, buffers.grad_h.columns);
      FillRow(buffers.grad_c.At(place), buffers.grad_c.columns);
    } else if (buffers.masks.rows > 0) {
      MultiplyRows(grad_h, buffers.masks.At(place), grad_h, buffers.grad_h.columns);
    }
  }

  void WalkBack(const Team& subteam, const BatchSlice& slice, const RecurrentUnit& unit,
                Range steps, const Tensor& grad_output) const {
    const Buffers& buffers = buffers_[slice.direction];
    const bool projects = r_.cell.projects();
    Cell& cell = make_cell_(unit.index, subteam.thread());
    for (int64_t done = 0; done < steps.size(); ++done) {
      const int64_t step = unit.reversed ? steps.begin + done : steps.end - 1 - done;
      const int64_t first = Tokens({steps.begin, step});
      const int64_t rows = slice.RowsAmong(sorted_.running(step));
      const Range mine = subteam.Share(rows);
      // The slice's rows of a matrix in which the places start at `start`.
      const auto of_slice = [&](const Matrix& matrix, int64_t start) {
        Matrix view = matrix.Rows(Range{0, rows} + (start + slice.first));
        view.row_stride *= slice.stride;
        return view;
      };
      // Adds what this step's outputs got to the gradients that come from the next step.
      const auto add_incoming = [&](int64_t place) {
        const int64_t sample = sorted_.sample(place);
        if (step != unit.LastStep(sample)) CrossInto(unit, buffers, place, unit.Next(step));
        AddRow(grad_output.pointer<float>(step, sample, unit.column), buffers.grad_h.At(place),
               buffers.grad_h.columns);
        if (grad_.cells) {
          AddRow(grad_.cells.pointer<float>(unit.index, step, sample), buffers.grad_c.At(place),
                 buffers.grad_c.columns);
        }
      };
      const auto rows_of = [&](int64_t place, const Matrix& grad_outputs) {
        return BackwardRows{.products = buffers.products.At(first + place),
                            .mask = buffers.masks.At(place),
                            .saved = sorted_.Row(t_.saved_products, unit.index, step, place),
                            .c_in = Before(unit, step, place, t_.cx, t_.saved_cells, unit.index),
                            .output = projects ? buffers.unprojected.At(first + place) : nullptr,
                            .grad_output = grad_outputs.At(place),
                            .grad_c = buffers.grad_c.At(place),
                            .sums = buffers.sums.At(place)};
      };

      if (projects) {
        for (int64_t row = mine.begin; row < mine.end; ++row) {
          const int64_t place = slice.place(row);
          add_incoming(place);
          cell.AfterProjectionBackward(rows_of(place, buffers.grad_h));
          CopyRow(buffers.grad_h.At(place), buffers.grad_projected.At(first + place),
                  buffers.grad_h.columns);
        }
        subteam.Barrier();
        multiply_(subteam, {of_slice(buffers.grad_h, 0), weight_hr_[unit.index],
                            of_slice(buffers.grad_unprojected, 0)});
        subteam.Barrier();
      }
      for (int64_t row = mine.begin; row < mine.end; ++row) {
        const int64_t place = slice.place(row);
        if (!projects) add_incoming(place);
        cell.Backward(rows_of(place, projects ? buffers.grad_unprojected : buffers.grad_h));
      }
      subteam.Barrier();
      multiply_(subteam, {of_slice(buffers.products, first).Columns(r_.cell.recurrent_gates),
                          weight_hh_[unit.index], of_slice(buffers.grad_h, 0)});
      subteam.Barrier();
    }
  }

  void AddToWeights(const Team& team, const RecurrentUnit& unit, const Buffers& buffers,
                    int64_t tokens, bool add) const {
    const Range rows = {0, tokens};
    const auto outer = [&](TensorList gradients, const Matrix& grad_out, const Matrix& in) {
      if (const Tensor& gradient = Entry(gradients, unit.index)) {
        multiply_(team, {grad_out.Transposed(), in, Matrix::Of(gradient), add});
      }
    };
    outer(grad_.weight_ih, buffers.products.Block(rows, r_.cell.input_gates),
          Inputs(unit, buffers, tokens));
    outer(grad_.weight_hh, buffers.products.Block(rows, r_.cell.recurrent_gates),
          buffers.h_in.Rows(rows));
    outer(grad_.weight_hr, buffers.grad_projected.Rows(rows), buffers.unprojected.Rows(rows));
  }

  void AddToInput(const Team& team, int64_t layer, const RecurrentUnit& unit,
                  const Buffers& buffers, int64_t tokens, const Tensor& grad_input) const {
    const Dropout dropout = r_.InputDropout(layer);
    const Matrix gradients = Inputs(unit, buffers, tokens);
    const auto scatter = [&](Range rows, Range columns) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const auto [step, sample] = buffers.tokens[row];
        float* values = gradients.At(row, columns.begin);
        if (dropout.active()) DropRow(dropout, {step, sample}, columns, values, values);
        AddRow(values, grad_input.pointer<float>(step, sample, columns.begin), columns.size());
      }
    };
    multiply_(team,
              {buffers.products.Block({0, tokens}, r_.cell.input_gates),
               Matrix::Of(t_.weight_ih[unit.index]), gradients},
              scatter);
  }

  void End(const Team& team, const RecurrentUnit& unit, const Buffers& buffers) const {
    const Range mine = team.Share(r_.batch);
    for (int64_t place = mine.begin; place < mine.end; ++place) {
      const int64_t sample = sorted_.sample(place);
      if (unit.Length(sample) > 0) CrossInto(unit, buffers, place, unit.FirstStep(sample));
      for (const auto& [from, to] :
           {std::pair(&buffers.grad_h, &grad_.hx), std::pair(&buffers.grad_c, &grad_.cx)}) {
        if (*to) CopyRow(from->At(place), to->pointer<float>(unit.index, sample), from->columns);
      }
    }
    for (const auto& [gradients, offset] : sums_.gradients) {
      const Tensor& gradient = Entry(gradients, unit.index);
      if (!gradient) continue;
      SumRows(team, buffers.sums.Columns(Range{0, gradient.size()} + offset),
              gradient.pointer<float>());
    }
  }

  const Recurrence& r_;
  const RecurrentTensors& t_;
  const RecurrentTensors& grad_;
  MakeCell make_cell_;
  const ParameterSums& sums_;
  int64_t capacity_;  // The most tokens in a chunk.
  SortedBatch sorted_;
  int64_t* chunk_starts_;
  int64_t chunks_ = 0;
  Multiplier multiply_;
  LayerWeights weight_hh_, weight_hr_;
  float* zeros_;
  Tensor between_;
  std::array<Buffers, 2> buffers_;
};

}  // namespace

void RunBackwardLoop(Context& context, const Recurrence& recurrence, const RecurrentTensors& t,
                     const RecurrentTensors& grad, MakeCell make_cell, const ParameterSums& sums) {
  BackwardPass pass(context, recurrence, t, grad, make_cell, sums);
  if (!context.planning()) pass.Run(context.threads());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
