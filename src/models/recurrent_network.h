// What a RecurrentModel holds, and the operator that runs it.
#pragma once

#include <vector>

#include "seqfuse/gru.h"
#include "seqfuse/lstm.h"
#include "seqfuse/models.h"

namespace seqfuse::models {

// The options of seqfuse.torch's modules that change the answer and that no weight shows.
struct RecordedOptions {
  bool reverse = false;
  bool reset_before = false;
  bool cell_clip_nan = false;
  std::optional<double> cell_min, cell_max;
};

struct RecurrentNetwork {
  RecurrentNetwork(const std::filesystem::path& file, const RecurrentModelOptions& options);

  // Calls body(std::type_identity<the operator>, its tensors, its options).
  template <class Body>
  void WithOperator(const SequenceBatch& batch, const Body& body) const {
    const auto call = [&]<class Op>(std::type_identity<Op> op, typename Op::Tensors t,
                                    typename Op::Options options) {
      t.x = batch.x, t.lengths = batch.lengths, t.hx = batch.hx, t.y = batch.y, t.hy = batch.hy;
      t.weight_ih = weight_ih, t.weight_hh = weight_hh, t.bias_ih = bias_ih, t.bias_hh = bias_hh;
      options.state_size = sizes.hidden_size;
      options.num_layers = sizes.num_layers;
      options.bidirectional = sizes.directions == 2;
      options.reverse = recorded.reverse;
      body(op, t, options);
    };
    if (sizes.kind == RecurrentKind::kGru)
      return call(std::type_identity<Gru>(), {}, {.reset_before = recorded.reset_before});
    if (sizes.kind == RecurrentKind::kRnn)
      return call(std::type_identity<Rnn>(), {}, {.nonlinearity = nonlinearity});
    call(std::type_identity<Lstm>(), {.cx = batch.cx, .weight_hr = weight_hr, .cy = batch.cy},
         {.projection_size = weight_hr.empty() ? std::nullopt : std::optional(sizes.h_size),
          .lstm_state_clip_min = recorded.cell_min,
          .lstm_state_clip_max = recorded.cell_max,
          .lstm_state_clip_nan = recorded.cell_clip_nan});
  }

  RecurrentSizes sizes = {};
  Nonlinearity nonlinearity;
  RecordedOptions recorded;
  std::vector<Array> weight_ih, weight_hh, weight_hr, bias_ih, bias_hh;  // By unit.
};

// "lstm", "gru" or "rnn".
const char* NameOf(RecurrentKind kind);
// "tanh" or "relu". Any other name is an error.
Nonlinearity NonlinearityNamed(std::string_view name);

}  // namespace seqfuse::models
