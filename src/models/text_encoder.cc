#include "models/text_encoder.h"

#include "models/pooling.h"

namespace seqfuse::models {
namespace {

std::string ArchitectureOf(const Json& config) {
  const Json names = config["architectures"];
  return names && names.size() > 0 ? names.At(0).Text() : "";
}

// What sentence-transformers chooses for a plain checkpoint.
Pooling DefaultPooling(const Json& config) {
  const std::string architecture = ArchitectureOf(config);
  Require(!architecture.ends_with("Classification"), config.name(), " is that of a ", architecture,
          ", which was not trained to embed; load it as a classifier, or with a pooling");
  const bool is_causal = architecture.ends_with("ForCausalLM") && config["is_causal"].FlagOr(true);
  return is_causal ? Pooling::kLastToken : Pooling::kMean;
}

Readout ChosenReadout(Pooling mode, const Family& family, CheckpointWeights& weights,
                      int64_t hidden_size) {
  Readout readout = {.modes = {mode}, .head = Head(hidden_size)};
  if (mode != Pooling::kPooler) return readout;
  const Json path = family.model["pooler"];
  Require(bool(path), family.config["model_type"].Text(), " has no pooler");
  readout.head.AddLinear(weights.checkpoint(),
                         {weights.StoredName(path.Text() + ".dense.weight"),
                          weights.StoredName(path.Text() + ".dense.bias")},
                         Activation::kTanh);
  return readout;
}

EmbeddingRecipe FoldersRecipe(const SentenceFolder& sentence, const Json& config,
                              int64_t hidden_size, bool may_normalize) {
  Require(!sentence.is_cross_encoder(), sentence.settings().name(),
          " is that of a cross-encoder, which has no embeddings; load it as a classifier");
  auto [readout, normalizes] =
      sentence.lists_modules()
          ? sentence.ReadModules(hidden_size)
          : SentenceFolder::Modules{{.modes = {DefaultPooling(config)}, .head = Head(hidden_size)}};
  if (normalizes && may_normalize) readout.head.AddNormalizing();
  int64_t kept = readout.head.output_size();
  if (const Json size = sentence.settings()["truncate_dim"])
    kept = std::min(kept, size.Integer({1, kMaxElements}));
  return {.readout = readout,
          .kept_features = kept,
          .has_default_pooling = !sentence.lists_modules(),
          .needs_truncated_text = true};
}

}  // namespace

TextEncoder TextEncoder::Load(const std::filesystem::path& folder,
                              const EncoderModelOptions& options) {
  Require(options.pooling <= Pooling::kPooler, "pooling is none of its values");
  const SentenceFolder sentence(folder);
  const Family family(Json::Read(sentence.encoder() / "config.json"));
  CheckpointWeights weights(sentence.encoder(), family, options.precision);
  const Transformer transformer(family, weights);
  const int64_t width = transformer.hidden_size();

  const Deferred<EmbeddingRecipe> embedding([&] {
    EmbeddingRecipe recipe =
        options.pooling
            ? EmbeddingRecipe{ChosenReadout(*options.pooling, family, weights, width), width}
            : FoldersRecipe(sentence, family.config, width, !options.normalize.has_value());
    recipe.normalizes_kept = options.normalize.value_or(false);
    return recipe;
  });
  if (options.pooling) embedding.get();
  weights.CheckAllRead();
  const Deferred<> takes_ids([&] {
    if (options.pooling) return;
    Require(sentence.lists_modules(), folder.native(),
            " has no modules.json to say how to pool; load it with a pooling");
    embedding.get();
    if (!options.prepared_text) sentence.CheckTextIsUnchanged();
  });
  return {transformer, sentence.MaxTokens(transformer.max_positions()), embedding,
          Deferred<TextRecipe>([&] { return sentence.ReadTextRecipe(); }), takes_ids};
}

void TextEncoder::States(const TokenBatch& batch, const Tensor& y, const Handle& handle) const {
  const Tokens tokens(transformer, batch);
  DenseOutput(y, StatesShape(batch));
  EncodeToPlaces(transformer, handle, tokens, {.y = y});
}

Shape TextEncoder::StatesShape(const TokenBatch& batch) const {
  Shape shape = batch.input_ids.shape;
  shape.push_back(transformer.hidden_size());
  return shape;
}

int64_t TextEncoder::embedding_size() const {
  const EmbeddingRecipe* recipe = embedding.if_read();
  return recipe != nullptr ? recipe->kept_features : transformer.hidden_size();
}

void TextEncoder::Embed(const TokenBatch& batch, int64_t kept_features, const Tensor& y,
                        const Handle& handle) const {
  const EmbeddingRecipe& recipe = embedding.get();
  const int64_t prompt_tokens = recipe.readout.PromptTokens(batch);
  Require(kept_features > 0 && kept_features <= recipe.readout.head.output_size(),
          "an embedding cannot have ", kept_features, " features");
  const Tokens tokens(transformer, batch);
  if (recipe.needs_truncated_text && tokens.longest > max_tokens) {
    Fail<ErrorCode::kOutOfRange>("a sample has ", tokens.longest, " tokens, and this model's ",
                                 "embeddings are of at most ", max_tokens,
                                 "; have the tokenizer truncate at max_tokens");
  }
  std::fill_n(DenseOutput(y, {tokens.samples(), kept_features}), y.size(), 0);
  recipe.readout(transformer, handle, tokens, prompt_tokens,
                 [&](int64_t sample, std::span<float> all) {
                   const std::span kept = all.first(kept_features);
                   if (recipe.normalizes_kept) Normalize(kept);
                   std::ranges::copy(kept, y.pointer<float>() + sample * kept_features);
                 });
}

}  // namespace seqfuse::models
