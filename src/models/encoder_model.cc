#include "models/text_encoder.h"

namespace seqfuse {

using models::TextEncoder;

EncoderModel::EncoderModel(const std::filesystem::path& folder, const EncoderModelOptions& options)
    : encoder_(NamingErrors(TextEncoder::kName, [&] {
        return std::make_shared<TextEncoder>(TextEncoder::Load(folder, options));
      })) {}

Array EncoderModel::operator()(const TokenBatch& batch, int threads) const {
  const Array y(DType::kFloat32, encoder_->StatesShape(batch));
  (*this)(batch, y, threads);
  return y;
}

void EncoderModel::operator()(const TokenBatch& batch, const Tensor& y, int threads) const {
  (*this)(batch, y, Handle{.threads = threads});
}

void EncoderModel::operator()(const TokenBatch& batch, const Tensor& y,
                              const Handle& handle) const {
  NamingErrors(TextEncoder::kName, [&] { encoder_->States(batch, y, handle); });
}

Array EncoderModel::Embed(const TokenBatch& batch, int threads) const {
  const Array y(DType::kFloat32, {models::SampleCount(batch), embedding_size()});
  Embed(batch, y, threads);
  return y;
}

void EncoderModel::Embed(const TokenBatch& batch, const Tensor& y, int threads) const {
  Embed(batch, y, Handle{.threads = threads});
}

void EncoderModel::Embed(const TokenBatch& batch, const Tensor& y, const Handle& handle) const {
  NamingErrors(TextEncoder::kName, [&] {
    encoder_->takes_ids.get();
    encoder_->Embed(batch, embedding_size(), y, handle);
  });
}

int64_t EncoderModel::embedding_size() const { return encoder_->embedding_size(); }
int64_t EncoderModel::hidden_size() const { return encoder_->transformer.hidden_size(); }
int64_t EncoderModel::vocabulary_size() const { return encoder_->transformer.vocabulary_size(); }
int64_t EncoderModel::max_tokens() const { return encoder_->max_tokens; }

}  // namespace seqfuse
