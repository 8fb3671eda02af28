#include "cuda/recurrent/lstm_layer.h"

#include "cuda/runtime/packs.h"

namespace seqfuse::cuda {
namespace {

View ResetsAsBools(Context& context, const Tensor& resets, const Segments& lengths) {
  if (!resets || resets.dtype == DType::kBool) return resets;
  const View from = resets, to = context.Scratch(DType::kBool, resets.shape);
  const Guard guard("resets");
  ForEachIndex(context, resets.size(), [=] __device__(int64_t index) {
    const int64_t step = index / from.width, sample = index % from.width;
    const double flag = from.dtype == DType::kFloat64   ? *from.At<double>(step, sample)
                        : from.dtype >= DType::kFloat16 ? from.Get(step, sample)
                                                        : double(from.Integer(step, sample));
    // A fault holds an integer, so a fraction shows as -1.
    const bool whole = fabs(flag) < 0x1p62 && flag == floor(flag);
    if (step < lengths[sample].positions.end)
      guard.Allows(whole ? int64_t(flag) : -1, {0, 2}, index);
    *to.At<bool>(step, sample) = flag != 0;
  });
  return to;
}

struct VectorKernel {
  struct Unit {
    View offsets[4], gate_scale, recurrent_scale, cell_scale, cell_shift;
  };
  Unit units[2];
  int64_t hidden, width;
  float* vectors;

  SEQFUSE_DEVICE void operator()(int64_t index) const {
    const Unit& unit = units[index / width];
    const int64_t at = index % width, part = at / hidden;
    const auto scale = [&](const View& given, LstmVector which) {
      return given ? given.Get(at - which * hidden) : 1;
    };
    float value = 0;
    if (part < kGateScale) {
      for (const View& offset : unit.offsets) value += offset.Get(at);
    } else {
      value = part < kRecurrentScale ? scale(unit.gate_scale, kGateScale)
              : part < kCellScale    ? scale(unit.recurrent_scale, kRecurrentScale)
              : part < kCellShift    ? scale(unit.cell_scale, kCellScale)
                                     : unit.cell_shift.Get(at - kCellShift * hidden);
    }
    vectors[index] = value;
  }
};

}  // namespace

LstmLayer::LstmLayer(Context& context, const LstmTensors& t, const LstmOptions& options)
    : steps(t.x.shape[0]),
      batch(t.x.shape[1]),
      hidden(options.state_size),
      output(options.output_size()),
      directions(options.directions()),
      reverse(options.reverse),
      projects(options.projection_size),
      clips_nan(options.lstm_state_clip_nan && options.lstm_state_clip_min),
      norm(options.norm),
      epsilon(static_cast<float>(options.epsilon)),
      clip_low(static_cast<float>(options.lstm_state_clip_min.value_or(-HUGE_VAL))),
      clip_high(static_cast<float>(options.lstm_state_clip_max.value_or(HUGE_VAL))),
      lengths(context, {batch, steps, t.lengths, Entry({}, 0)}, ""),
      resets(ResetsAsBools(context, t.resets, lengths)),
      vectors(context.Shared<float>(directions, vector_width())) {}

void LstmLayer::Select(Queue queue, const LstmTensors& t, const LstmOptions& options,
                       int64_t layer) {
  first_unit = layer * directions;
  VectorKernel kernel = {.hidden = hidden, .width = vector_width(), .vectors = vectors};
  for (int64_t direction = 0; direction < directions; ++direction) {
    const auto of = [&](const TensorList& list) {
      return View(Entry(list, first_unit + direction));
    };
    kernel.units[direction] = {
        {of(t.bias_ih), of(t.bias_hh), of(t.gate_norm_shift), of(t.recurrent_norm_shift)},
        of(t.gate_norm_scale),
        of(t.recurrent_norm_scale),
        of(t.cell_norm_scale),
        of(t.cell_norm_shift)};
    recurrent_dropout[direction] =
        RecurrenceOf(t, options).RecurrentDropout(first_unit + direction);
  }
  ForEachIndex(queue, directions * vector_width(), kernel);
}

void PassTokens(Queue queue, const LstmLayer& layer, const Tensor& from, const Dropout& dropout,
                const Tensor& to) {
  const View source = from, target = to;
  const Segments lengths = layer.lengths;
  ForEachPack(queue, layer.steps * layer.batch, target.width,
              [=] __device__(int64_t token, int64_t column) {
                const int64_t step = token / lengths.count, sample = token % lengths.count;
                Pack pack = Splat(lengths.Poison());
                if (step < lengths[sample].positions.end)
                  pack = source.From(step, 0, 0).Load(sample, column) *
                         DropoutFactors(dropout, {step, sample}, column);
                target.From(step, 0, 0).Store(pack, sample, column);
              });
}

Tensor AsTokens(const Tensor& scratch) {
  Tensor tokens = scratch;
  if (!tokens) return tokens;
  tokens.shape[-2] *= tokens.shape[-3];
  tokens.shape.erase(scratch.ndim() - 3);
  tokens.strides.erase(scratch.ndim() - 3);
  return tokens;
}

Tensor StackWeights(Context& context, const LstmLayer& layer, const TensorList& weights) {
  const Tensor& first = Entry(weights, layer.first_unit);
  if (!first) return {};
  const bool aligned = Max(first.strides[0], first.strides[1]) % Pack::kSize == 0;
  if (layer.directions == 1 && (aligned || layer.steps <= 1)) return first.Unsqueezed(0);
  const Tensor stack =
      PaddedScratch(context, first.dtype, {layer.directions, first.shape[0], first.shape[1]});
  for (int64_t direction = 0; direction < layer.directions; ++direction)
    Copy(context, weights[layer.first_unit + direction], stack.Select(0, direction));
  return stack;
}

}  // namespace seqfuse::cuda
