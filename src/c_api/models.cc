// Models and streams.
#include "c_api/support.h"
#include "models/classifier.h"
#include "models/pooling.h"
#include "models/recurrent_network.h"

using namespace seqfuse;
using namespace seqfuse::c_api;

// NOLINTBEGIN(readability-identifier-naming)
struct seqfuse_encoder : EncoderModel {};
struct seqfuse_classifier : ClassifierModel {};
struct seqfuse_recurrent : RecurrentModel {};
struct seqfuse_stream : RecurrentStream {
  int64_t x_step, y_step;  // In floats.
};
// NOLINTEND(readability-identifier-naming)

namespace {

template <class Options>
Options OrDefaults(const Options* options) {
  return options != nullptr ? *options : Options{};
}

template <class T>
Tensor IfGiven(T* data, const Shape& shape) {
  return data != nullptr ? Tensor(data, shape) : Tensor();
}

TokenBatch TokensOf(const seqfuse_token_batch_t* given) {
  const auto [samples, tokens, ids, mask, types, offsets] = *NotNull(given, "batch");
  Require(Range{0, kMaxElements}.contains(samples), "there cannot be ", samples, " samples");
  const Shape shape = offsets != nullptr ? Shape{tokens} : Shape{samples, tokens};
  return {Tensor(ids, shape), IfGiven(mask, shape), IfGiven(types, shape),
          IfGiven(offsets, {samples + 1})};
}

seqfuse_status_t Embed(seqfuse_encoder_t model, const seqfuse_token_batch_t* batch,
                       std::optional<int64_t> prompt_tokens, float* y, int32_t threads) {
  return Guarded([&] {
    TokenBatch tokens = TokensOf(batch);
    tokens.prompt_tokens = prompt_tokens;
    const Tensor embeddings(y, {batch->samples, NotNull(model, "model")->embedding_size()});
    model->Embed(tokens, embeddings, threads);
  });
}

}  // namespace

seqfuse_status_t seqfuse_encoder_load(seqfuse_encoder_t* model, const char* folder,
                                      const seqfuse_encoder_options_t* options) {
  return Guarded([&] {
    NotNull(model, "model");
    const auto [precision, pooling, normalize, prepared_text] = OrDefaults(options);
    EncoderModelOptions converted = {.precision = PrecisionOrExact(precision),
                                     .prepared_text = prepared_text != 0};
    if (pooling != nullptr) converted.pooling = models::PoolingNamed(pooling);
    if (normalize != 0) converted.normalize = normalize > 0;
    *model = new seqfuse_encoder{EncoderModel(NotNull(folder, "folder"), converted)};
  });
}

void seqfuse_encoder_destroy(seqfuse_encoder_t model) { delete model; }

seqfuse_status_t seqfuse_encoder_sizes(seqfuse_encoder_t model, seqfuse_encoder_sizes_t* sizes) {
  return Guarded([&] {
    *NotNull(sizes, "sizes") = {NotNull(model, "model")->hidden_size(), model->vocabulary_size(),
                                model->max_tokens(), model->embedding_size()};
  });
}

seqfuse_status_t seqfuse_encoder_run(seqfuse_encoder_t model, const seqfuse_token_batch_t* batch,
                                     float* y, int32_t threads) {
  return Guarded([&] {
    const TokenBatch tokens = TokensOf(batch);
    Shape shape = tokens.input_ids.shape;
    shape.push_back(NotNull(model, "model")->hidden_size());
    (*model)(tokens, Tensor(y, shape), threads);
  });
}

seqfuse_status_t seqfuse_encoder_embed(seqfuse_encoder_t model, const seqfuse_token_batch_t* batch,
                                       float* y, int32_t threads) {
  return Embed(model, batch, std::nullopt, y, threads);
}

seqfuse_status_t seqfuse_encoder_embed_prompted(seqfuse_encoder_t model,
                                                const seqfuse_token_batch_t* batch,
                                                int64_t prompt_tokens, float* y, int32_t threads) {
  return Embed(model, batch, prompt_tokens, y, threads);
}

seqfuse_status_t seqfuse_classifier_load(seqfuse_classifier_t* model, const char* folder,
                                         const seqfuse_classifier_options_t* options) {
  return Guarded([&] {
    NotNull(model, "model");
    const auto [precision, prepared_text] = OrDefaults(options);
    *model = new seqfuse_classifier{ClassifierModel(
        NotNull(folder, "folder"), {PrecisionOrExact(precision), prepared_text != 0})};
  });
}

void seqfuse_classifier_destroy(seqfuse_classifier_t model) { delete model; }

