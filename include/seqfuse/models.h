// Whole models, loaded from the files that transformers and PyTorch save. See docs/models.md.
//
// A model owns its weights, and does not need its files once it is made. It never changes, so any
// threads may call it at once, and copies share it. `threads` is as in a Handle. A whole Handle can
// also end an encoder's call early, by its poll.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "seqfuse/rnn.h"

namespace seqfuse {

namespace models {
struct TextEncoder;
struct Classifier;
struct RecurrentNetwork;
class Stream;
}  // namespace models

// How the hidden states of a sample's real tokens become one vector.
enum class Pooling : uint8_t {
  kCls,  // The first.
  kMax,
  kMean,
  kMeanSqrtLength,  // The sum, over the square root of the count.
  kWeightedMean,    // With weights 1, 2, 3 and so on.
  kLastToken,
  kPooler,  // The first, through the checkpoint's pooler: transformers' pooler_output.
};

struct EncoderModelOptions {
  Precision precision = Precision::kExact;
  // Takes the place of all that the folder says about making an embedding.
  std::optional<Pooling> pooling;
  // Whether embeddings have length 1. By default, they are as the folder says.
  std::optional<bool> normalize;
  // The caller's ids are of texts that have the folder's default prompt, its lower-casing and its
  // tokenizer's settings. A folder that has any of those gives no embeddings without this.
  bool prepared_text = false;
};

// A batch is padded, as [samples, tokens]; or packed, as [tokens] with token_offsets; or a single
// sample, as [tokens] that are not empty.
struct TokenBatch {
  Tensor input_ids;       // int32 or int64
  Tensor attention_mask;  // Like input_ids, of any dtype, optional: 1 is a token, and 0 padding
  Tensor token_type_ids;  // Like input_ids, optional
  Tensor token_offsets;   // [samples + 1], rising from 0 to tokens, optional
  // How many of each sample's first tokens are its prompt's, with the special tokens before that.
  // Only a model that leaves those out of its pooling needs it.
  std::optional<int64_t> prompt_tokens = {};
};

// A text encoder in a Hugging Face folder: config.json, and safetensors in one file or in shards.
class SEQFUSE_API EncoderModel {
 public:
  explicit EncoderModel(const std::filesystem::path& folder,
                        const EncoderModelOptions& options = {});

  // The last hidden state, float32: the shape of input_ids, and then hidden_size(). Padding is not
  // computed, and gets zeros.
  Array operator()(const TokenBatch& batch, int threads = 0) const;
  void operator()(const TokenBatch& batch, const Tensor& y, int threads = 0) const;
  void operator()(const TokenBatch& batch, const Tensor& y, const Handle& handle) const;

  // The pooled embeddings, float32: [samples, embedding_size()]. A sample with no token gets zeros.
  Array Embed(const TokenBatch& batch, int threads = 0) const;
  void Embed(const TokenBatch& batch, const Tensor& y, int threads = 0) const;
  void Embed(const TokenBatch& batch, const Tensor& y, const Handle& handle) const;

  int64_t hidden_size() const;
  int64_t embedding_size() const;  // After the folder's modules and its truncate_dim.
  int64_t vocabulary_size() const;
  int64_t max_tokens() const;  // Where to truncate a text: the folder's limit, or its positions'.

 private:
  std::shared_ptr<const models::TextEncoder> encoder_;
};

enum class Scores : uint8_t {
  kLogits,
  // As in transformers' pipelines: a softmax over the labels; a sigmoid if there is only one, or if
  // several may hold at once; or nothing, for a regression.
  kProbabilities,
  kRelevance,  // As sentence-transformers' CrossEncoder gives it, with the folder's activation.
};

struct ClassifierModelOptions {
  Precision precision = Precision::kExact;
  bool prepared_text = false;  // As an encoder's.
};

// A checkpoint that has a head for sequence or token classification, or a CrossEncoder's folder.
class SEQFUSE_API ClassifierModel {
 public:
  explicit ClassifierModel(const std::filesystem::path& folder,
                           const ClassifierModelOptions& options = {});

