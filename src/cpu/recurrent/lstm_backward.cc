// The LSTM's backward time loop. Steps are taken in chunks of a few hundred tokens: the strands
// walk back through a chunk, leaving the gradients of its products, and the whole team then turns
// those into the gradients of the weights and the inputs with tall products. The chunks depend on
// the lengths alone, so the sums do not depend on the threads.
#include "cpu/recurrent/lstm_schedule.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/lstm_backward.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/lstm_cell-inl.h"
#include "cpu/recurrent/lstm_weights-inl.h"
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
  Buffers(Context& context, const LstmTensors& t, const LstmOptions& options, int64_t capacity) {
    const int64_t batch = t.x.shape[1], hidden = options.state_size, output = options.output_size();
    const int64_t projected = options.projection_size ? 1 : 0;
    tokens = context.Shared<Token>(capacity);
    inputs = SharedMatrix(context, capacity,
                          std::max(t.weight_ih.front().shape[1], t.weight_ih.back().shape[1]));
    h_in = SharedMatrix(context, capacity, output);
    products = SharedMatrix(context, capacity, ProductWidth(options));
    unprojected = SharedMatrix(context, projected * capacity, hidden);
    grad_projected = SharedMatrix(context, projected * capacity, output);
    grad_unprojected = SharedMatrix(context, projected * batch, hidden);
    grad_h = SharedMatrix(context, batch, output);
    grad_c = SharedMatrix(context, batch, hidden);
    masks = SharedMatrix(context, options.recurrent_dropout > 0 ? batch : 0, output);
    sums = SharedMatrix(context, batch, LstmCell::SumsSize(options));
  }

  // A row for each token of a chunk, by step and then by rank.
  Token* tokens = nullptr;
  Matrix inputs;    // Later, their gradients.
  Matrix h_in;      // What the recurrent product saw.
  Matrix products;  // Their gradients; before that, in low-memory mode, themselves.
  Matrix unprojected, grad_projected;
  // A row for each rank.
  Matrix grad_unprojected, grad_h, grad_c, masks, sums;
};

class BackwardPass {
 public:
  BackwardPass(Context& context, const Backward<LstmTensors>& t, const LstmOptions& options)
      : t_(t.forward),
        grad_(t.grad),
        options_(options),
        steps_(t_.x.shape[0]),
        batch_(t_.x.shape[1]),
        directions_(options.directions()),
        gates_({0, 4 * options.state_size}),
        recurrent_gates_(gates_ + (ProductWidth(options) - gates_.end)),
        capacity_(std::max(batch_, std::min(steps_ * batch_, kChunkTokens))),
        order_(context, t_),
        chunk_starts_(context.Shared<int64_t>(steps_ + 2)),
        multiply_(context),
        weight_hh_(context, t_.weight_hh, LayerWeights::kBackward, directions_, steps_ > 2, batch_),
        weight_hr_(context, t_.weight_hr, LayerWeights::kBackward, directions_, steps_ > 2, batch_),
        zeros_(context.Shared<float>(options.state_size)),
        cell_scratch_(context.Private<float>(LstmCell::ScratchSize(options))),
        between_(context.Scratch(DType::kFloat32, {std::min<int64_t>(options.num_layers - 1, 2),
                                                   steps_, batch_, grad_.y.shape[2]})) {
    for (int64_t i = 0; i < directions_; ++i)
      buffers_[i] = Buffers(context, t_, options, capacity_);
  }

  void Run(int available) {
    order_.Sort();
    CutIntoChunks();
    FillRow(zeros_, options_.state_size);
    Parallel(LstmThreads(available, t_, options_), [&](const Team& team) {
      for (int64_t layer = options_.num_layers - 1; layer >= 0; --layer) RunLayer(team, layer);
    });
  }

 private:
  // There is always one chunk, so that the weights' gradients are written even with no tokens.
  void CutIntoChunks() {
    chunk_starts_[0] = 0;
    chunks_ = 1;
    int64_t step = 0;
    for (; step < steps_ && order_.running(step) > 0; ++step) {
      if (Tokens({chunk_starts_[chunks_ - 1], step + 1}) > capacity_)
        chunk_starts_[chunks_++] = step;
    }
    chunk_starts_[chunks_] = step;
  }
  int64_t Tokens(Range steps) const {
    return order_.tokens_before(steps.end) - order_.tokens_before(steps.begin);
  }
  Range ChunkAt(const LstmUnit& unit, int64_t turn) const {
    const int64_t chunk = unit.reversed ? turn : chunks_ - 1 - turn;
    return {chunk_starts_[chunk], chunk_starts_[chunk + 1]};
  }

