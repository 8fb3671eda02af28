#include "models/tokens.h"

#include "base/copy.h"
#include "ops/checks.h"

namespace seqfuse::models {
namespace {

// Empty if it is left out.
template <class Value>
std::vector<Value> Flattened(const char* name, const Tensor& tensor, const Shape& shape) {
  if (!tensor) return {};
  Require(tensor.device == Device{} && !tensor.format.packed(), name, " must be on the cpu");
  Require(tensor.shape == shape, name, " must have shape ", shape, ", got ", tensor.shape);
  Require(std::is_floating_point_v<Value> || tensor.dtype == DType::kInt32 ||
              tensor.dtype == DType::kInt64,
          name, " must be int32 or int64, got ", tensor.dtype);
  Require(tensor.data != nullptr || tensor.size() == 0, name, " has no data");
  std::vector<Value> values(tensor.size());
  CopyView(tensor, Tensor(values.data(), shape));
  return values;
}

}  // namespace

int64_t SampleCount(const TokenBatch& batch) {
  if (batch.token_offsets) return std::max<int64_t>(batch.token_offsets.size() - 1, 0);
  if (batch.input_ids.ndim() == 2) return batch.input_ids.shape[0];
  return batch.input_ids.size() == 0 ? 0 : 1;  // An empty list is an empty batch.
}

Tokens::Tokens(const TextEncoder& model, const TokenBatch& batch) {
  const Shape& shape = batch.input_ids.shape;
  Require(batch.input_ids && (shape.size() == 1 || shape.size() == 2),
          "input_ids must be [samples, tokens] or [tokens], got ", batch.input_ids);
  Require(!batch.token_offsets || shape.size() == 1,
          "with token_offsets, input_ids must be [tokens], got ", shape);
  const int64_t count = SampleCount(batch);
  const auto all_ids = Flattened<int64_t>("input_ids", batch.input_ids, shape);
  const auto all_types = Flattened<int64_t>("token_type_ids", batch.token_type_ids, shape);
  const auto mask = Flattened<double>("attention_mask", batch.attention_mask, shape);
  const auto starts = Flattened<int64_t>("token_offsets", batch.token_offsets, {count + 1});
  detail::CheckSequenceData("token", {1, shape[-1], {}, batch.token_offsets});

  for (int64_t sample = 0; sample < count; ++sample) {
    const Range given = starts.empty() ? Range{0, shape[-1]} + sample * shape[-1]
                                       : Range{starts[sample], starts[sample + 1]};
    int64_t counted = 0;  // The tokens so far that take up a position, masked or not.
    for (int64_t place = given.begin; place < given.end; ++place) {
      const auto check = [&](const char* name, int64_t value, const Array& table) {
        if (!table || Range{0, table.shape[0]}.contains(value)) return value;
        Fail<ErrorCode::kOutOfRange>(name, " must be from 0 to ", table.shape[0] - 1, ", got ",
                                     value, " at token ", place - given.begin, " of sample ",
                                     sample);
      };
      const bool counts = all_ids[place] != model.padding_id;
      counted += counts ? 1 : 0;
      if (!mask.empty() && mask[place] != 1) {
        if (mask[place] == 0) continue;
        Fail<ErrorCode::kOutOfRange>("attention_mask must be 0 or 1, got ", mask[place]);
      }
      const bool is_first = size() == offsets.back();
      const int64_t span = is_first ? 1 : place - places[offsets.back()] + 1;
      if (counted > model.max_positions || (model.bias_by_distance && span > model.max_positions)) {
        Fail<ErrorCode::kOutOfRange>("sample ", sample, " goes past the model's ",
                                     model.max_positions, " positions");
      }
      has_holes |= !is_first && places.back() != place - 1;
      places.push_back(place);
      ids.push_back(check("input_ids", all_ids[place], model.words));
      types.push_back(
          check("token_type_ids", all_types.empty() ? 0 : all_types[place], model.token_types));
      positions.push_back(model.padding_id.value_or(-1) + (counts ? counted : 0));
    }
    longest = std::max(longest, size() - offsets.back());
    offsets.push_back(size());
  }
}

}  // namespace seqfuse::models