  // Float32: [samples, labels], or if it labels tokens the shape of input_ids and then the labels.
  // Padding, and a sample that has no token, get zeros.
  Array operator()(const TokenBatch& batch, Scores scores = Scores::kLogits, int threads = 0) const;
  void operator()(const TokenBatch& batch, Scores scores, const Tensor& y,
                  const Handle& handle = {}) const;

  const std::vector<std::string>& labels() const&;
  void labels() const&& = delete;
  bool labels_tokens() const;
  int64_t vocabulary_size() const;
  int64_t max_tokens() const;  // Where to truncate a text or a pair.

 private:
  std::shared_ptr<const models::Classifier> classifier_;
};

enum class RecurrentKind : uint8_t { kLstm, kGru, kRnn };

struct RecurrentModelOptions {
  // The module's path in the state_dict, such as "encoder.lstm". It may be left out if the file
  // holds only one recurrent module.
  std::optional<std::string> prefix;
  Precision precision = Precision::kExact;
  std::optional<Nonlinearity> nonlinearity;  // An RNN needs it, since its file does not say.
};

struct RecurrentSizes {
  RecurrentKind kind;
  int64_t input_size;
  int64_t hidden_size;
  int64_t h_size;  // An LSTM's proj_size if it has one, and else hidden_size.
  int64_t num_layers;
  int64_t directions;

  int64_t units() const { return num_layers * directions; }
  int64_t output_size() const { return directions * h_size; }
};

// Float32, as in LstmTensors. For a single sample, all may leave out the batch axis.
struct SequenceBatch {
  Tensor x;        // [steps, batch, input_size]
  Tensor lengths;  // [batch], int32 or int64, optional; y is zero past them
  Tensor hx;       // [units, batch, h_size], optional
  Tensor cx;       // [units, batch, hidden_size], optional; an LSTM's
  Tensor y;        // [steps, batch, output_size]
  Tensor hy;       // Like hx, optional.
  Tensor cy;       // Like cx, optional.
};

// The state_dict of a torch.nn.LSTM, GRU or RNN, or of one's cell, in a safetensors file.
class SEQFUSE_API RecurrentModel {
 public:
  explicit RecurrentModel(const std::filesystem::path& file,
                          const RecurrentModelOptions& options = {});

  // y, from a state of zeros.
  Array operator()(const Tensor& x, int threads = 0) const;
  void Run(const SequenceBatch& batch, int threads = 0) const;

  const RecurrentSizes& sizes() const;

 private:
  friend class RecurrentStream;
  std::shared_ptr<const models::RecurrentNetwork> network_;
};

// Takes a sequence through a model a block at a time, and carries the state. It keeps the model
// alive. One thread may use it at a time, and does all the work.
//
// Once it is made, nothing that it does allocates, takes a lock or makes a system call, except
// throwing an error.
class SEQFUSE_API RecurrentStream {
 public:
  RecurrentStream(const RecurrentModel& model, int64_t max_steps, int64_t batch = 1);
  RecurrentStream(RecurrentStream&&) noexcept;
  RecurrentStream& operator=(RecurrentStream&&) noexcept;
  ~RecurrentStream();

  // x is [steps, batch, input_size] and y is [steps, batch, output_size], with any steps from 0 to
  // max_steps. How a sequence is cut into blocks does not change a bit of the result.
  void operator()(std::span<const float> x, std::span<float> y);
  void Reset();  // To a state of zeros, which it also starts with.

  // The state, like hx and cx above. It may be read and written between calls, and lasts
  // as long as the stream.
  const Tensor& h() const&;
  const Tensor& c() const&;  // Left out, but for an LSTM.
  void h() const&& = delete;
  void c() const&& = delete;

 private:
  std::unique_ptr<models::Stream> stream_;
};

}  // namespace seqfuse
