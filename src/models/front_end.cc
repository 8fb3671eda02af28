#include "models/front_end.h"

#include <bit>
#include <cmath>

#include "base/scalar.h"
#include "base/weight_format.h"
#include "cpu/kernels.h"
#include "models/tokens.h"
#include "ops/checks.h"
#include "platform/team.h"
#include "seqfuse/embedding.h"
#include "seqfuse/multi_head_attention.h"

namespace seqfuse::models {
namespace {

// MPNet has 16 buckets on either side: one for each distance below 8, and then two an octave.
constexpr int64_t kBuckets = 32;
int64_t BucketOf(int64_t key_minus_query) {
  const auto distance = static_cast<uint64_t>(std::min<int64_t>(std::abs(key_minus_query), 127));
  const uint64_t bucket = distance < 8 ? distance : 1 + std::bit_width(distance * distance);
  return static_cast<int64_t>(bucket) + (key_minus_query > 0 ? kBuckets / 2 : 0);
}

Strip RowOf(const Tensor& matrix, int64_t row) {
  return {matrix.pointer(row), matrix.dtype, matrix.strides[1]};
}

// The factor too is rounded to the row's dtype, as transformers rounds it.
void Scale(const Strip& row, int64_t size, double factor) {
  WithElementType(row.dtype, [&]<class T>(T) {
    using Wide = std::conditional_t<std::is_class_v<T>, float, double>;
    const auto rounded = Convert<Wide>(Convert<T>(factor));
    for (T& value : std::span(static_cast<T*>(row.data), size))
      value = Convert<T>(Convert<Wide>(value) * rounded);
  });
}

// [heads, span, span], as a view of one number for each head and distance.
Tensor BiasByDistance(const Tensor& by_bucket, int64_t span, std::vector<Array>& memory) {
  const int64_t heads = by_bucket.shape[1], distances = 2 * span - 1;
  const DType dtype = by_bucket.dtype;
  const Array& biases = memory.emplace_back(dtype, Shape{heads, distances});
  for (int64_t i = 0; i < distances; ++i) {
    CopyStrip(RowOf(by_bucket, BucketOf(i + 1 - span)), {biases.pointer(0, i), dtype, distances},
              heads, false);
  }
  return {biases.pointer(0, span - 1), dtype, {heads, span, span}, {distances, -1, 1}};
}

StripCopier FastestCopier(DType dtype) {
  for (const Backend& backend : cpu::Backends()) {
    if (backend.unavailable.empty() && dtype != DType::kFloat64) return backend.copy;
  }
  return CopyStrip;
}

bool HasOwnBase(const MultiHeadAttentionOptions& options, const Family& family) {
  return options.window_left && family.model["config"]["local_rotary_base"];
}

std::string NameOfAngles(const char* function, size_t type) {
  return function + std::to_string(type);
}

}  // namespace

// Each list is empty, or has an entry for each of the step's ids.
struct FrontEnd::Indices {
  Shape shape;  // [batch, tokens]
  std::vector<int64_t> ids, types, positions;
  std::vector<int64_t> lengths;  // Of the token's sample, as the rotary scaling sees it.
  int64_t longest = 1;
};

FrontEnd::FrontEnd(const Family& family, Weights& weights, bool has_tied_head)
    : dtype_(weights.dtype()), max_positions_(family.Size("positions")) {
  const Json& paths = family.model;
  const int64_t width = family.Size(paths["embedding_projection"] ? "embedding_width" : "d_model");
  const auto read = [&](const char* table, Parameter::Use use, const Shape& shape) {
    const std::string name = paths[table].Text() + ".weight";
    Tensor found = weights.Read({name, use, shape});
    Require(found.ndim() == 2 && found.shape[1] == shape[1] && IsFloat(found.dtype) &&
                found.device == Device{} &&
                (!found.format.packed() || use == Parameter::kTiedTable),
            name, " must be a table of width ", shape[1], " on the cpu, got ", found);
    return found;
  };
  words_ = read("words", has_tied_head ? Parameter::kTiedTable : Parameter::kTable,
                {family.Size("vocabulary"), width});
  if (family.Setting("scales_words").FlagOr(false)) word_scale_ = std::sqrt(double(width));
  if (paths["token_types"] && family.Setting("token_types").Integer({0, kSizes.end}) > 0)
    token_types_ = read("token_types", Parameter::kTable, {family.Size("token_types"), width});
  if (paths["positions"] && family.Setting("adds_positions").FlagOr(true)) {
    positions_ = read("positions", Parameter::kTable, {max_positions_, width});
    max_positions_ = positions_.shape[0];
  }
  if (paths["config"]["padding_id"]) {
    padding_id_ = family.Setting("padding_id").Integer({0, max_positions_ - 1});
    max_positions_ -= *padding_id_ + 1;
  }
  if (paths["relative_bias"]) {
    bias_by_bucket_ = read("relative_bias", Parameter::kVector, {kBuckets, family.Size("n_heads")});
    Require(bias_by_bucket_.shape[0] >= kBuckets, "the relative bias needs ", kBuckets, " buckets");
  }
}

StackBlock FrontEnd::Wire(Block attention, const Family& family) {
  MultiHeadAttentionOptions& options = attention.options<MultiHeadAttention>();
  const bool is_local = options.window_left.has_value();
  measures_distances_ |= is_local || bias_by_bucket_ || attention.tensor("relative_buckets");
  const auto wired = [&] {
    const StackBlock block = StackBlock(attention).Takes("hide_keys", "hide_keys");
    return bias_by_bucket_ ? block.Takes("position_bias", "position_bias") : block;
  };
  if (family.layout["positions"].TextOr("") != "rotary") return wired();

  const int64_t head_dim = options.head_dim.value_or(0);
  const bool has_own_base = HasOwnBase(options, family);
  const std::string_view name = has_own_base ? kLocalLayer : kGlobalLayer;
  const size_t type = std::ranges::find(layer_types_, name) - layer_types_.begin();
  if (type == layer_types_.size()) {
    // transformers' angles go by this field even where its heads do not.
    if (const Json rotated = family.config["head_dim"]) rotated.Integer({head_dim, head_dim + 1});
    layer_types_.emplace_back(name);
    const int64_t reach = rotaries_.emplace_back(family, has_own_base, head_dim).max_positions();
    max_positions_ = type == 0 ? reach : std::min(max_positions_, reach);
  }
  if (rotaries_[type].width() != head_dim) {
    if (!family.Setting("is_partly_rotary").FlagOr(false))
      FailToSupport(family.config["partial_rotary_factor"], "below 1");
    options.rotary_dim = rotaries_[type].width();
  }
  return wired()
      .Takes("rotary_cos", NameOfAngles("cos", type))
      .Takes("rotary_sin", NameOfAngles("sin", type));
}

void FrontEnd::GiveAngles(Block& attention, const Family& family, const StackStep& step) const {
  const bool is_local = HasOwnBase(attention.options<MultiHeadAttention>(), family);
  const size_t type =
      std::ranges::find(layer_types_, is_local ? kLocalLayer : kGlobalLayer) - layer_types_.begin();
  for (const auto& [name, angles] : step.named) {
    if (name == NameOfAngles("cos", type)) attention.tensor("rotary_cos") = angles;
    if (name == NameOfAngles("sin", type)) attention.tensor("rotary_sin") = angles;
  }
}

int64_t FrontEnd::steady_length() const {
  int64_t length = INT64_MAX;
  for (const Rotary& rotary : rotaries_) length = std::min(length, rotary.steady_length());
  return length;
}

StackStep FrontEnd::Prepare(const Handle& handle, const TransformerStep& step,
                            std::vector<Array>& memory) const {
  Shape shape = step.ids.shape;
  Require(step.ids && (shape.size() == 1 || shape.size() == 2),
          "ids must be [batch, tokens] or [tokens], got ", step.ids);
  Indices indices = {{shape.size() == 2 ? shape[0] : 1, shape[-1]},
                     Flattened<int64_t>("ids", step.ids, shape),
                     Flattened<int64_t>("token_types", step.token_types, shape),
                     Flattened<int64_t>("positions", step.positions, shape)};
  Count(step, indices);

  shape.push_back(embedding_width());
  StackStep prepared = {.x = memory.emplace_back(dtype_, shape),
                        .token_lengths = step.token_lengths,
                        .token_offsets = step.token_offsets,
                        .rows = step.rows,
                        .key_rows = step.key_rows,
                        .y = step.y,
                        .cache = step.cache};
  Embed(handle, indices, prepared.x);
  if (step.hide_keys) prepared.Set("hide_keys", step.hide_keys);
  if (bias_by_bucket_) {
    const int64_t span = step.token_offsets ? indices.longest : std::max<int64_t>(shape[-2], 1);
    prepared.Set("position_bias", BiasByDistance(bias_by_bucket_, span, memory));
  }
  Require(step.angles.empty() || step.angles.size() == 2 * rotaries_.size(), "angles must have ",
          2 * rotaries_.size(), " tables, got ", step.angles.size());
  for (size_t type = 0; type < rotaries_.size(); ++type) {
    const Array& both = memory.emplace_back(Angles(handle, step, indices, type));
    prepared.Set(NameOfAngles("cos", type), both.Select(0, 0));
    prepared.Set(NameOfAngles("sin", type), both.Select(0, 1));
  }
  return prepared;
}

// Fills in the positions, unless they are given, and the lengths.
void FrontEnd::Count(const TransformerStep& step, Indices& indices) const {
  const auto checked = [](const char* name, const Tensor& list) {
    return Flattened<int64_t>(name, list, {list.size()});
  };
  checked("token_lengths", step.token_lengths), checked("token_offsets", step.token_offsets);
  const Sequences samples = {indices.shape[0], indices.shape[1], step.token_lengths,
                             step.token_offsets};
  detail::CheckSequences("token", samples);
  detail::CheckSequenceData("token", samples);
  Require(step.cache == nullptr || step.cache->samples() == samples.count(),
          "ids must have as many samples as the cache, got ", samples.count());
  const auto prompts = Flattened<int64_t>("prompt_lengths", step.prompt_lengths, {samples.count()});

  indices.positions.resize(indices.ids.size());
  indices.lengths.resize(rotaries_.empty() ? 0 : indices.ids.size());
  for (int64_t sample = 0; sample < samples.count(); ++sample) {
    const Range own = samples[sample].positions + samples[sample].batch * indices.shape[1];
    indices.longest = std::max(indices.longest, own.size());
    int64_t counted = step.cache != nullptr ? step.cache->lengths()[sample] : 0, end = 0;
    for (int64_t i = own.begin; i < own.end; ++i) {
      int64_t& position = indices.positions[i];
      if (!step.positions)
        position = padding_id_.value_or(-1) + (indices.ids[i] != padding_id_ ? ++counted : 0);
      end = std::max(end, std::min(position, kSizes.end) + 1);
    }
    for (int64_t i = own.begin; i < own.end && !rotaries_.empty(); ++i) {
      indices.lengths[i] =
          prompts.empty()
              ? end
              : std::max(prompts[sample], std::min(indices.positions[i], kSizes.end) + 1);
    }
  }
}

// One pass sums each token's rows, in transformers' order, and widens a 16-bit table's on the way.
void FrontEnd::Embed(const Handle& handle, const Indices& indices, const Tensor& x) const {
  const auto check = [&](const char* name, const std::vector<int64_t>& list, const Tensor& table) {
    if (table && !list.empty())
      detail::CheckEntries(name, Tensor(list.data(), indices.shape), {0, table.shape[0]});
  };
  check("ids", indices.ids, words_);
  check("token_types", indices.types, token_types_);
  check("positions", indices.positions, positions_);
  Require(!token_types_ || token_type_count() > 0, "the table of token types is empty");

  const int64_t width = embedding_width(), tokens = std::ssize(indices.ids);
  const StripCopier copy = FastestCopier(dtype_);
  Parallel(ThreadsFor(ResolveThreads(handle.threads),
                      double(x.size()) * (words_.format.packed() ? 50 : 1)),
           [&](const Team& team) {
             const Range mine = team.Share(tokens);
             for (int64_t i = mine.begin; i < mine.end; ++i) {
               const Strip row = {x.pointer<std::byte>() + i * width * SizeOf(dtype_), dtype_};
               if (words_.format.packed()) {
                 UnpackWeight(SliceOutputs(words_, indices.ids[i], 1),
                              {row.data, dtype_, {1, width}}, copy);
               } else {
                 copy(RowOf(words_, indices.ids[i]), row, width, false);
               }
               if (word_scale_ != 1) Scale(row, width, word_scale_);
               if (token_types_)
                 copy(RowOf(token_types_, indices.types.empty() ? 0 : indices.types[i]), row, width,
                      true);
               if (positions_) copy(RowOf(positions_, indices.positions[i]), row, width, true);
             }
           });
}

// The cosines and the sines, as [2, batch, tokens, rotated features].
Array FrontEnd::Angles(const Handle& handle, const TransformerStep& step, const Indices& indices,
                       size_t type) const {
  const Shape shape = {2, indices.shape[0], indices.shape[1], rotaries_[type].width()};
  const Array both(step.angles.empty() ? DType::kFloat32 : step.angles[2 * type].dtype, shape);
  if (step.angles.empty()) {
    rotaries_[type].Angles(indices.positions, indices.lengths, both.pointer<float>(0),
                           both.pointer<float>(1));
    return both;
  }
  for (const int which : {0, 1}) {
    Embedding::Call(handle, {},
                    {.indices = Tensor(indices.positions.data(), indices.shape),
                     .weight = step.angles[2 * type + which],
                     .y = both.Select(0, which)});
  }
  return both;
}

}  // namespace seqfuse::models
