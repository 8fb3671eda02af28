#include "support/checkpoints.h"

#include <cmath>
#include <cstdlib>
#include <fstream>

#include "base/arithmetic.h"

namespace seqfuse::test {

std::string Safetensors(const NamedShapes& tensors, std::string_view metadata) {
  std::string header = Concat(R"({"__metadata__":{)", metadata, '}');
  std::vector<float> values;
  for (const auto& [name, shape] : tensors) {
    const size_t first = values.size();
    const double scale = 1 / std::sqrt(shape[-1]);
    for (int64_t i = 0; i < CheckedProduct(shape); ++i)
      values.push_back(float(scale * std::sin(std::pow(values.size(), 1.5))));
    header += Concat(",\"", name, R"(":{"dtype":"F32","shape":)", shape, R"(,"data_offsets":[)",
                     4 * first, ',', 4 * values.size(), "]}");
  }
  header += '}';
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header +
         std::string(reinterpret_cast<const char*>(values.data()), 4 * values.size());
}

NamedShapes RecurrentShapes(int64_t gates, int64_t input, int64_t hidden, int64_t layers) {
  NamedShapes shapes;
  for (int64_t layer = 0; layer < layers; ++layer, input = hidden) {
    shapes.push_back({Concat("weight_ih_l", layer), {gates * hidden, input}});
    shapes.push_back({Concat("weight_hh_l", layer), {gates * hidden, hidden}});
    shapes.push_back({Concat("bias_ih_l", layer), {gates * hidden}});
    shapes.push_back({Concat("bias_hh_l", layer), {gates * hidden}});
  }
  return shapes;
}

namespace {

std::string Config(const char* type, const char* more) {
  return Concat(R"({"model_type":")", type, R"(","num_hidden_layers":1,"hidden_size":4,)",
                R"("num_attention_heads":2,"intermediate_size":4,"vocab_size":6,)",
                R"("max_position_embeddings":6,)", more, '}');
}

}  // namespace

TinyEncoder TinyBert() {
  NamedShapes shapes;
  for (const char* table : {"word", "position", "token_type"})
    shapes.push_back({Concat("embeddings.", table, "_embeddings.weight"), {6, 4}});
  const auto add = [&](const std::string& module) {
    shapes.push_back({module + ".weight", module.ends_with("Norm") ? Shape{4} : Shape{4, 4}});
    shapes.push_back({module + ".bias", {4}});
  };
  add("embeddings.LayerNorm");
  for (const char* module : {"attention.self.query", "attention.self.key", "attention.self.value",
                             "attention.output.dense", "attention.output.LayerNorm",
                             "intermediate.dense", "output.dense", "output.LayerNorm"}) {
    add(Concat("encoder.layer.0.", module));
  }
  return {Config("bert", R"("type_vocab_size":6,"hidden_act":"gelu","layer_norm_eps":1e-5)"),
          shapes};
}

TinyEncoder TinyModernBert() {
  return {Config("modernbert", R"("local_attention":2,"layer_types":["full_attention"],)"
                               R"("rope_parameters":{"full_attention":{"rope_theta":100}})"),
          {{"model.embeddings.tok_embeddings.weight", {6, 4}},
           {"model.embeddings.norm.weight", {4}},
           {"model.layers.0.attn.Wqkv.weight", {12, 4}},
           {"model.layers.0.attn.Wo.weight", {4, 4}},
           {"model.layers.0.mlp_norm.weight", {4}},
           {"model.layers.0.mlp.Wi.weight", {8, 4}},
           {"model.layers.0.mlp.Wo.weight", {4, 4}},
           {"model.final_norm.weight", {4}}}};
}

TinyEncoder TinyClassifier(bool labels_tokens) {
  auto [config, shapes] = TinyBert();
  config.insert(1, Concat(R"("architectures":["BertFor)", labels_tokens ? "Token" : "Sequence",
                          R"(Classification"],"id2label":{"0":"no","1":"yes"},"pad_token_id":0,)",
                          R"("problem_type":"single_label_classification",)",
                          R"("sentence_transformers":{"activation_fn":"torch.nn.Sigmoid"},)"));
  shapes.insert(shapes.end(), {{"pooler.dense.weight", {4, 4}},
                               {"pooler.dense.bias", {4}},
                               {"classifier.weight", {2, 4}},
                               {"classifier.bias", {2}}});
  return {config, shapes};
}

std::vector<std::pair<const char*, std::string>> CrossEncoderFiles() {
  return {{"modules.json", R"([{"type":"sentence_transformers.Transformer","path":""},)"
                           R"({"type":"sentence_transformers.Pooling","path":"pooling"},)"
                           R"({"type":"sentence_transformers.LayerNorm","path":"norm"},)"
                           R"({"type":"sentence_transformers.Dense","path":"dense"}])"},
          {"pooling/config.json", R"({"pooling_mode":["cls","weightedmean"]})"},
          {"config_sentence_transformers.json",
           R"({"model_type":"CrossEncoder","activation_fn":"torch.nn.Tanh"})"},
          {"dense/config.json", R"({"activation_function":"torch.nn.GELU","bias":false,)"
                                R"("use_residual":true,"module_output_name":"scores"})"},
          {"dense/model.safetensors",
           Safetensors({{"linear.weight", {1, 8}}, {"residual.weight", {1, 8}}})},
          {"norm/model.safetensors", Safetensors({{"norm.weight", {8}}, {"norm.bias", {8}}})}};
}

std::vector<std::pair<const char*, std::string>> SentenceFiles() {
  return {{"modules.json", R"([{"type":"sentence_transformers.Transformer","path":""},)"
                           R"({"type":"sentence_transformers.Pooling","path":"pooling"},)"
                           R"({"type":"sentence_transformers.Normalize","path":"none"}])"},
          {"pooling/config.json", R"({"pooling_mode_max_tokens":true,"include_prompt":true})"},
          {"sentence_bert_config.json",
           R"({"max_seq_length":5,"do_lower_case":true,"config_args":{"use_cache":false},)"
           R"("modality_config":{"text":{"method_output_name":["last_hidden_state"]}}})"},
          {"tokenizer_config.json", R"({"model_max_length":1e30,"do_lower_case":true})"},
          {"config_sentence_transformers.json",
           R"({"truncate_dim":3,"prompts":{"q":"\"q\": "},"default_prompt_name":"q",)"
           R"("losses":[NaN,-Infinity,1e999]})"}};
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "seqfuse-XXXXXX";
  Require(mkdtemp(pattern.data()) != nullptr, "cannot make ", pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TemporaryFolder::Write(const char* name, std::string_view bytes) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  std::filesystem::remove(path_ / name);  // Some file systems flush a file that is overwritten.
  std::ofstream(path_ / name, std::ios::binary) << bytes;
  return path_ / name;
}

}  // namespace seqfuse::test
