#include "seqfuse/scan.h"

#include "ops/checks.h"
#include "ops/describe.h"

namespace seqfuse::detail {
namespace {

template <class T>
std::vector<Slot> WithState(std::vector<Slot> slots, std::string_view state, Slot y) {
  slots.insert(
      slots.end(),
      {Input("state", &T::state, kDataOrFloat32, state, kOptional),
       Lengths("lengths", &T::lengths, "batch"),
       Lengths("packed_lengths", &T::packed_lengths, "samples"),
       Input("resets", &T::resets, kFlag, "batch steps", kOptional), std::move(y),
       Output("next_state", &T::next_state, kAccumulator, state, kOptional).InPlace("state")});
  return slots;
}

// `keys` is [batch, steps, groups, state_size].
void CheckHeadsAndBatch(const auto& t, const Tensor& keys, const char* groups, int64_t heads) {
  Require(heads > 0 && keys.shape[2] > 0 && heads % keys.shape[2] == 0, "the ", keys.shape[2], " ",
          groups, " must divide the ", heads, " heads, and there must be one of each");
  if (!t.packed_lengths) return;
  Require(!t.lengths, "lengths and packed_lengths exclude each other");
  Require(keys.shape[0] == 1, "packed_lengths go with a batch of 1, got ", keys.shape[0]);
}

void CheckLengths(const auto& t, int64_t steps) {
  CheckEntries("lengths", t.lengths, {0, steps + 1});
  if (!t.packed_lengths) return;
  CheckEntries("packed_lengths", t.packed_lengths, {0, steps + 1});
  int64_t total = 0;
  for (int64_t i = 0; i < t.packed_lengths.size() && total <= steps; ++i)
    total += IndexAt(t.packed_lengths, i);
  if (total != steps)
    Fail<ErrorCode::kOutOfRange>("packed_lengths must add up to the ", steps, " steps");
}

void CheckSelectiveScan(const SelectiveScanTensors& t, const SelectiveScanOptions& options) {
  const int64_t heads = t.dt.shape[2];
  CheckHeadsAndBatch(t, t.b, "groups", heads);
  Require(t.x.shape[2] % heads == 0, "the ", heads, " heads must divide the ", t.x.shape[2],
          " channels");
  Require(t.a.shape[1] == 1 || t.a.shape[1] == t.b.shape[3],
          "a must have shape [heads, 1] or [heads, ", t.b.shape[3], "], got ", t.a.shape);
  Require(options.dt_min.value_or(-kInfinity) <= options.dt_max.value_or(kInfinity),
          "dt_min must be at most dt_max");
}

}  // namespace

template <>
const Description& Describe<SelectiveScanTensors>() {
  using T = SelectiveScanTensors;
  using Options = SelectiveScanOptions;
  static const Description description = Build<SelectiveScan>({
      .name = "selective_scan",
      .slots = WithState<T>({Input("x", &T::x, kData, "batch steps channels", kCpuOnly),
                             Input("dt", &T::dt, kDataOrFloat32, "batch steps heads"),
                             Input("a", &T::a, kDataOrFloat32, "heads rates", kLearned),
                             Input("b", &T::b, kData, "batch steps groups state_size"),
                             Input("c", &T::c, kData, "batch steps groups state_size"),
                             Bias("d", &T::d, "heads"), Bias("dt_bias", &T::dt_bias, "heads"),
                             Input("z", &T::z, kData, "batch steps channels", kOptional)},
                            "samples|batch state_size channels",
                            Output("y", &T::y, kData, "batch steps channels")),
      .options = {Field("softplus", &Options::softplus),
                  Field("dt_min", &Options::dt_min, -kInfinity, kInfinity),
                  Field("dt_max", &Options::dt_max, -kInfinity, kInfinity)},
      .check = CheckSelectiveScan,
      .check_data = [](const T& t, const Options&) { CheckLengths(t, t.x.shape[1]); },
  });
  return description;
}

template <>
const Description& Describe<GatedDeltaRuleTensors>() {
  using T = GatedDeltaRuleTensors;
  using Options = GatedDeltaRuleOptions;
  static const Description description = Build<GatedDeltaRule>({
      .name = "gated_delta_rule",
      .slots = WithState<T>(
          {Input("query", &T::query, kData, "batch steps key_heads state_size", kCpuOnly),
           Input("key", &T::key, kData, "batch steps key_heads state_size"),
           Input("value", &T::value, kData, "batch steps heads width"),
           Input("g", &T::g, kDataOrFloat32, "batch steps heads"),
           Input("beta", &T::beta, kDataOrFloat32, "batch steps heads")},
          "samples|batch heads state_size width",
          Output("y", &T::y, kData, "batch steps heads width")),
      .options = {Field("scale", &Options::scale, -kMaxFloat, kMaxFloat),
                  Field("normalize", &Options::normalize), Epsilon(&Options::epsilon)},
      .check = [](const T& t,
                  const Options&) { CheckHeadsAndBatch(t, t.key, "key heads", t.g.shape[2]); },
      .check_data = [](const T& t, const Options&) { CheckLengths(t, t.key.shape[1]); },
  });
  return description;
}

template <>
const Description& Describe<Backward<SelectiveScanTensors>>() {
  static const Description description = BuildBackward<SelectiveScanBackward>();
  return description;
}

template <>
const Description& Describe<Backward<GatedDeltaRuleTensors>>() {
  static const Description description = BuildBackward<GatedDeltaRuleBackward>();
  return description;
}

}  // namespace seqfuse::detail
