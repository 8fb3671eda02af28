#include "ops/recurrent/describe.h"

#include "ops/checks.h"

namespace seqfuse::detail {
namespace {

void CheckPackedLengths(const Tensor& lengths, int64_t tokens, Packing packing) {
  CheckEntries("packed_lengths", lengths, {0, tokens + 1});
  int64_t total = 0;
  for (int64_t sample = 0; sample < lengths.size() && total <= tokens; ++sample) {
    const int64_t length = IndexAt(lengths, sample);
    if (packing == Packing::kByStep && sample > 0 && length > IndexAt(lengths, sample - 1)) {
      Fail<ErrorCode::kOutOfRange>("packed_lengths must not rise when packing is by step, got ",
                                   length, " at position [", sample, "]");
    }
    total += length;
  }
  if (total == tokens) return;
  Fail<ErrorCode::kOutOfRange>("packed_lengths must add up to the ", tokens, " tokens of x, got ",
                               total > tokens ? "at least " : "", total);
}

}  // namespace

void RecurrentLayers::Bind(Extents& extents) const {
  extents.Set("hidden", hidden);
  extents.Set("gates", cell.gates());
  extents.Set("output", cell.h_size);
  extents.Set("outputs", directions * cell.h_size);
  extents.Set("layers", layers);
  extents.Set("units", layers * directions);
  extents.Set("products", cell.saved_width);
}

void RecurrentLayers::Check(const RecurrentTensors& t) const {
  Require(!reverse || directions == 1, "reverse excludes bidirectional");
  CheckSeed(t.seed, drops);
  if (t.packed_lengths) {
    Require(!t.lengths, "lengths and packed_lengths exclude each other");
    Require(t.x.ndim() == 2 || t.x.shape[0] == 1,
            "with packed_lengths, x must have shape [1, tokens, input], got ", t.x.shape);
  }
  for (int64_t unit = 0; unit < std::ssize(t.weight_ih); ++unit) {
    const int64_t input = unit < directions ? t.x.shape[-1] : directions * cell.h_size;
    Require(t.weight_ih[unit].shape[1] == input, "weight_ih[", unit, "] must have shape ",
            Shape{cell.gates(), input}, " to go with ", unit < directions ? "x" : "the layer below",
            ", got ", t.weight_ih[unit].shape);
  }
  const auto unless = [](bool used, const TensorList& scale, const TensorList& shift,
                         const char* name) {
    Require(used || (scale.empty() && shift.empty()), "this kind of norm takes no ", name,
            "_norm_scale or ", name, "_norm_shift");
  };
  unless(cell.normed, t.gate_norm_scale, t.gate_norm_shift, "gate");
  unless(cell.normed, t.cell_norm_scale, t.cell_norm_shift, "cell");
  unless(norm == RecurrentNorm::kEachProduct, t.recurrent_norm_scale, t.recurrent_norm_shift,
         "recurrent");
}

void CheckSequencesAndResets(const Tensor& x, const Tensor& lengths, const Tensor& packed_lengths,
                             Packing packing, const Tensor& resets) {
  const int64_t steps = x.ndim() == 3 ? x.shape[0] : 1;
  if (packed_lengths) CheckPackedLengths(packed_lengths, x.shape[-2], packing);
  CheckEntries("lengths", lengths, {0, steps + 1});
  if (resets.dtype == DType::kBool) return;
  WithElementType(resets.dtype, [&]<class Flag>(Flag) {
    for (int64_t sample = 0; sample < x.shape[-2]; ++sample) {
      const int64_t length = lengths ? IndexAt(lengths, sample) : steps;
      for (int64_t step = 0; step < length; ++step) {
        const auto flag = Convert<double>(resets.at<Flag>(step, sample));
        if (flag == 0 || flag == 1) continue;
        Fail<ErrorCode::kOutOfRange>("resets must be 0 or 1, got ", flag, " at position ",
                                     Shape{step, sample});
      }
    }
  });
}

}  // namespace seqfuse::detail
