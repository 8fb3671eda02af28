// The forward time loop. A slice of the batch goes through its steps in chunks: one tall product
// gives a chunk's input products, and each step then adds its recurrent product while they are in
// cache.
#include "cpu/recurrent/schedule.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/forward.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/time_loop-inl.h"
#include "cpu/recurrent/weights-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// Small input weights are cheap to come back to, and a small chunk leaves the cache to the
// recurrent ones. Large ones should be fetched for as many tokens as possible.
int64_t ChunkTokens(const Recurrence& r) {
  const int64_t weights = r.cell.input_gates.size() * r.widest_input();
  const int64_t tokens = std::clamp<int64_t>(weights / 1024, 8 * kTileRows, 64 * kTileRows);
  return std::clamp<int64_t>(r.steps * r.batch, 1, tokens);
}

class ForwardPass {
 public:
  ForwardPass(Context& context, const Recurrence& r, const RecurrentTensors& t, MakeCell make_cell)
      : r_(r),
        t_(t),
        make_cell_(make_cell),
        chunk_(ChunkTokens(r)),
        rows_(std::min(r.batch, chunk_)),
        sorted_(context, r),
        multiply_(context, MayRoundSteps(context, r)),
        weight_ih_(context, multiply_, t.weight_ih, LayerWeights::kForward, r.directions,
                   r.steps * r.batch > 2 * chunk_, chunk_),
        weight_hh_(context, multiply_, t.weight_hh, LayerWeights::kForward, r.directions,
                   r.steps > 2, r.batch),
        weight_hr_(context, multiply_, t.weight_hr, LayerWeights::kForward, r.directions,
                   r.steps > 2, r.batch),
        inputs_(context, chunk_, r.widest_input()),
        products_(context, chunk_, r.cell.product_width()),
        h_(context, rows_, r.cell.h_size),
        c_(context, rows_, r.cell.c_size),
        unprojected_(context, r.cell.projects() ? rows_ : 0, r.cell.unprojected_size),
        masks_(context, r.recurrent_dropout > 0 ? rows_ : 0, r.cell.h_size),
        between_(context.OrScratch(
            t.saved_outputs, DType::kFloat32,
            {std::min<int64_t>(r.layers - 1, 2), r.steps, r.batch, r.output_size()})) {}

  void Run(int available) {
    sorted_.Sort();
    Parallel(RecurrentThreads(available, r_), [&](const Team& team) {
      if (r_.lengths) ZeroPadding(team);
      for (int64_t layer = 0; layer < r_.layers; ++layer) {
        if (layer > 0) team.Barrier();
        for (const LayerWeights* weights : {&weight_ih_, &weight_hh_, &weight_hr_}) {
          weights->Prepare(team, layer);
        }
        if (weight_ih_.packs() || weight_hh_.packs() || weight_hr_.packs()) team.Barrier();
        ForEachSlice(team, r_, chunk_, [&](const Team& subteam, const BatchSlice& slice) {
          SlicePass(*this, subteam, slice, layer).Run();
        });
      }
    });
  }

 private:
  // Its buffers are those of the team's leader. Each row is one sample. But a lone row is
  // replicated: every member takes it through the cell in buffers of its own, which saves a barrier
  // a step.
  class SlicePass {
   public:
    SlicePass(const ForwardPass& pass, const Team& team, const BatchSlice& slice, int64_t layer)
        : pass_(pass),
          r_(pass.r_),
          t_(pass.t_),
          team_(team),
          slice_(slice),
          layer_(layer),
          unit_(r_, layer, slice.direction),
          cell_(pass.make_cell_(unit_.index, team.thread())),
          recurrent_dropout_(r_.RecurrentDropout(unit_.index)),
          replicated_(slice.rows == 1 && !r_.cell.projects() && unit_.Length(Sample(0)) > 0),
          writes_(!replicated_ || team.index() == 0),
          state_team_(replicated_ ? team.Subteam(1) : team),
          products_(pass.products_[team.leader()]),
          h_(pass.h_[state_team_.leader()]),
          c_(pass.c_[state_team_.leader()]),
          unprojected_(pass.unprojected_[team.leader()]),
          masks_(pass.masks_[state_team_.leader()]) {}