seqfuse_status_t seqfuse_classifier_sizes(seqfuse_classifier_t model,
                                          seqfuse_classifier_sizes_t* sizes) {
  return Guarded([&] {
    *NotNull(sizes, "sizes") = {std::ssize(NotNull(model, "model")->labels()),
                                model->vocabulary_size(), model->max_tokens(),
                                model->labels_tokens() ? 1 : 0};
  });
}

const char* seqfuse_classifier_label(seqfuse_classifier_t model, int32_t index) {
  if (model == nullptr || !Range{0, std::ssize(model->labels())}.contains(index)) return nullptr;
  return model->labels()[index].c_str();
}

seqfuse_status_t seqfuse_classifier_run(seqfuse_classifier_t model,
                                        const seqfuse_token_batch_t* batch, const char* scores,
                                        float* y, int32_t threads) {
  return Guarded([&] {
    const TokenBatch tokens = TokensOf(batch);
    Shape shape =
        NotNull(model, "model")->labels_tokens() ? tokens.input_ids.shape : Shape{batch->samples};
    shape.push_back(std::ssize(model->labels()));
    (*model)(tokens, models::ScoresNamed(NotNull(scores, "scores")), Tensor(y, shape),
             {.threads = threads});
  });
}

seqfuse_status_t seqfuse_recurrent_load(seqfuse_recurrent_t* model, const char* file,
                                        const seqfuse_recurrent_options_t* options) {
  return Guarded([&] {
    NotNull(model, "model");
    const auto [prefix, precision, nonlinearity] = OrDefaults(options);
    RecurrentModelOptions converted = {.precision = PrecisionOrExact(precision)};
    if (prefix != nullptr) converted.prefix = prefix;
    if (nonlinearity != nullptr) converted.nonlinearity = models::NonlinearityNamed(nonlinearity);
    *model = new seqfuse_recurrent{RecurrentModel(NotNull(file, "file"), converted)};
  });
}

void seqfuse_recurrent_destroy(seqfuse_recurrent_t model) { delete model; }

seqfuse_status_t seqfuse_recurrent_sizes(seqfuse_recurrent_t model,
                                         seqfuse_recurrent_sizes_t* sizes) {
  return Guarded([&] {
    const RecurrentSizes& own = NotNull(model, "model")->sizes();
    *NotNull(sizes, "sizes") = {
        models::NameOf(own.kind), own.input_size, own.hidden_size, own.h_size,
        own.output_size(),        own.num_layers, own.directions};
  });
}

seqfuse_status_t seqfuse_recurrent_run(seqfuse_recurrent_t model,
                                       const seqfuse_sequence_batch_t* batch, int32_t threads) {
  return Guarded([&] {
    const RecurrentSizes& sizes = NotNull(model, "model")->sizes();
    const auto [steps, samples, x, y, lengths, hx, cx, hy, cy] = *NotNull(batch, "batch");
    const Shape h = {sizes.units(), samples, sizes.h_size};
    const Shape c = {sizes.units(), samples, sizes.hidden_size};
    model->Run({.x = Tensor(x, {steps, samples, sizes.input_size}),
                .lengths = IfGiven(lengths, {samples}),
                .hx = IfGiven(hx, h),
                .cx = IfGiven(cx, c),
                .y = Tensor(y, {steps, samples, sizes.output_size()}),
                .hy = IfGiven(hy, h),
                .cy = IfGiven(cy, c)},
               threads);
  });
}

seqfuse_status_t seqfuse_stream_create(seqfuse_stream_t* stream, seqfuse_recurrent_t model,
                                       int64_t max_steps, int64_t batch) {
  return Guarded([&] {
    NotNull(stream, "stream");
    const RecurrentSizes& sizes = NotNull(model, "model")->sizes();
    *stream = new seqfuse_stream{RecurrentStream(*model, max_steps, batch),
                                 batch * sizes.input_size, batch * sizes.output_size()};
  });
}

void seqfuse_stream_destroy(seqfuse_stream_t stream) { delete stream; }

seqfuse_status_t seqfuse_stream_run(seqfuse_stream_t stream, int64_t steps, const float* x,
                                    float* y) {
  return Guarded([&] {
    NotNull(stream, "stream");
    Require(steps >= 0, "steps must be at least 0, got ", steps);
    if (steps == 0) return;
    (*stream)(std::span(NotNull(x, "x"), CheckedProduct({steps, stream->x_step})),
              std::span(NotNull(y, "y"), CheckedProduct({steps, stream->y_step})));
  });
}

seqfuse_status_t seqfuse_stream_reset(seqfuse_stream_t stream) {
  return Guarded([&] { NotNull(stream, "stream")->Reset(); });
}

seqfuse_status_t seqfuse_stream_state(seqfuse_stream_t stream, float** h, float** c) {
  return Guarded([&] {
    *NotNull(h, "h") = NotNull(stream, "stream")->h().pointer<float>();
    *NotNull(c, "c") = stream->c().pointer<float>();
  });
}
