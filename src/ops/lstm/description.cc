#include "ops/lstm/geometry.h"
#include "ops/recurrent/describe.h"

namespace seqfuse::detail {
namespace {

using Options = LstmOptions;

void CheckLstm(const LstmTensors& t, const Options& options) {
  Require(options.output_size() <= options.state_size,
          "projection_size must be at most state_size ", options.state_size, ", got ",
          options.output_size());
  const std::optional<double>& low = options.lstm_state_clip_min;
  const std::optional<double>& high = options.lstm_state_clip_max;
  Require(low.has_value() == high.has_value(),
          "lstm_state_clip_min and lstm_state_clip_max go together");
  Require(low <= high, "lstm_state_clip_min must be at most lstm_state_clip_max");
  CheckRecurrent<Lstm>(t, options);
  for (int64_t unit = 0; unit < std::ssize(t.weight_ih); ++unit) {
    Require(bool(Entry(t.weight_hr, unit)) == options.projection_size.has_value(),
            "weight_hr and projection_size go together");
  }
}

}  // namespace

template <>
const Description& Describe<LstmTensors>() {
  static const Description description = BuildRecurrent<Lstm>(
      "lstm",
      RecurrentOptions<Options>(
          {Field("projection_size", &Options::projection_size, 1, kMaxCount)},
          {Field("lstm_state_clip_min", &Options::lstm_state_clip_min, -kInfinity, kInfinity),
           Field("lstm_state_clip_max", &Options::lstm_state_clip_max, -kInfinity, kInfinity),
           Field("lstm_state_clip_nan", &Options::lstm_state_clip_nan)}),
      CheckLstm, {{"lstm"}, {"persistent_lstm", GpuVariant::kPersistent}});
  return description;
}

template <>
const Description& Describe<Backward<LstmTensors>>() {
  static const Description description = BuildBackward<LstmBackward>();
  return description;
}

}  // namespace seqfuse::detail