    void Run() {
      ForMyRows(slice_.RowsAmong(r_.batch),
                [&](int64_t row, int64_t sample) { Begin(row, sample); });
      const SequenceWalk longest = unit_.Walk(Sample(0));
      for (Range chunk; chunk.end < longest.length;) {
        int64_t tokens = 0;
        for (chunk.begin = chunk.end; chunk.end < longest.length; ++chunk.end) {
          const int64_t step = longest.Step(chunk.end);
          if (tokens + Rows(step) > pass_.chunk_) break;
          if (writes_) GatherInputs(step, tokens);
          tokens += Rows(step);
        }
        team_.Barrier();
        const Matrix weight = pass_.weight_ih_[unit_.index];
        pass_.multiply_(team_,
                        {.left = pass_.inputs_[team_.leader()].Block({0, tokens}, {0, weight.rows}),
                         .right = weight,
                         .out = products_.Block({0, tokens}, r_.cell.input_gates)});
        if (chunk.size() > 1) team_.Barrier();  // A lone step's product is cut like this one.
        for (int64_t taken = chunk.begin, token = 0; taken < chunk.end; ++taken) {
          const int64_t step = longest.Step(taken);
          Step(step, products_.Rows(Range{0, Rows(step)} + token));
          token += Rows(step);
        }
      }
    }

   private:
    int64_t Sample(int64_t row) const { return pass_.sorted_.sample(slice_.place(row)); }
    int64_t Rows(int64_t step) const { return slice_.RowsAmong(pass_.sorted_.running(step)); }
    HWY_INLINE float* Saved(const Tensor& saved, int64_t step, int64_t row) const {
      return pass_.sorted_.Row(saved, unit_.index, step, slice_.place(row));
    }
    template <class Body>
    void ForMyRows(int64_t rows, const Body& body) const {
      const Range mine = state_team_.Share(rows);
      for (int64_t row = mine.begin; row < mine.end; ++row) body(row, Sample(row));
    }

    void GatherInputs(int64_t step, int64_t first_token) const {
      const Matrix inputs = pass_.inputs_[team_.leader()];
      const Dropout dropout = r_.InputDropout(layer_);
      ForMyRows(Rows(step), [&](int64_t row, int64_t sample) {
        float* to = inputs.At(first_token + row);
        if (layer_ == 0) {
          CopyDataRow({t_.x.pointer(step, sample), t_.x.dtype}, {to, DType::kFloat32},
                      r_.input_size);
        } else {
          DropRow(dropout, {step, sample}, {0, r_.output_size()},
                  pass_.Output(layer_ - 1, step, slice_.place(row)), to);
        }
      });
    }

    void Step(int64_t step, const Matrix& products) {
      const Range rows = {0, products.rows};
      const bool projects = r_.cell.projects();
      const Range mine = state_team_.Share(rows.end);
      pass_.multiply_(team_, {h_.Rows(rows), pass_.weight_hh_[unit_.index],
                              products.Columns(r_.cell.recurrent_gates), r_.cell.sums_products()});
      team_.Barrier();
      for (int64_t row = mine.begin; row < mine.end; ++row) {
        cell_.Forward(CellRows(step, row, products, projects ? unprojected_ : h_));
        if (!projects) Leave(row, Sample(row), step);
      }
      state_team_.Barrier();
      if (!projects) return;
      pass_.multiply_(team_,
                      {unprojected_.Rows(rows), pass_.weight_hr_[unit_.index], h_.Rows(rows)});
      team_.Barrier();
      for (int64_t row = mine.begin; row < mine.end; ++row) {
        cell_.AfterProjection(CellRows(step, row, products, h_));
        Leave(row, Sample(row), step);
      }
      team_.Barrier();
    }

    HWY_INLINE ForwardRows CellRows(int64_t step, int64_t row, const Matrix& products,
                                    const Matrix& outputs) const {
      return {products.At(row), masks_.At(row), c_.At(row), outputs.At(row),
              writes_ ? Saved(t_.saved_products, step, row) : nullptr};
    }

