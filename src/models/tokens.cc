#include "models/tokens.h"

#include <cstring>

#include "ops/checks.h"

namespace seqfuse::models {
namespace {

Tensor ViewOf(const std::vector<int64_t>& list) { return {list.data(), {std::ssize(list)}}; }

// Closing a hole would bring tokens nearer to each other. This keeps each sample's holes as hidden
// keys, and pads its end.
void EncodeWithHoles(const Transformer& model, const Handle& handle, const Tokens& tokens,
                     TransformerStep step) {
  int64_t span = 0;
  for (int64_t sample = 0; sample < tokens.samples(); ++sample) {
    const Range own = {tokens.offsets[sample], tokens.offsets[sample + 1]};
    if (!own.empty())
      span = std::max(span, tokens.places[own.end - 1] - tokens.places[own.begin] + 1);
  }
  std::vector<int64_t> spots;  // Each token's index in the padded batch.
  for (int64_t sample = 0; sample < tokens.samples(); ++sample) {
    for (int64_t first = tokens.offsets[sample], i = first; i < tokens.offsets[sample + 1]; ++i)
      spots.push_back(sample * span + tokens.places[i] - tokens.places[first]);
  }
  const auto padded = [&]<class Value>(Value fill, const auto& value_of) {
    Array all(kDTypeOf<Value>, {tokens.samples(), span});
    std::fill_n(all.pointer<Value>(), all.size(), fill);
    for (int64_t i = 0; i < tokens.size(); ++i) all.pointer<Value>()[spots[i]] = value_of(i);
    return all;
  };
  const Array ids = padded(int64_t{0}, [&](int64_t i) { return tokens.ids[i]; });
  const Array types = padded(int64_t{0}, [&](int64_t i) { return tokens.types[i]; });
  const Array positions = padded(int64_t{0}, [&](int64_t i) { return tokens.positions[i]; });
  const Array hidden = padded(true, [](int64_t) { return false; });
  std::vector<int64_t> rows(step.rows ? step.rows.size() : 0);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = spots.at(step.rows.at<int64_t>(i));

  step.ids = ids, step.token_types = types, step.positions = positions, step.hide_keys = hidden;
  step.rows = ViewOf(step.rows ? rows : spots);
  model(handle, step);
}

}  // namespace

int64_t SampleCount(const TokenBatch& batch) {
  if (batch.token_offsets) return std::max<int64_t>(batch.token_offsets.size() - 1, 0);
  if (batch.input_ids.ndim() == 2) return batch.input_ids.shape[0];
  return batch.input_ids.size() == 0 ? 0 : 1;  // An empty list is an empty batch.
}

Tokens::Tokens(const Transformer& model, const TokenBatch& batch) {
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
      const auto check = [&](const char* name, int64_t value, int64_t table_size) {
        if (table_size == 0 || Range{0, table_size}.contains(value)) return value;
        Fail<ErrorCode::kOutOfRange>(name, " must be from 0 to ", table_size - 1, ", got ", value,
                                     " at token ", place - given.begin, " of sample ", sample);
      };
      const bool counts = all_ids[place] != model.padding_id();
      counted += counts ? 1 : 0;
      if (!mask.empty() && mask[place] != 1) {
        if (mask[place] == 0) continue;
        Fail<ErrorCode::kOutOfRange>("attention_mask must be 0 or 1, got ", mask[place]);
      }
      const bool is_first = size() == offsets.back();
      const int64_t span = is_first ? 1 : place - places[offsets.back()] + 1;
      if (counted > model.max_positions() ||
          (model.has_relative_bias() && span > model.max_positions())) {
        Fail<ErrorCode::kOutOfRange>("sample ", sample, " goes past the model's ",
                                     model.max_positions(), " positions");
      }
      has_holes |= !is_first && places.back() != place - 1;
      places.push_back(place);
      ids.push_back(check("input_ids", all_ids[place], model.vocabulary_size()));
      types.push_back(check("token_type_ids", all_types.empty() ? 0 : all_types[place],
                            model.token_type_count()));
      positions.push_back(model.padding_id().value_or(-1) + (counts ? counted : 0));
    }
    longest = std::max(longest, size() - offsets.back());
    offsets.push_back(size());
  }
}

Tokens::Tokens(const Tokens& all, Range samples) : has_holes(all.has_holes) {
  const int64_t first = all.offsets[samples.begin], last = all.offsets[samples.end];
  for (const auto list : {&Tokens::places, &Tokens::ids, &Tokens::types, &Tokens::positions})
    (this->*list).assign((all.*list).begin() + first, (all.*list).begin() + last);
  for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
    offsets.push_back(all.offsets[sample + 1] - first);
    longest = std::max(longest, all.offsets[sample + 1] - all.offsets[sample]);
  }
}

void Encode(const Transformer& model, const Handle& handle, const Tokens& tokens,
            TransformerStep step) {
  if (tokens.size() == 0) return;
  if (tokens.has_holes && model.measures_distances())
    return EncodeWithHoles(model, handle, tokens, step);
  step.ids = ViewOf(tokens.ids);
  step.token_types = ViewOf(tokens.types);
  step.positions = ViewOf(tokens.positions);
  if (tokens.samples() > 1) step.token_offsets = ViewOf(tokens.offsets);
  model(handle, step);
}

void EncodeToPlaces(const Transformer& model, const Handle& handle, const Tokens& tokens,
                    TransformerStep step) {
  const int64_t width = model.output_size(), places = step.y.size() / width;
  const int64_t count = step.rows ? step.rows.size() : tokens.size();
  step.y = {step.y.data, step.y.dtype, {count, width}};
  Encode(model, handle, tokens, step);
  // The rows are packed at the start of y. From the last on, each moves to its place.
  const size_t bytes = width * SizeOf(step.y.dtype);
  for (int64_t place = places - 1, i = count - 1; place > i; --place) {
    if (i >= 0 && tokens.places[step.rows ? step.rows.at<int64_t>(i) : i] == place) {
      std::memcpy(step.y.pointer(place), step.y.pointer(i--), bytes);
    } else {
      std::memset(step.y.pointer(place), 0, bytes);
    }
  }
}

}  // namespace seqfuse::models
