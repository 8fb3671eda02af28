// The LSTM's forward time loop. A strand goes through its steps in chunks: one tall product gives
// a chunk's input products, and each step then adds its recurrent product while they are in cache.
#include "cpu/recurrent/lstm_schedule.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/lstm.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/lstm_cell-inl.h"
#include "cpu/recurrent/lstm_weights-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

int64_t WidestInput(const LstmTensors& t) {
  return std::max(t.weight_ih.front().shape[1], t.weight_ih.back().shape[1]);
}

// Small input weights are cheap to come back to, and a small chunk leaves the cache to the
// recurrent ones. Large ones should be fetched for as many tokens as possible.
int64_t ChunkTokens(const LstmTensors& t, const LstmOptions& options) {
  const int64_t weights = 4 * options.state_size * WidestInput(t);
  const int64_t tokens = std::clamp<int64_t>(weights / 1024, 8 * kTileRows, 64 * kTileRows);
  return std::clamp<int64_t>(t.x.shape[0] * t.x.shape[1], 1, tokens);
}

class ForwardPass {
 public:
  ForwardPass(Context& context, const LstmTensors& t, const LstmOptions& options)
      : t_(t),
        options_(options),
        steps_(t.x.shape[0]),
        batch_(t.x.shape[1]),
        hidden_(options.state_size),
        output_(options.output_size()),
        chunk_(ChunkTokens(t, options)),
        rows_(std::min(batch_, chunk_)),
        order_(context, t),
        multiply_(context),
        weight_ih_(context, t.weight_ih, LayerWeights::kForward, options.directions(),
                   steps_ * batch_ > 2 * chunk_, chunk_),
        weight_hh_(context, t.weight_hh, LayerWeights::kForward, options.directions(), steps_ > 2,
                   batch_),
        weight_hr_(context, t.weight_hr, LayerWeights::kForward, options.directions(), steps_ > 2,
                   batch_),
        inputs_(context, chunk_, WidestInput(t)),
        products_(context, chunk_, ProductWidth(options)),
        h_(context, rows_, output_),
        c_(context, rows_, hidden_),
        unprojected_(context, options.projection_size ? rows_ : 0, hidden_),
        masks_(context, options.recurrent_dropout > 0 ? rows_ : 0, output_),
        cell_scratch_(context.Private<float>(LstmCell::ScratchSize(options))),
        between_(context.OrScratch(
            t.saved_outputs, DType::kFloat32,
            {std::min<int64_t>(options.num_layers - 1, 2), steps_, batch_, t.y.shape[2]})) {}

  void Run(int available) {
    order_.Sort();
    Parallel(LstmThreads(available, t_, options_), [&](const Team& team) {
      if (t_.lengths) ZeroPadding(team);
      for (int64_t layer = 0; layer < options_.num_layers; ++layer) {
        if (layer > 0) team.Barrier();
        for (const LayerWeights* weights : {&weight_ih_, &weight_hh_, &weight_hr_}) {
          weights->Prepare(team, layer);
        }
        if (weight_ih_.packs() || weight_hh_.packs() || weight_hr_.packs()) team.Barrier();
        ForEachStrand(team, t_, options_, chunk_, [&](const Team& crew, const Strand& strand) {
          StrandPass(*this, crew, strand, layer).Run();
        });
      }
    });
  }

 private:
  // Its buffers are those of the crew's leader. Each row is one sample. But a lone row is mirrored:
  // every member takes it through the cell in buffers of its own, which saves a barrier a step.
  class StrandPass {
   public:
    StrandPass(const ForwardPass& pass, const Team& crew, const Strand& strand, int64_t layer)
        : pass_(pass),
          t_(pass.t_),
          crew_(crew),
          strand_(strand),
          layer_(layer),
          unit_(t_, pass.options_, layer, strand.direction),
          cell_(t_, pass.options_, unit_.index, pass.cell_scratch_[crew.thread()]),
          recurrent_dropout_(RecurrentDropout(t_, pass.options_, unit_.index)),
          streams_(Streams(t_.saved_products)),
          mirrored_(strand.rows == 1 && !pass.options_.projection_size &&
                    unit_.Length(Sample(0)) > 0),
          writes_(!mirrored_ || crew.index() == 0),
          state_crew_(mirrored_ ? crew.Subteam(1) : crew),
          products_(pass.products_[crew.leader()]),
          h_(pass.h_[state_crew_.leader()]),
          c_(pass.c_[state_crew_.leader()]),
          unprojected_(pass.unprojected_[crew.leader()]),
          masks_(pass.masks_[state_crew_.leader()]) {}

    void Run() {
      ForMyRows(strand_.RowsAmong(pass_.batch_),
                [&](int64_t row, int64_t sample) { Begin(row, sample); });
      const int64_t length = unit_.Length(Sample(0));
      const auto step_at = [&](int64_t turn) { return unit_.reversed ? length - 1 - turn : turn; };
      for (Range turns; turns.end < length;) {
        int64_t tokens = 0;
        for (turns.begin = turns.end; turns.end < length; ++turns.end) {
          const int64_t step = step_at(turns.end);
          if (tokens + Rows(step) > pass_.chunk_) break;
          if (writes_) GatherInputs(step, tokens);
          tokens += Rows(step);
        }
        crew_.Barrier();
        const Matrix weight = pass_.weight_ih_[unit_.index];
        pass_.multiply_(crew_,
                        {.left = pass_.inputs_[crew_.leader()].Block({0, tokens}, {0, weight.rows}),
                         .right = weight,
                         .out = products_.Block({0, tokens}, {0, weight.columns}),
                         .as_given = layer_ == 0});
        if (turns.size() > 1) crew_.Barrier();  // A lone step's product is cut like this one.
        for (int64_t turn = turns.begin, token = 0; turn < turns.end; ++turn) {
          const int64_t step = step_at(turn);
          Step(step, products_.Rows(Range{0, Rows(step)} + token));
          token += Rows(step);
        }
      }
    }