  // The gradient of a layer's input, and so of the output of the layer below.
  Tensor GradInput(int64_t layer) const {
    if (layer == options_.num_layers) return grad_.y;
    return layer == 0 ? grad_.x : between_.Select(0, (layer - 1) % 2);
  }

  void RunLayer(const Team& team, int64_t layer) const {
    const auto each_unit = [&](const auto& body) {
      for (int64_t i = 0; i < directions_; ++i) body(LstmUnit(t_, options_, layer, i), buffers_[i]);
    };
    const Tensor grad_input = GradInput(layer), grad_output = GradInput(layer + 1);
    const Range my_steps = team.Share(steps_);
    ZeroView(grad_input.Slice(0, my_steps.begin, my_steps.size()));
    weight_hh_.Prepare(team, layer);
    weight_hr_.Prepare(team, layer);
    each_unit([&](const LstmUnit& unit, const Buffers& buffers) { Begin(team, unit, buffers); });
    team.Barrier();

    for (int64_t turn = 0; turn < chunks_; ++turn) {
      each_unit([&](const LstmUnit& unit, const Buffers& buffers) {
        Gather(team, layer, unit, buffers, ChunkAt(unit, turn));
      });
      if (options_.low_memory) {
        team.Barrier();
        each_unit([&](const LstmUnit& unit, const Buffers& buffers) {
          Recompute(team, unit, buffers, Tokens(ChunkAt(unit, turn)));
        });
        team.Barrier();
      }
      ForEachStrand(team, t_, options_, kMaxElements, [&](const Team& crew, const Strand& strand) {
        const LstmUnit unit(t_, options_, layer, strand.direction);
        WalkBack(crew, strand, unit, ChunkAt(unit, turn), grad_output);
      });
      team.Barrier();
      each_unit([&](const LstmUnit& unit, const Buffers& buffers) {
        AddToWeights(team, unit, buffers, Tokens(ChunkAt(unit, turn)), turn > 0);
      });
      each_unit([&](const LstmUnit& unit, const Buffers& buffers) {
        team.Barrier();  // The two directions may add to the same rows.
        if (grad_input)
          AddToInput(team, layer, unit, buffers, Tokens(ChunkAt(unit, turn)), grad_input);
      });
      team.Barrier();
    }
    each_unit([&](const LstmUnit& unit, const Buffers& buffers) { End(team, unit, buffers); });
    team.Barrier();
  }

  void Begin(const Team& team, const LstmUnit& unit, const Buffers& buffers) const {
    const Dropout dropout = RecurrentDropout(t_, options_, unit.index);
    const Range mine = team.Share(batch_);
    for (int64_t rank = mine.begin; rank < mine.end; ++rank) {
      const int64_t sample = order_.sample(rank);
      CopyRow(StateOr(grad_.hy, unit, sample), buffers.grad_h.At(rank), buffers.grad_h.columns);
      CopyRow(StateOr(grad_.cy, unit, sample), buffers.grad_c.At(rank), buffers.grad_c.columns);
      FillRow(buffers.sums.At(rank), buffers.sums.columns);
      if (buffers.masks.rows > 0) {
        DropRow(dropout, {0, sample}, {0, buffers.masks.columns}, nullptr, buffers.masks.At(rank));
      }
    }
  }

  // A sample's row of a state or of its gradient, which is zero if it is left out.
  const float* StateOr(const Tensor& state, const LstmUnit& unit, int64_t sample) const {
    return state ? state.pointer<float>(unit.index, sample) : zeros_;
  }
  // The state that `step` started from. The steps before it saved theirs from `column` of `plane`.
  const float* Before(const LstmUnit& unit, int64_t step, int64_t rank, const Tensor& initial,
                      const Tensor& saved, int64_t plane, int64_t column = 0) const {
    const int64_t sample = order_.sample(rank);
    if (unit.Resets(step, sample)) return zeros_;
    if (step == unit.FirstStep(sample)) return StateOr(initial, unit, sample);
    return order_.Row(saved, plane, unit.Previous(step), rank) + column;
  }