    void Begin(int64_t row, int64_t sample) const {
      for (const auto& [initial, state] : {std::pair(&t_.hx, &h_), std::pair(&t_.cx, &c_)}) {
        *initial
            ? CopyRow(initial->pointer<float>(unit_.index, sample), state->At(row), state->columns)
            : FillRow(state->At(row), state->columns);
      }
      if (recurrent_dropout_.active()) {
        DropRow(recurrent_dropout_, {0, sample}, {0, h_.columns}, nullptr, masks_.At(row));
      }
      unit_.Length(sample) > 0 ? Enter(row, sample, unit_.FirstStep(sample)) : End(row, sample);
    }

    // Makes a row's state what `step` is to see.
    void Enter(int64_t row, int64_t sample, int64_t step) const {
      if (unit_.Resets(step, sample)) {
        FillRow(h_.At(row), h_.columns);
        FillRow(c_.At(row), c_.columns);
      } else if (recurrent_dropout_.active()) {
        MultiplyRows(h_.At(row), masks_.At(row), h_.At(row), h_.columns);
      }
    }

    HWY_INLINE void Leave(int64_t row, int64_t sample, int64_t step) const {
      if (writes_) WriteState(row, sample, step);
      if (step != unit_.LastStep(sample)) Enter(row, sample, unit_.Next(step));
    }

    HWY_INLINE void WriteState(int64_t row, int64_t sample, int64_t step) const {
      const bool top = layer_ == r_.layers - 1;
      if (top) {
        CopyDataRow({h_.At(row), DType::kFloat32},
                    {t_.y.pointer(step, sample, unit_.column), t_.y.dtype}, h_.columns);
      }
      if (!top || t_.saved_outputs) {
        CopyRow(h_.At(row), pass_.Output(layer_, step, slice_.place(row)) + unit_.column,
                h_.columns);
      }
      if (t_.cells)
        CopyRow(c_.At(row), t_.cells.pointer<float>(unit_.index, step, sample), c_.columns);
      if (t_.saved_cells) CopyRow(c_.At(row), Saved(t_.saved_cells, step, row), c_.columns);
      if (step == unit_.LastStep(sample)) End(row, sample);
    }

    void End(int64_t row, int64_t sample) const {
      if (t_.hy) CopyRow(h_.At(row), t_.hy.pointer<float>(unit_.index, sample), h_.columns);
      if (t_.cy) CopyRow(c_.At(row), t_.cy.pointer<float>(unit_.index, sample), c_.columns);
    }

    const ForwardPass& pass_;
    const Recurrence& r_;
    const RecurrentTensors& t_;
    const Team& team_;
    BatchSlice slice_;
    int64_t layer_;
    RecurrentUnit unit_;
    Cell& cell_;
    Dropout recurrent_dropout_;
    bool replicated_, writes_;
    Team state_team_;  // Those who share h_ and c_.
    Matrix products_, h_, c_, unprojected_, masks_;
  };

  // A layer's float32 output. Inference keeps only the last two layers'.
  float* Output(int64_t layer, int64_t step, int64_t place) const {
    return sorted_.Row(between_, t_.saved_outputs ? layer : layer % 2, step, place);
  }

  void ZeroPadding(const Team& team) const {
    const Range mine = team.Share(r_.batch);
    for (int64_t sample = mine.begin; sample < mine.end; ++sample) {
      const int64_t length = r_.lengths.at<int64_t>(sample);
      ZeroView(t_.y.Select(1, sample).Slice(0, length, r_.steps - length));
      ZeroView(t_.cells.Select(2, sample).Slice(1, length, r_.steps - length));
    }
  }

  const Recurrence& r_;
  const RecurrentTensors& t_;
  MakeCell make_cell_;
  int64_t chunk_;  // The most tokens in a chunk, and so the most rows in a slice.
  int64_t rows_;
  SortedBatch sorted_;
  Multiplier multiply_;
  LayerWeights weight_ih_, weight_hh_, weight_hr_;
  PrivateMatrix inputs_, products_, h_, c_, unprojected_, masks_;
  Tensor between_;
};

}  // namespace

void RunForwardLoop(Context& context, const Recurrence& recurrence, const RecurrentTensors& t,
                    MakeCell make_cell) {
  ForwardPass pass(context, recurrence, t, make_cell);
  if (!context.planning()) pass.Run(context.threads());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
