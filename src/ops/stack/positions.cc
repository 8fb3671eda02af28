#include "ops/stack/positions.h"

#include <numeric>

#include "ops/describe.h"
#include "platform/team.h"
#include "seqfuse/embedding.h"

namespace seqfuse::detail {
namespace {

// y[b, h, t, k] = table[h, positions[b, t], k], or 0 past the table's end.
struct BiasLookupTensors {
  Tensor table, positions, y;
};
using BiasLookup = Operator<BiasLookupTensors, NoOptions>;

void LookUpBias(Context& context, const BiasLookupTensors& t, const NoOptions&) {
  if (context.planning()) return;
  const int64_t tokens = t.y.shape[2], keys = std::min(t.y.shape[3], t.table.shape[2]);
  Parallel(ThreadsFor(context.threads(), 0.5 * double(t.y.size())), [&](const Team& team) {
    const Range mine = team.Share(t.positions.size());
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      const int64_t position = t.positions.at<int64_t>(row / tokens, row % tokens);
      const Tensor y = t.y.Select(0, row / tokens).Select(1, row % tokens);
      CopyView(t.table.Select(1, position).Slice(1, 0, keys), y.Slice(1, 0, keys));
      ZeroView(y.Slice(1, keys, y.shape[1] - keys));
    }
  });
}

}  // namespace

template <>
const Description& Describe<BiasLookupTensors>() {
  using T = BiasLookupTensors;
  static const Description description = Build<BiasLookup>({
      .name = "bias_lookup",
      .slots = {Input("position_bias", &T::table, kData, "heads positions positions"),
                Input("positions", &T::positions, kInt64, "batch tokens"),
                Output("y", &T::y, kData, "batch heads tokens capacity")},
      .implementations = OnEveryCpuBackend<BiasLookup>(LookUpBias),
  });
  return description;
}

Tensor Positions::RotaryRows(std::string_view name, const Tensor& table, const void* identity) {
  Tensor& rows = Recall(table, identity).rows;
  if (rows) return rows;
  const Tensor& positions = Within(name, table.shape[0]);
  rows = context_.Scratch(table.dtype, {t_.x.shape[0], t_.x.shape[1], table.shape[1]});
  Require(IsFloat(table.dtype) && !table.format.packed(), name, " must be a table of floats, got ",
          table);
  context_.Run<Embedding>({positions, table, rows});
  return rows;
}

Tensor Positions::BiasRows(const Tensor& table, const void* identity) {
  Tensor& rows = Recall(table, identity).rows;
  if (rows) return rows;
  const Tensor& positions = Within("position_bias", table.shape[1]);
  rows = context_.Scratch(table.dtype,
                          {t_.x.shape[0], table.shape[0], t_.x.shape[1], t_.cache.shape[2]});
  context_.Run<BiasLookup>({table, positions, rows});
  return rows;
}

Positions::Lookup& Positions::Recall(const Tensor& table, const void* identity) {
  const auto known = std::ranges::find_if(recent_, [&](const Lookup& lookup) {
    return lookup.identity == identity && lookup.table.dtype == table.dtype &&
           lookup.table.shape == table.shape && lookup.table.strides == table.strides;
  });
  if (known != recent_.end()) return *known;
  return recent_[lookups_++ % recent_.size()] = {identity, table};
}

const Tensor& Positions::Within(std::string_view name, int64_t span) {
  if (!positions_) {
    const Sequences tokens = t_.Tokens();
    positions_ = context_.Scratch(DType::kInt64, {tokens.batch, tokens.positions});
    if (context_.planning()) return positions_;
    std::fill_n(positions_.pointer<int64_t>(), positions_.size(), 0);
    end_ = positions_.size() > 0 ? 1 : 0;
    for (int64_t sample = 0; sample < tokens.count(); ++sample) {
      const auto [batch, run] = tokens[sample];
      const int64_t cached = t_.cache ? IndexAt(t_.cache_lengths, sample) : 0;
      std::iota(positions_.pointer<int64_t>(batch, run.begin),
                positions_.pointer<int64_t>(batch, run.end), cached);
      if (!run.empty()) end_ = std::max(end_, cached + run.size());
    }
  }
  if (end_ > span) {
    Fail<ErrorCode::kOutOfRange>(name, " spans ", span, " positions, but a sample needs ", end_);
  }
  return positions_;
}

}  // namespace seqfuse::detail
