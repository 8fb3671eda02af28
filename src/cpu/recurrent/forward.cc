// The forward time loop. A slice of the batch goes through its steps in chunks: one tall product
// gives a chunk's input products, and each step then adds its recurrent product while they are in
// cache.
#include "cpu/recurrent/schedule.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/forward.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/moves-inl.h"
#include "cpu/recurrent/time_loop-inl.h"
#include "cpu/recurrent/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// Small input weights are cheap to come back to, and a small chunk leaves the cache to the
// recurrent ones. Large ones should be fetched for as many tokens as possible.
int64_t ChunkTokens(const Recurrence& r) {
  const int64_t weights = r.cell.gates() * r.widest_input();
  const int64_t tokens = std::clamp<int64_t>(weights / 1024, kWholeTiles / 2, 4 * kWholeTiles);
  return std::clamp<int64_t>(r.positions, 1, tokens);
}

class ForwardPass {
 public:
  ForwardPass(Context& context, const Recurrence& r, const RecurrentTensors& t, MakeCell make_cell)
      : r_(r),
        t_(t),
        make_cell_(make_cell),
        chunk_(ChunkTokens(r)),
        rows_(std::min(r.batch, chunk_)),
        at_once_(RowsAtOnce(r.cell)),
        // A projecting cell may save a row in two parts.
        streams_(!r.cell.projects() && Streams(t.saved_products)),
        sorted_(context, r),
        multiply_(context, MayRoundSteps(context, r)),
        weight_ih_(context, multiply_, WeightList::Input(r.cell, t), LayerWeights::kForward,
                   r.directions, r.positions > 2 * chunk_, chunk_),
        weight_hh_(context, multiply_, WeightList::Recurrent(r.cell, t), LayerWeights::kForward,
                   r.directions, r.steps > 2, r.batch),
        weight_hr_(context, multiply_, WeightList::Projection(r.cell, t), LayerWeights::kForward,
                   r.directions, r.steps > 2, r.batch),
        inputs_(context, chunk_, r.widest_input()),
        products_(context, chunk_, r.cell.product_width()),
        h_(context, rows_, r.cell.h_size),
        c_(context, rows_, r.cell.c_size),
        unprojected_(context, r.cell.projects() ? rows_ : 0, r.cell.unprojected_size),
        masks_(context, r.recurrent_dropout > 0 ? rows_ : 0, r.cell.h_size),
        to_stream_(context, t.saved_products ? std::min(rows_, at_once_) : 0, r.cell.saved_width),
        lone_weight_(context.Private<float>(TakesLoneRows() ? r.cell.gates() : 0,
                                            RoundUp(r.cell.h_size, kLanes))),
        saved_products_(context, t.saved_products),
        saved_cells_(context, t.saved_cells),
        saved_outputs_(context, t.saved_outputs),
        outputs_(saved_outputs_ ? saved_outputs_.rows() : LastTwoOutputs(context)) {}

