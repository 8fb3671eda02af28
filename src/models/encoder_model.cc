#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "base/function_ref.h"
#include "models/tokens.h"
#include "seqfuse/embedding.h"
#include "seqfuse/layer_norm.h"
#include "seqfuse/linear.h"

namespace seqfuse::models {
namespace {

constexpr const char* kName = "encoder model";

// The cosines and the sines, as [2, batch, tokens, head_dim].
Array RotaryTables(const std::vector<float>& frequencies, const Tensor& positions) {
  const int64_t half = std::ssize(frequencies);
  const Array tables(DType::kFloat32, {2, positions.shape[0], positions.shape[1], 2 * half});
  float *cos = tables.pointer<float>(0), *sin = tables.pointer<float>(1);
  for (int64_t token = 0; token < positions.size(); ++token, cos += 2 * half, sin += 2 * half) {
    for (int64_t i = 0; i < half; ++i) {
      const float angle = float(positions.pointer<int64_t>()[token]) * frequencies[i];
      cos[i] = cos[half + i] = std::cos(angle);
      sin[i] = sin[half + i] = std::sin(angle);
    }
  }
  return tables;
}

// The sum of the embeddings, after their norm and their projection to the stack's width.
Array Projected(const TextEncoder& model, const Handle& handle, const EncoderTensors& t) {
  const Shape& shape = t.ids[0].shape;
  const Array narrow(DType::kFloat32, {shape[0], shape[1], model.words.shape[1]});
  const Array wide(DType::kFloat32, t.y.shape);
  for (size_t i = 0; i < t.ids.size(); ++i) {
    const Tensor y = i == 0 ? Tensor(narrow) : AddTo(narrow);
    Embedding::Call(handle, {}, {.indices = t.ids[i], .weight = t.tables[i], .y = y});
  }
  const auto& [scale, shift] = model.narrow_norm;
  LayerNorm::Call(handle, {}, {.x = narrow, .scale = scale, .shift = shift, .y = narrow},
                  {.epsilon = model.options.epsilon});
  const auto& [weight, bias] = model.projection;
  Linear::Call(handle, {}, {.x = narrow, .weight = weight, .bias = bias, .y = wide});
  return wide;
}

// `t` has the parameters, y, and either token_offsets or hide_keys.
void RunStack(const TextEncoder& model, const Handle& handle, const Tokens& tokens,
              EncoderTensors t) {
  const auto indices = [&](const std::vector<int64_t>& values) {
    return Tensor(values.data(), {t.y.shape[0], t.y.shape[1]});
  };
  std::vector<Tensor> ids = {indices(tokens.ids)}, tables = {model.words};
  if (model.token_types) ids.push_back(indices(tokens.types)), tables.push_back(model.token_types);
  if (model.positions) ids.push_back(indices(tokens.positions)), tables.push_back(model.positions);
  t.ids = ids, t.tables = tables;

  Array projected;  // The stack then looks each token up in a table of them all.
  std::vector<int64_t> rows;
  if (model.projection.weight) {
    projected = Projected(model, handle, t);
    rows.resize(tokens.ids.size());
    std::iota(rows.begin(), rows.end(), 0);
    ids = {indices(rows)};
    tables = {Tensor(projected.pointer<float>(), {std::ssize(rows), model.options.d_model})};
    t.ids = ids, t.tables = tables;
  }
  if (const Array& biases = model.bias_by_distance) {
    t.position_bias =
        Tensor(biases.pointer<const float>(0, model.max_positions - 1),
               {biases.shape[0], tokens.longest, tokens.longest}, {biases.strides[0], -1, 1});
  }
  Array global, local;
  std::vector<Tensor> cos, sin;
  if (!model.global_frequencies.empty()) {
    global = RotaryTables(model.global_frequencies, indices(tokens.positions));
    local = RotaryTables(model.local_frequencies, indices(tokens.positions));
    for (int64_t layer = 0; layer < model.options.num_layers; ++layer) {
      const Array& own = layer % model.options.global_every.value_or(1) == 0 ? global : local;
      cos.push_back(own.Select(0, 0));
      sin.push_back(own.Select(0, 1));
    }
    t.rotary_cos = cos, t.rotary_sin = sin;
  }
  Encoder::Call(handle, {}, t, model.options);
}

// Closing a hole would bring tokens nearer to each other. This keeps each sample's holes as hidden
// keys, and pads its end.
void EncodeWithHoles(const TextEncoder& model, const Handle& handle, const Tokens& tokens,
                     float* states) {
  Tokens padded = tokens;
  std::vector<std::array<int64_t, 2>> spots;  // Each token's sample and column.
  for (int64_t sample = 0; sample < tokens.samples(); ++sample) {
    for (int64_t first = tokens.offsets[sample], i = first; i < tokens.offsets[sample + 1]; ++i) {
      spots.push_back({sample, tokens.places[i] - tokens.places[first]});
      padded.longest = std::max(padded.longest, spots.back()[1] + 1);
    }
  }
  const int64_t width = model.options.d_model;
  const Array hidden(DType::kBool, {tokens.samples(), padded.longest});
  const Array y(DType::kFloat32, {tokens.samples(), padded.longest, width});
  const auto index = [&](int64_t i) { return spots[i][0] * padded.longest + spots[i][1]; };
  std::fill_n(hidden.pointer<bool>(), hidden.size(), true);
  for (int64_t i = 0; i < tokens.size(); ++i) hidden.pointer<bool>()[index(i)] = false;
  for (const auto list : {&Tokens::ids, &Tokens::types, &Tokens::positions}) {
    (padded.*list).assign(hidden.size(), 0);
    for (int64_t i = 0; i < tokens.size(); ++i) (padded.*list)[index(i)] = (tokens.*list)[i];
  }
  EncoderTensors t = model.parameters;
  t.hide_keys = hidden;
  t.y = y;
  RunStack(model, handle, padded, t);
  for (int64_t i = 0; i < tokens.size(); ++i)
    std::copy_n(y.pointer<float>() + index(i) * width, width, states + i * width);
}

// Writes a row for each real token.
void Encode(const TextEncoder& model, const Handle& handle, const Tokens& tokens, float* states) {
  if (tokens.size() == 0) return;
  if (tokens.has_holes && (model.bias_by_distance || model.options.window_left))
    return EncodeWithHoles(model, handle, tokens, states);
  EncoderTensors t = model.parameters;
  t.y = Tensor(states, {1, tokens.size(), model.options.d_model});
  if (tokens.samples() > 1) t.token_offsets = Tensor(tokens.offsets.data(), {tokens.samples() + 1});
  RunStack(model, handle, tokens, t);
}

// [samples, d_model], with zeros for a sample that has no token.
Array Pooled(const TextEncoder& model, const Handle& handle, const Tokens& tokens) {
  const int64_t width = model.options.d_model;
  const Array states(DType::kFloat32, {tokens.size(), width});
  Encode(model, handle, tokens, states.pointer<float>());

  const auto each_sample = [&](const Array& rows, FunctionRef<void(Range, std::span<float>)> body) {
    for (int64_t sample = 0; sample < tokens.samples(); ++sample) {
      const Range own = {tokens.offsets[sample], tokens.offsets[sample + 1]};
      const std::span row(rows.pointer<float>(sample), width);
      own.empty() ? void(std::ranges::fill(row, 0)) : body(own, row);
    }
    return rows;
  };
  const Shape shape = {tokens.samples(), width};
  Array pooled = each_sample(Array(DType::kFloat32, shape), [&](Range own, std::span<float> row) {
    Pool(model.pooling.mode, states.pointer<float>(own.begin),
         std::span(tokens.places).subspan(own.begin, own.size()), row);
  });
  if (model.pooling.mode != Pooling::kPooler) return pooled;

  const auto& [weight, bias] = model.pooler;
  const Array dense(DType::kFloat32, shape);
  Linear::Call(handle, {}, {.x = pooled, .weight = weight, .bias = bias, .y = dense});
  return each_sample(dense, [](Range, std::span<float> row) {
    for (float& value : row) value = std::tanh(value);
  });
}

Shape StatesShape(const TextEncoder& model, const TokenBatch& batch) {
  Shape shape = batch.input_ids.shape;
  shape.push_back(model.options.d_model);
  return shape;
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

}  // namespace
}  // namespace seqfuse::models

namespace seqfuse {

using namespace models;

EncoderModel::EncoderModel(const std::filesystem::path& folder, const EncoderModelOptions& options)
    : encoder_(
          NamingErrors(kName, [&] { return std::make_shared<TextEncoder>(folder, options); })) {}

Array EncoderModel::operator()(const TokenBatch& batch, int threads) const {
  const Array y(DType::kFloat32, StatesShape(*encoder_, batch));
  (*this)(batch, y, threads);
  return y;
}

void EncoderModel::operator()(const TokenBatch& batch, const Tensor& y, int threads) const {
  (*this)(batch, y, Handle{.threads = threads});
}

void EncoderModel::operator()(const TokenBatch& batch, const Tensor& y,
                              const Handle& handle) const {
  NamingErrors(kName, [&] {
    const Tokens tokens(*encoder_, batch);
    float* rows = DenseOutput(y, StatesShape(*encoder_, batch));
    Encode(*encoder_, handle, tokens, rows);
    // The rows are packed at the start of y. From the last on, each moves to its place.
    const int64_t width = hidden_size();
    for (int64_t place = batch.input_ids.size() - 1, i = tokens.size() - 1; place > i; --place) {
      if (i >= 0 && tokens.places[i] == place) {
        std::copy_n(rows + i-- * width, width, rows + place * width);
      } else {
        std::fill_n(rows + place * width, width, 0);
      }
    }
  });
}

Array EncoderModel::Embed(const TokenBatch& batch, int threads) const {
  const Array y(DType::kFloat32, {SampleCount(batch), embedding_size()});
  Embed(batch, y, threads);
  return y;
}

void EncoderModel::Embed(const TokenBatch& batch, const Tensor& y, int threads) const {
  Embed(batch, y, Handle{.threads = threads});
}

void EncoderModel::Embed(const TokenBatch& batch, const Tensor& y, const Handle& handle) const {
  NamingErrors(kName, [&] {
    const PoolingRecipe& recipe = encoder_->pooling;
    if (recipe.failure) throw Error(*recipe.failure);
    const Tokens tokens(*encoder_, batch);
    if (recipe.needs_truncated_text && tokens.longest > max_tokens()) {
      Fail<ErrorCode::kOutOfRange>("a sample has ", tokens.longest, " tokens, and this model's ",
                                   "embeddings are of at most ", max_tokens(),
                                   "; have the tokenizer truncate at max_tokens");
    }
    const int64_t size = embedding_size();
    float* embeddings = DenseOutput(y, {tokens.samples(), size});
    const Array pooled = Pooled(*encoder_, handle, tokens);
    for (int64_t sample = 0; sample < tokens.samples(); ++sample) {
      const std::span all(pooled.pointer<float>(sample), hidden_size()), kept = all.first(size);
      if (recipe.normalize != Normalizing::kNothing)
        Normalize(recipe.normalize == Normalizing::kAllFeatures ? all : kept);
      std::ranges::copy(kept, embeddings + sample * size);
    }
  });
}

int64_t EncoderModel::embedding_size() const {
  return std::min(hidden_size(), encoder_->pooling.max_size.value_or(hidden_size()));
}

int64_t EncoderModel::hidden_size() const { return encoder_->options.d_model; }
int64_t EncoderModel::vocabulary_size() const { return encoder_->words.shape[0]; }
int64_t EncoderModel::max_tokens() const { return encoder_->max_tokens; }

}  // namespace seqfuse
