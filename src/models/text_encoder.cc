#include "models/text_encoder.h"

#include "models/sentence_folder.h"

namespace seqfuse::models {

TextEncoder TextEncoder::Load(const std::filesystem::path& folder,
                              const EncoderModelOptions& options) {
  const SentenceFolder sentence(folder);
  const Family family(Json::Read(sentence.encoder() / "config.json"));
  const PoolingRecipe pooling = sentence.Recipe(options);
  CheckpointWeights weights(sentence.encoder(), family, options.precision);
  const Transformer transformer(family, weights);
  TextEncoder model = {transformer, sentence.MaxTokens(transformer.max_positions()), pooling};
  if (options.pooling == Pooling::kPooler) {
    const Json path = family.model["pooler"];
    Require(bool(path), family.config["model_type"].Text(), " has no pooler");
    const int64_t width = transformer.hidden_size();
    Block dense = Reader(family, weights).Linear(path.Text() + ".dense", width, width, true);
    model.pooler_weight = dense.tensor("weight");
    model.pooler_bias = dense.tensor("bias");
  }
  weights.CheckAllRead();
  return model;
}

}  // namespace seqfuse::models
