#include "seqfuse/lstm.h"

#include "ops/checks.h"
#include "ops/describe.h"
#include "ops/lstm/geometry.h"

namespace seqfuse::detail {
namespace {

using T = LstmTensors;
using Options = LstmOptions;

void BindOptions(const Options& options, Extents& extents) {
  extents.Set("hidden", options.state_size);
  extents.Set("gates", 4 * options.state_size);
  extents.Set("output", options.output_size());
  extents.Set("outputs", options.directions() * options.output_size());
  extents.Set("layers", options.num_layers);
  extents.Set("units", options.num_layers * options.directions());
  extents.Set("products", options.low_memory ? 0 : CellShapeOf(options).product_width());
}

void CheckOptions(const Options& options) {
  Require(options.output_size() <= options.state_size,
          "projection_size must be at most state_size ", options.state_size, ", got ",
          options.output_size());
  Require(!options.reverse || !options.bidirectional, "reverse excludes bidirectional");
  const std::optional<double>& low = options.lstm_state_clip_min;
  const std::optional<double>& high = options.lstm_state_clip_max;
  Require(low.has_value() == high.has_value(),
          "lstm_state_clip_min and lstm_state_clip_max go together");
  Require(low <= high, "lstm_state_clip_min must be at most lstm_state_clip_max");
}

void CheckLayers(const T& t, const Options& options) {
  CheckOptions(options);
  CheckSeed(t.seed, options.training && ((options.p > 0 && options.num_layers > 1) ||
                                         options.recurrent_dropout > 0));
  for (int64_t unit = 0; unit < std::ssize(t.weight_ih); ++unit) {
    const int64_t input =
        unit < options.directions() ? t.x.shape[-1] : options.directions() * options.output_size();
    Require(t.weight_ih[unit].shape[1] == input, "weight_ih[", unit, "] must have shape ",
            Shape{4 * options.state_size, input}, " to go with ",
            unit < options.directions() ? "x" : "the layer below", ", got ",
            t.weight_ih[unit].shape);
    Require(bool(Entry(t.weight_hr, unit)) == options.projection_size.has_value(),
            "weight_hr and projection_size go together");
  }
  const auto unless = [](bool used, TensorList scale, TensorList shift, const char* name) {
    Require(used || (scale.empty() && shift.empty()), "this kind of norm takes no ", name,
            "_norm_scale or ", name, "_norm_shift");
  };
  unless(options.norm != LstmNorm::kNone, t.gate_norm_scale, t.gate_norm_shift, "gate");
  unless(options.norm != LstmNorm::kNone, t.cell_norm_scale, t.cell_norm_shift, "cell");
  unless(options.norm == LstmNorm::kEachProduct, t.recurrent_norm_scale, t.recurrent_norm_shift,
         "recurrent");
}

void CheckData(const T& t, const Options&) {
  const int64_t steps = t.x.ndim() == 3 ? t.x.shape[0] : 1;
  CheckEntries("lengths", t.lengths, {0, steps + 1});
  if (t.resets.dtype == DType::kBool) return;
  WithElementType(t.resets.dtype, [&]<class Flag>(Flag) {
    for (int64_t sample = 0; sample < t.x.shape[-2]; ++sample) {
      const int64_t length = t.lengths ? IndexAt(t.lengths, sample) : steps;
      for (int64_t step = 0; step < length; ++step) {
        const auto flag = Convert<double>(t.resets.at<Flag>(step, sample));
        if (flag == 0 || flag == 1) continue;
        Fail<ErrorCode::kOutOfRange>("resets must be 0 or 1, got ", flag, " at position ",
                                     Shape{step, sample});
      }
    }
  });
}

std::vector<Slot> Slots() {
  return {
      Input("x", &T::x, kData, "steps? batch input"),
      Input("hx", &T::hx, kDataOrFloat32, "units? batch output", kOptional),
      Input("cx", &T::cx, kDataOrFloat32, "units? batch hidden", kOptional),
      Input("weight_ih", &T::weight_ih, kData, "units: gates _", kWeight),
      Input("weight_hh", &T::weight_hh, kData, "units: gates output", kWeight),
      Input("weight_hr", &T::weight_hr, kData, "units: output hidden", kWeight | kOptional),
      Bias("bias_ih", &T::bias_ih, "units: gates"),
      Bias("bias_hh", &T::bias_hh, "units: gates"),
      NormParameter("gate_norm_scale", &T::gate_norm_scale, "units: gates"),
      NormParameter("gate_norm_shift", &T::gate_norm_shift, "units: gates"),
      NormParameter("recurrent_norm_scale", &T::recurrent_norm_scale, "units: gates"),
      NormParameter("recurrent_norm_shift", &T::recurrent_norm_shift, "units: gates"),
      NormParameter("cell_norm_scale", &T::cell_norm_scale, "units: hidden"),
      NormParameter("cell_norm_shift", &T::cell_norm_shift, "units: hidden"),
      Lengths("lengths", &T::lengths, "batch"),
      Input("resets", &T::resets, kFlag, "steps batch", kOptional),
      Seed(&T::seed),
      Output("y", &T::y, kData, "steps? batch outputs"),
      Output("hy", &T::hy, kDataOrFloat32, "units? batch output", kOptional)
          .Like("hx")
          .InPlace("hx"),
      Output("cy", &T::cy, kDataOrFloat32, "units? batch hidden", kOptional)
          .Like("cx")
          .InPlace("cx"),
      Output("cells", &T::cells, kDataOrFloat32, "units steps batch hidden", kOptional).Like("cx"),
      Saved("saved_products", &T::saved_products, kAccumulator, "units steps batch products"),
      Saved("saved_cells", &T::saved_cells, kAccumulator, "units steps batch hidden"),
      Saved("saved_outputs", &T::saved_outputs, kAccumulator, "layers steps batch outputs"),
  };
}

}  // namespace

template <>
const Description& Describe<T>() {
  static const Description description = Build<Lstm>({
      .name = "lstm",
      .slots = Slots(),
      .options =
          {Field("state_size", &Options::state_size, 1, kMaxCount),
           Field("num_layers", &Options::num_layers, 1, Dropout::kMaxLayers / 2.0),
           Field("bidirectional", &Options::bidirectional), Field("reverse", &Options::reverse),
           Field("projection_size", &Options::projection_size, 1, kMaxCount),
           Field("p", &Options::p), Field("recurrent_dropout", &Options::recurrent_dropout),
           Training(&Options::training),
           Field("lstm_state_clip_min", &Options::lstm_state_clip_min, -kInfinity, kInfinity),
           Field("lstm_state_clip_max", &Options::lstm_state_clip_max, -kInfinity, kInfinity),
           Field("lstm_state_clip_nan", &Options::lstm_state_clip_nan),
           Choice("norm", &Options::norm, {"none", "each_product", "summed_gates"}),
           Epsilon(&Options::epsilon), Field("low_memory", &Options::low_memory)},
      .bind_options = BindOptions,
      .check = CheckLayers,
      .check_data = CheckData,
      .gpu_kernels = {{"lstm"}, {"persistent_lstm", GpuVariant::kPersistent}},
  });
  return description;
}

template <>
const Description& Describe<Backward<T>>() {
  static const Description description = BuildBackward<LstmBackward>();
  return description;
}

}  // namespace seqfuse::detail