   private:
    int64_t Sample(int64_t row) const { return pass_.order_.sample(strand_.rank(row)); }
    int64_t Rows(int64_t step) const { return strand_.RowsAmong(pass_.order_.running(step)); }
    float* Saved(const Tensor& saved, int64_t step, int64_t row) const {
      return pass_.order_.Row(saved, unit_.index, step, strand_.rank(row));
    }
    template <class Body>
    void ForMyRows(int64_t rows, const Body& body) const {
      const Range mine = state_crew_.Share(rows);
      for (int64_t row = mine.begin; row < mine.end; ++row) body(row, Sample(row));
    }

    void GatherInputs(int64_t step, int64_t first_token) const {
      const Matrix inputs = pass_.inputs_[crew_.leader()];
      const Dropout dropout = InputDropout(t_, pass_.options_, layer_);
      ForMyRows(Rows(step), [&](int64_t row, int64_t sample) {
        float* to = inputs.At(first_token + row);
        if (layer_ == 0) {
          CopyFloats({t_.x.pointer(step, sample), t_.x.dtype}, {to, DType::kFloat32},
                     t_.x.shape[2]);
        } else {
          DropRow(dropout, {step, sample}, {0, t_.y.shape[2]},
                  pass_.Output(layer_ - 1, step, strand_.rank(row)), to);
        }
      });
    }

    void Step(int64_t step, const Matrix& products) {
      const Range rows = {0, products.rows};
      const int64_t gates = 4 * pass_.hidden_;
      const bool projects = pass_.options_.projection_size.has_value();
      pass_.multiply_(crew_, {h_.Rows(rows), pass_.weight_hh_[unit_.index],
                              products.Columns({products.columns - gates, products.columns}),
                              products.columns == gates});
      crew_.Barrier();
      ForMyRows(rows.end, [&](int64_t row, int64_t sample) {
        cell_.Forward(products.At(row), c_.At(row), (projects ? unprojected_ : h_).At(row));
        if (t_.saved_products && writes_) {
          SaveRow(cell_.ToSave(products.At(row)), Saved(t_.saved_products, step, row),
                  products.columns, streams_);
        }
        if (!projects) Leave(row, sample, step);
      });
      state_crew_.Barrier();
      if (!projects) return;
      pass_.multiply_(crew_,
                      {unprojected_.Rows(rows), pass_.weight_hr_[unit_.index], h_.Rows(rows)});
      crew_.Barrier();
      ForMyRows(rows.end, [&](int64_t row, int64_t sample) { Leave(row, sample, step); });
      crew_.Barrier();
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

    void Leave(int64_t row, int64_t sample, int64_t step) const {
      if (writes_) WriteState(row, sample, step);
      if (step != unit_.LastStep(sample)) Enter(row, sample, unit_.Next(step));
    }

    void WriteState(int64_t row, int64_t sample, int64_t step) const {
      const bool top = layer_ == pass_.options_.num_layers - 1;
      if (top) {
        CopyFloats({h_.At(row), DType::kFloat32},
                   {t_.y.pointer(step, sample, unit_.column), t_.y.dtype}, h_.columns);
      }
      if (!top || t_.saved_outputs) {
        CopyRow(h_.At(row), pass_.Output(layer_, step, strand_.rank(row)) + unit_.column,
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
    const LstmTensors& t_;
    const Team& crew_;
    Strand strand_;
    int64_t layer_;
    LstmUnit unit_;
    LstmCell cell_;
    Dropout recurrent_dropout_;
    bool streams_, mirrored_, writes_;
    Team state_crew_;  // Those who share h_ and c_.
    Matrix products_, h_, c_, unprojected_, masks_;
  };

  // A layer's float32 output. Inference keeps only the last two layers'.
  float* Output(int64_t layer, int64_t step, int64_t rank) const {
    return order_.Row(between_, t_.saved_outputs ? layer : layer % 2, step, rank);
  }

  void ZeroPadding(const Team& team) const {
    const Range mine = team.Share(batch_);
    for (int64_t sample = mine.begin; sample < mine.end; ++sample) {
      const int64_t length = t_.lengths.at<int64_t>(sample);
      ZeroView(t_.y.Select(1, sample).Slice(0, length, steps_ - length));
      ZeroView(t_.cells.Select(2, sample).Slice(1, length, steps_ - length));
    }
  }

  const LstmTensors& t_;
  const LstmOptions& options_;
  int64_t steps_, batch_, hidden_, output_;
  int64_t chunk_;  // The most tokens in a chunk, and so the most rows in a strand.
  int64_t rows_;
  LengthOrder order_;
  Multiplier multiply_;
  LayerWeights weight_ih_, weight_hh_, weight_hr_;
  PrivateMatrix inputs_, products_, h_, c_, unprojected_, masks_;
  PerThread<float> cell_scratch_;
  Tensor between_;
};

}  // namespace

void LstmKernel(Context& context, const LstmTensors& t, const LstmOptions& options) {
  ForwardPass pass(context, t, options);
  if (!context.planning()) pass.Run(context.threads());
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Lstm, LstmKernel, .any_dtype = "x y", .any_strides = "resets")
#endif