  void Run(int available) {
    sorted_.Sort();
    Parallel(RecurrentThreads(available, r_, sorted_), [&](const Team& team) {
      if (t_.lengths) ZeroPadding(team);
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
    for (const SavedState* saved : {&saved_products_, &saved_cells_, &saved_outputs_}) {
      saved->CopyOut(available);
    }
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
          sorted_(pass.sorted_),
          team_(team),
          slice_(slice),
          layer_(layer),
          unit_(r_, layer, slice.direction),
          cell_(pass.make_cell_(unit_.index, team.thread())),
          replicated_(slice.rows == 1 && !r_.cell.projects() && Rows(0) > 0),
          writes_(!replicated_ || team.index() == 0),
          state_team_(replicated_ && team.size() > 1 ? team.Subteam(1) : team),
          products_(pass.products_[team.leader()]),
          h_(EvenRows::Of(pass.h_[state_team_.leader()])),
          c_(EvenRows::Of(pass.c_[state_team_.leader()])),
          unprojected_(EvenRows::Of(pass.unprojected_[team.leader()])),
          masks_(r_.training ? EvenRows::Of(pass.masks_[state_team_.leader()]) : EvenRows()),
          recurrent_(
              pass.multiply_, team,
              {h_.AsMatrix(slice.rows, r_.cell.h_size), pass.weight_hh_[unit_.index],
               products_.Block({0, slice.rows}, r_.cell.recurrent_gates), r_.cell.sums_products()}),
          projection_(pass.multiply_, team,
                      {unprojected_.AsMatrix(slice.rows, r_.cell.unprojected_size),
                       pass.weight_hr_[unit_.index], h_.AsMatrix(slice.rows, r_.cell.h_size)}) {}

    void Run() {
      Begin();
      const LayerInput input(r_, sorted_, t_.x, layer_, pass_.outputs_, pass_.Plane(layer_ - 1));
      const Matrix inputs = pass_.inputs_[team_.leader()].Columns({0, input.width()});
      const Matrix weight_ih = pass_.weight_ih_[unit_.index];
      const bool alone = slice_.rows == 1 && pass_.TakesLoneRows() && recurrent_.is_one_block();
      if (alone) PadGates(recurrent_.weight(), pass_.lone_weight_[team_.thread()]);
      const SequenceWalk longest = unit_.Walk(sorted_.sample(slice_.first));
      for (Range chunk; chunk.end < longest.length;) {
        int64_t tokens = 0;
        for (chunk.begin = chunk.end; chunk.end < longest.length; ++chunk.end) {
          const int64_t step = longest.Step(chunk.end), rows = Rows(step);
          if (tokens + rows > pass_.chunk_) break;
          if (writes_) input.Gather(step, slice_, Mine(rows), EvenRows::Of(inputs).From(tokens));
          tokens += rows;
        }
        team_.Barrier();
        pass_.multiply_(team_, {.left = inputs.Rows({0, tokens}),
                                .right = weight_ih,
                                .out = products_.Block({0, tokens}, r_.cell.input_gates)});
        // A lone step's product is usually cut like this one.
        if (chunk.size() > 1 || !Multiplier::CutsAlike(weight_ih, recurrent_.weight()))
          team_.Barrier();
        for (int64_t taken = chunk.begin, token = 0; taken < chunk.end; ++taken) {
          const int64_t step = longest.Step(taken), rows = alone ? 1 : Rows(step);
          const EvenRows products = EvenRows::Of(products_).From(token);
          alone ? StepAlone(step, products) : Step(step, rows, products);
          token += rows;
        }
      }
    }

   private:
    int64_t Rows(int64_t step) const { return slice_.RowsAmong(sorted_.running(step)); }
    Range Mine(int64_t rows) const { return ShareOfRows(state_team_, rows); }

    HWY_INLINE void Step(int64_t step, int64_t rows, EvenRows products) {
      const Range mine = Mine(rows);
      recurrent_(rows, h_.first, products.first + r_.cell.recurrent_gates.begin);
      team_.Barrier();
      if (r_.cell.projects()) {
        RunCell<&Cell::Forward>(step, mine, products, unprojected_);
        team_.Barrier();
        projection_(rows, unprojected_.first, h_.first);
        team_.Barrier();
        RunCell<&Cell::AfterProjection>(step, mine, products, h_);
      } else {
        RunCell<&Cell::Forward>(step, mine, products, h_);
      }
      Leave(step, mine);
      state_team_.Barrier();
    }

    HWY_INLINE void StepAlone(int64_t step, EvenRows products) const {
      cell_.MultiplyAndForward({1, products, masks_, c_, h_, SavedProducts(step)},
                               pass_.lone_weight_[team_.thread()]);
      Leave(step, {0, 1});
    }

    HWY_INLINE EvenRows SavedProducts(int64_t step) const {
      if (!writes_ || !pass_.saved_products_) return {};
      return sorted_.Saved(pass_.saved_products_.rows(), unit_.index, step, slice_);
    }

    template <void (Cell::*kPart)(const ForwardRows&)>
    HWY_INLINE void RunCell(int64_t step, Range rows, EvenRows products, EvenRows outputs) const {
      const EvenRows saved = SavedProducts(step);
      const bool streams = writes_ && pass_.streams_;
      for (int64_t first = rows.begin; first < rows.end; first += pass_.at_once_) {
        const ForwardRows some = {
            .count = std::min(pass_.at_once_, rows.end - first),
            .products = products.From(first),
            .masks = masks_.From(first),
            .c = c_.From(first),
            .output = outputs.From(first),
            .saved = streams ? EvenRows::Of(pass_.to_stream_[team_.thread()]) : saved.From(first)};
        (cell_.*kPart)(some);
        for (int64_t row = 0; streams && row < some.count; ++row)
          SaveRow(some.saved[row], saved[first + row], r_.cell.saved_width, true);
      }
    }

    void Begin() const {
      const Range mine = Mine(slice_.rows);
      const CellShape& cell = r_.cell;
      ReadStates(sorted_, t_.hx, unit_.index, slice_, mine, h_, cell.h_size);
      ReadStates(sorted_, cell.c_is_h ? t_.hx : t_.cx, unit_.index, slice_, mine, c_, cell.c_size);
      DrawMasks(sorted_, unit_, slice_, mine, masks_);
      End(Intersect(mine, {Rows(0), mine.end}));
      // No reset lies before the step that a reversed walk starts with.
      Enter(unit_.reversed ? sorted_.longest() : 0, Intersect(mine, {0, Rows(0)}));
    }

    // Makes the rows' states what `step` is to see.
    HWY_INLINE void Enter(int64_t step, Range rows) const {
      if (!t_.resets && !masks_) return;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        if (sorted_.Resets(unit_, step, slice_, row)) {
          FillRow(h_[row], r_.cell.h_size);
          FillRow(c_[row], r_.cell.c_size);
        } else if (masks_) {
          MultiplyRows(h_[row], masks_[row], h_[row], r_.cell.h_size);
        }
      }
    }

    HWY_INLINE void Leave(int64_t step, Range rows) const {
      const int64_t going_on = Rows(unit_.Next(step));
      if (writes_) {
        WriteStep(step, rows);
        if (going_on < rows.end) End(Intersect(rows, {going_on, rows.end}));
      }
      Enter(unit_.Next(step), Intersect(rows, {0, going_on}));
    }

    HWY_INLINE void WriteStep(int64_t step, Range rows) const {
      const int64_t h_size = r_.cell.h_size, c_size = r_.cell.c_size;
      const bool top = layer_ == r_.layers - 1;
      if (top) {
        const ScatteredRows y = sorted_.Tokens(t_.y, step, slice_, unit_.column);
        if (y.dtype == DType::kFloat32) {
          CopyRows(h_, y, rows, h_size);
        } else {
          for (int64_t row = rows.begin; row < rows.end; ++row)
            CopyFloats({h_[row], DType::kFloat32}, {y.At(row), y.dtype}, h_size);
        }
      }
      if (!top || pass_.saved_outputs_) {
        const EvenRows outputs = sorted_.Saved(pass_.outputs_, pass_.Plane(layer_), step, slice_);
        CopyRows(h_, outputs + unit_.column, rows, h_size);
      }
      if (t_.cells)
        CopyRows(c_, sorted_.Tokens(t_.cells.Select(0, unit_.index), step, slice_), rows, c_size);
      if (pass_.saved_cells_) {
        CopyRows(c_, sorted_.Saved(pass_.saved_cells_.rows(), unit_.index, step, slice_), rows,
                 c_size);
      }
    }

    void End(Range rows) const {
      WriteStates(sorted_, t_.hy, unit_.index, slice_, rows, h_, r_.cell.h_size);
      WriteStates(sorted_, t_.cy, unit_.index, slice_, rows, c_, r_.cell.c_size);
    }

    const ForwardPass& pass_;
    const Recurrence& r_;
    const RecurrentTensors& t_;
    const SortedBatch& sorted_;
    const Team& team_;
    BatchSlice slice_;
    int64_t layer_;
    RecurrentUnit unit_;
    Cell& cell_;
    bool replicated_, writes_;
    Team state_team_;  // Those who share h_ and c_.
    Matrix products_;
    EvenRows h_, c_, unprojected_, masks_;
    StepProduct recurrent_, projection_;
  };

  // Laying the weight out for that takes as long as it saves in a few steps.
  bool TakesLoneRows() const { return SuitsLoneRows(r_.cell) && r_.steps >= 16; }

  // Inference keeps no more of the layers' float32 outputs than that.
  EvenRows LastTwoOutputs(Context& context) const {
    const int64_t planes = std::min<int64_t>(r_.layers - 1, 2);
    return {context.Shared<float>(planes, r_.positions, r_.output_size()), r_.output_size()};
  }
  int64_t Plane(int64_t layer) const { return saved_outputs_ ? layer : layer % 2; }

  void ZeroPadding(const Team& team) const {
    const Range mine = team.Share(r_.batch);
    for (int64_t sample = mine.begin; sample < mine.end; ++sample) {
      const int64_t length = r_.Length(sample);
      if (length == r_.steps) continue;
      ZeroView(t_.y.Select(1, sample).Slice(0, length, r_.steps - length));
      ZeroView(t_.cells.Select(2, sample).Slice(1, length, r_.steps - length));
    }
  }

  const Recurrence& r_;
  const RecurrentTensors& t_;
  MakeCell make_cell_;
  int64_t chunk_;  // The most tokens in a chunk, and so the most rows in a slice.
  int64_t rows_;
  int64_t at_once_;  // The rows that the cell takes.
  bool streams_;     // Whether it saves them in to_stream_, on their way around the caches.
  SortedBatch sorted_;
  Multiplier multiply_;
  LayerWeights weight_ih_, weight_hh_, weight_hr_;
  PrivateMatrix inputs_, products_, h_, c_, unprojected_, masks_, to_stream_;
  PerThread<float> lone_weight_;
  SavedState saved_products_, saved_cells_, saved_outputs_;
  EvenRows outputs_;  // Of the layers, by Plane().
};

}  // namespace

void RunTimeLoop(Context& context, const Recurrence& recurrence, MakeCell make_cell,
                 const RecurrentTensors& t) {
  ForwardPass pass(context, recurrence, t, make_cell);
  if (!context.planning()) pass.Run(context.threads());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
