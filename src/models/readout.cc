#include "models/readout.h"

#include "models/pooling.h"

namespace seqfuse::models {
namespace {

// Enough rows for the products to run at full speed, and few enough to stay in the last cache.
constexpr int64_t kPieceTokens = 2048;

bool TakesOneRow(Pooling mode) {
  return mode == Pooling::kCls || mode == Pooling::kPooler || mode == Pooling::kLastToken;
}

Range TokensOf(const Tokens& tokens, int64_t sample) {
  return {tokens.offsets[sample], tokens.offsets[sample + 1]};
}

// Those of a sample's tokens that a mode reads. There are none if the sample is all prompt.
Range RowsRead(const Readout& readout, Pooling mode, const Tokens& tokens, int64_t sample,
               int64_t prompt_tokens) {
  const Range own = TokensOf(tokens, sample);
  Range rows = {own.begin + std::min(prompt_tokens, own.size()), own.end};
  if (!TakesOneRow(mode)) return rows;
  if (mode != Pooling::kLastToken) return own.From(rows.empty() ? own.begin : rows.begin, 1);
  while (rows.size() > 1 && tokens.ids[rows.end - 1] == readout.padding_id) --rows.end;
  return {std::max(rows.begin, rows.end - 1), rows.end};
}

Array Pooled(const Readout& readout, const Transformer& model, const Handle& handle,
             const Tokens& tokens, int64_t prompt_tokens) {
  const int64_t width = model.hidden_size(), count = std::ssize(readout.modes);
  const auto each_mode = [&](FunctionRef<void(int64_t sample, int64_t mode, Range rows)> body) {
    for (int64_t sample = 0; sample < tokens.samples(); ++sample) {
      for (int64_t mode = 0; mode < count; ++mode) {
        const Range rows = RowsRead(readout, readout.modes[mode], tokens, sample, prompt_tokens);
        if (!rows.empty()) body(sample, mode, rows);
      }
    }
  };
  // If each mode takes one row, the last layer computes no other.
  std::vector<int64_t> chosen;
  const bool chooses = std::ranges::all_of(readout.modes, TakesOneRow);
  if (chooses) each_mode([&](int64_t, int64_t, Range rows) { chosen.push_back(rows.begin); });
  const Array states(DType::kFloat32, {chooses ? std::ssize(chosen) : tokens.size(), width});
  if (states.size() > 0) {
    const Tensor rows = chooses ? Tensor(chosen.data(), {std::ssize(chosen)}) : Tensor();
    Encode(model, handle, tokens, {.rows = rows, .y = states});
  }

  const Array pooled(DType::kFloat32, {tokens.samples(), count * width});
  std::fill_n(pooled.pointer<float>(), pooled.size(), 0);
  int64_t taken = 0;
  each_mode([&](int64_t sample, int64_t mode, Range rows) {
    Pool(readout.modes[mode], states.pointer<float>(chooses ? taken++ : rows.begin),
         std::span(tokens.places).subspan(rows.begin, rows.size()),
         tokens.places[tokens.offsets[sample]],
         std::span(pooled.pointer<float>(sample, mode * width), width));
  });
  return pooled;
}

Array States(const Transformer& model, const Handle& handle, const Tokens& tokens) {
  const Array states(DType::kFloat32, {tokens.size(), model.hidden_size()});
  Encode(model, handle, tokens, {.y = states});
  return states;
}

}  // namespace

int64_t Readout::PromptTokens(const TokenBatch& batch) const {
  const int64_t given = batch.prompt_tokens.value_or(0);
  Require(given >= 0, "prompt_tokens must be at least 0, got ", given);
  Require(batch.prompt_tokens || pools_prompt, "this model leaves the prompt out of its pooling; ",
          "give prompt_tokens, which is 0 if there is no prompt");
  return pools_prompt ? 0 : given;
}

void Readout::operator()(const Transformer& model, const Handle& handle, const Tokens& tokens,
                         int64_t prompt_tokens,
                         FunctionRef<void(int64_t, std::span<float>)> deliver) const {
  for (Range samples; samples.end < tokens.samples();) {
    samples = {samples.end, samples.end + 1};
    while (samples.end < tokens.samples() &&
           tokens.offsets[samples.end + 1] - tokens.offsets[samples.begin] <= kPieceTokens) {
      ++samples.end;
    }
    const Tokens piece(tokens, samples);
    const Array y =
        head(handle, modes.empty() ? States(model, handle, piece)
                                   : Pooled(*this, model, handle, piece, prompt_tokens));
    for (int64_t i = 0; i < y.shape[0]; ++i) {
      if (!modes.empty() && TokensOf(piece, i).empty()) continue;
      deliver(modes.empty() ? piece.places[i] : samples.begin + i,
              std::span(y.pointer<float>(i), y.shape[1]));
    }
    if (handle.poll != nullptr) handle.poll(handle.poll_state);
  }
}

float* DenseOutput(const Tensor& y, const Shape& shape) {
  const Tensor dense(nullptr, DType::kFloat32, shape);
  Require(y.dtype == dense.dtype && y.shape == shape && y.device == Device{} && !y.format.packed(),
          "y must be ", dense, " on the cpu, got ", y, " on ", y.device);
  for (int axis = 0; axis < y.ndim() && y.size() > 0; ++axis) {
    Require(shape[axis] == 1 || y.strides[axis] == dense.strides[axis],
            "y must be dense and row-major, got strides ", y.strides);
  }
  Require(!y.read_only && !y.accumulate, "y must be memory to overwrite");
  Require(y.data != nullptr || y.size() == 0, "y has no data");
  return y.pointer<float>();
}

}  // namespace seqfuse::models