  // Collects the left operands of a chunk's forward products.
  void Gather(const Team& team, int64_t layer, const LstmUnit& unit, const Buffers& buffers,
              Range steps) const {
    const Dropout dropout = InputDropout(t_, options_, layer);
    const Range mine = team.Share(Tokens(steps));
    for (int64_t step = steps.begin; step < steps.end; ++step) {
      const int64_t first = Tokens({steps.begin, step});
      const Range rows = Intersect(mine, {first, first + order_.running(step)});
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t rank = row - first, sample = order_.sample(rank);
        buffers.tokens[row] = {step, sample};
        if (layer == 0) {
          CopyFloats({t_.x.pointer(step, sample), t_.x.dtype},
                     {buffers.inputs.At(row), DType::kFloat32}, t_.x.shape[2]);
        } else {
          DropRow(dropout, {step, sample}, {0, grad_.y.shape[2]},
                  order_.Row(t_.saved_outputs, layer - 1, step, rank), buffers.inputs.At(row));
        }
        const float* h = Before(unit, step, rank, t_.hx, t_.saved_outputs, layer, unit.column);
        buffers.masks.rows > 0
            ? MultiplyRows(h, buffers.masks.At(rank), buffers.h_in.At(row), buffers.h_in.columns)
            : CopyRow(h, buffers.h_in.At(row), buffers.h_in.columns);
      }
    }
  }

  Matrix Inputs(const LstmUnit& unit, const Buffers& buffers, int64_t tokens) const {
    return buffers.inputs.Block({0, tokens}, {0, t_.weight_ih[unit.index].shape[1]});
  }

  void Recompute(const Team& team, const LstmUnit& unit, const Buffers& buffers,
                 int64_t tokens) const {
    const Range rows = {0, tokens};
    multiply_(team, {Inputs(unit, buffers, tokens), Matrix::OfWeight(t_.weight_ih[unit.index]),
                     buffers.products.Block(rows, gates_)});
    multiply_(team, {buffers.h_in.Rows(rows), Matrix::OfWeight(t_.weight_hh[unit.index]),
                     buffers.products.Block(rows, recurrent_gates_), recurrent_gates_.begin == 0});
  }

  // Takes a rank's state gradients back across what happened to the state on its way into `step`.
  void CrossInto(const LstmUnit& unit, const Buffers& buffers, int64_t rank, int64_t step) const {
    float* grad_h = buffers.grad_h.At(rank);
    if (unit.Resets(step, order_.sample(rank))) {
      FillRow(grad_h, buffers.grad_h.columns);
      FillRow(buffers.grad_c.At(rank), buffers.grad_c.columns);
    } else if (buffers.masks.rows > 0) {
      MultiplyRows(grad_h, buffers.masks.At(rank), grad_h, buffers.grad_h.columns);
    }
  }

  void WalkBack(const Team& crew, const Strand& strand, const LstmUnit& unit, Range steps,
                const Tensor& grad_output) const {
    const Buffers& buffers = buffers_[strand.direction];
    const bool projects = options_.projection_size.has_value();
    LstmCell cell(t_, options_, unit.index, cell_scratch_[crew.thread()]);
    for (int64_t turn = 0; turn < steps.size(); ++turn) {
      const int64_t step = unit.reversed ? steps.begin + turn : steps.end - 1 - turn;
      const int64_t first = Tokens({steps.begin, step});
      const int64_t rows = strand.RowsAmong(order_.running(step));
      const Range mine = crew.Share(rows);
      // The strand's rows of a matrix in which the ranks start at `start`.
      const auto of_strand = [&](const Matrix& matrix, int64_t start) {
        Matrix view = matrix.Rows(Range{0, rows} + (start + strand.first));
        view.row_stride *= strand.stride;
        return view;
      };
      const auto arrive = [&](int64_t rank) {
        const int64_t sample = order_.sample(rank);
        float* grad_h = buffers.grad_h.At(rank);
        if (step != unit.LastStep(sample)) CrossInto(unit, buffers, rank, unit.Next(step));
        AddRow(grad_output.pointer<float>(step, sample, unit.column), grad_h,
               buffers.grad_h.columns);
        if (projects)
          CopyRow(grad_h, buffers.grad_projected.At(first + rank), buffers.grad_h.columns);
        if (grad_.cells) {
          AddRow(grad_.cells.pointer<float>(unit.index, step, sample), buffers.grad_c.At(rank),
                 buffers.grad_c.columns);
        }
      };

      if (projects) {
        for (int64_t row = mine.begin; row < mine.end; ++row) arrive(strand.rank(row));
        crew.Barrier();
        multiply_(crew, {of_strand(buffers.grad_h, 0), weight_hr_[unit.index],
                         of_strand(buffers.grad_unprojected, 0)});
        crew.Barrier();
      }
      for (int64_t row = mine.begin; row < mine.end; ++row) {
        const int64_t rank = strand.rank(row);
        if (!projects) arrive(rank);
        float* products = buffers.products.At(first + rank);
        cell.Backward(
            options_.low_memory ? products : order_.Row(t_.saved_products, unit.index, step, rank),
            Before(unit, step, rank, t_.cx, t_.saved_cells, unit.index),
            projects ? buffers.unprojected.At(first + rank) : nullptr,
            (projects ? buffers.grad_unprojected : buffers.grad_h).At(rank),
            buffers.grad_c.At(rank), products, buffers.sums.At(rank));
      }
      crew.Barrier();
      multiply_(crew, {of_strand(buffers.products, first).Columns(recurrent_gates_),
                       weight_hh_[unit.index], of_strand(buffers.grad_h, 0)});
      crew.Barrier();
    }
  }

  void AddToWeights(const Team& team, const LstmUnit& unit, const Buffers& buffers, int64_t tokens,
                    bool add) const {
    const Range rows = {0, tokens};
    const auto outer = [&](TensorList gradients, const Matrix& grad_out, const Matrix& in) {
      if (const Tensor& gradient = Entry(gradients, unit.index)) {
        multiply_(team, {grad_out.Transposed(), in, Matrix::Of(gradient), add});
      }
    };
    outer(grad_.weight_ih, buffers.products.Block(rows, gates_), Inputs(unit, buffers, tokens));
    outer(grad_.weight_hh, buffers.products.Block(rows, recurrent_gates_), buffers.h_in.Rows(rows));
    outer(grad_.weight_hr, buffers.grad_projected.Rows(rows), buffers.unprojected.Rows(rows));
  }

  void AddToInput(const Team& team, int64_t layer, const LstmUnit& unit, const Buffers& buffers,
                  int64_t tokens, const Tensor& grad_input) const {
    const Dropout dropout = InputDropout(t_, options_, layer);
    const Matrix gradients = Inputs(unit, buffers, tokens);
    const auto scatter = [&](Range rows, Range columns) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const auto [step, sample] = buffers.tokens[row];
        float* values = gradients.At(row, columns.begin);
        DropRow(dropout, {step, sample}, columns, values, values);
        AddRow(values, grad_input.pointer<float>(step, sample, columns.begin), columns.size());
      }
    };
    multiply_(team,
              {buffers.products.Block({0, tokens}, gates_), Matrix::Of(t_.weight_ih[unit.index]),
               gradients},
              scatter);
  }

  void End(const Team& team, const LstmUnit& unit, const Buffers& buffers) const {
    const Range mine = team.Share(batch_);
    for (int64_t rank = mine.begin; rank < mine.end; ++rank) {
      const int64_t sample = order_.sample(rank);
      if (unit.Length(sample) > 0) CrossInto(unit, buffers, rank, unit.FirstStep(sample));
      for (const auto& [from, to] :
           {std::pair(&buffers.grad_h, &grad_.hx), std::pair(&buffers.grad_c, &grad_.cx)}) {
        if (*to) CopyRow(from->At(rank), to->pointer<float>(unit.index, sample), from->columns);
      }
    }
    using enum LstmCell::Sum;
    for (const auto& [gradients, sum] :
         {std::pair(grad_.bias_ih, kBias), std::pair(grad_.bias_hh, kBias),
          std::pair(grad_.gate_norm_shift, kBias), std::pair(grad_.recurrent_norm_shift, kBias),
          std::pair(grad_.gate_norm_scale, kGateScale),
          std::pair(grad_.recurrent_norm_scale, kRecurrentScale),
          std::pair(grad_.cell_norm_scale, kCellScale),
          std::pair(grad_.cell_norm_shift, kCellShift)}) {
      const Tensor& gradient = Entry(gradients, unit.index);
      if (!gradient) continue;
      const Range columns = Range{0, gradient.size()} + LstmCell::SumOffset(options_, sum);
      SumRows(team, buffers.sums.Columns(columns), gradient.pointer<float>());
    }
  }

  const LstmTensors& t_;
  const LstmTensors& grad_;
  const LstmOptions& options_;
  int64_t steps_, batch_, directions_;
  Range gates_, recurrent_gates_;  // Where in a row of products the input's and the state's are.
  int64_t capacity_;               // The most tokens in a chunk.
  LengthOrder order_;
  int64_t* chunk_starts_;
  int64_t chunks_ = 0;
  Multiplier multiply_;
  LayerWeights weight_hh_, weight_hr_;
  float* zeros_;
  PerThread<float> cell_scratch_;
  Tensor between_;
  std::array<Buffers, 2> buffers_;
};

}  // namespace

void LstmBackwardKernel(Context& context, const Backward<LstmTensors>& t,
                        const LstmOptions& options) {
  BackwardPass pass(context, t, options);
  if (!context.planning()) pass.Run(context.threads());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::LstmBackward, LstmBackwardKernel, .any_dtype = "x", .any_strides = "resets")
#endif
