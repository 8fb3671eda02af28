#include <cmath>

#include "base/arithmetic.h"
#include "base/function_ref.h"
#include "models/text_encoder.h"
#include "models/tokens.h"
#include "seqfuse/linear.h"

namespace seqfuse::models {
namespace {

constexpr const char* kName = "encoder model";

// [samples, d_model], with zeros for a sample that has no token.
Array Pooled(const TextEncoder& model, const Handle& handle, const Tokens& tokens) {
  const int64_t width = model.transformer.hidden_size();
  const Pooling mode = model.pooling.mode;
  // Where a sample's embedding is one of its rows, the last layer computes no other.
  const bool takes_one_row =
      mode == Pooling::kCls || mode == Pooling::kPooler || mode == Pooling::kLastToken;
  std::vector<int64_t> rows;
  for (int64_t sample = 0; sample < tokens.samples() && takes_one_row; ++sample) {
    const int64_t row = tokens.offsets[sample + (mode == Pooling::kLastToken)];
    rows.push_back(std::clamp<int64_t>(row - (mode == Pooling::kLastToken), 0,
                                       std::max<int64_t>(tokens.size() - 1, 0)));
  }
  const Array states(DType::kFloat32, {takes_one_row ? tokens.samples() : tokens.size(), width});
  Encode(model.transformer, handle, tokens,
         {.rows = takes_one_row ? Tensor(rows.data(), {tokens.samples()}) : Tensor(), .y = states});

  const auto each_sample = [&](const Array& all, FunctionRef<void(Range, std::span<float>)> body) {
    for (int64_t sample = 0; sample < tokens.samples(); ++sample) {
      const Range own = {tokens.offsets[sample], tokens.offsets[sample + 1]};
      const std::span row(all.pointer<float>(sample), width);
      own.empty() ? void(std::ranges::fill(row, 0)) : body(own, row);
    }
    return all;
  };
  const Shape shape = {tokens.samples(), width};
  Array pooled = each_sample(takes_one_row ? states : Array(DType::kFloat32, shape),
                             [&](Range own, std::span<float> row) {
                               if (takes_one_row) return;
                               Pool(mode, states.pointer<float>(own.begin),
                                    std::span(tokens.places).subspan(own.begin, own.size()), row);
                             });
  if (mode != Pooling::kPooler) return pooled;

  const Array dense(DType::kFloat32, shape);
  Linear::Call(handle, {},
               {.x = pooled, .weight = model.pooler_weight, .bias = model.pooler_bias, .y = dense});
  return each_sample(dense, [](Range, std::span<float> row) {
    for (float& value : row) value = std::tanh(value);
  });
}

Shape StatesShape(const TextEncoder& model, const TokenBatch& batch) {
  Shape shape = batch.input_ids.shape;
  shape.push_back(model.transformer.hidden_size());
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
    : encoder_(NamingErrors(kName, [&] {
        return std::make_shared<TextEncoder>(TextEncoder::Load(folder, options));
      })) {}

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
    const Tokens tokens(encoder_->transformer, batch);
    DenseOutput(y, StatesShape(*encoder_, batch));
    EncodeToPlaces(encoder_->transformer, handle, tokens, {.y = y});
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
    const Tokens tokens(encoder_->transformer, batch);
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

int64_t EncoderModel::hidden_size() const { return encoder_->transformer.hidden_size(); }
int64_t EncoderModel::vocabulary_size() const { return encoder_->transformer.vocabulary_size(); }
int64_t EncoderModel::max_tokens() const { return encoder_->max_tokens; }

}  // namespace seqfuse
