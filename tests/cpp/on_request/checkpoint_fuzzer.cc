// Loads any bytes as a model, and runs what loads. An Error is the only way in which that may fail.
//
// The input is config.json, generation_config.json, sentence-transformers' files and a safetensors
// file, with form feeds after all but the last. The harness mends the header's length for most
// inputs, or nearly every edit of a header would be refused for that alone.
#include <cstring>
#include <map>

#include "seqfuse/checkpoint.h"
#include "seqfuse/generator.h"
#include "seqfuse/models.h"
#include "support/tiny_decoder.h"

namespace seqfuse::test {
namespace {

constexpr const char* kBetweenFiles = "\f\f\f";  // A module's weights may hold a single one.
constexpr const char* kGenerationDefaults =
    R"({"do_sample":true,"temperature":0.7,"top_k":4,"top_p":0.9,"min_p":0.05,"num_beams":1,)"
    R"("repetition_penalty":1.1,"eos_token_id":[5,7],"max_length":9,"suppress_tokens":[]})";
constexpr const char* kRotaryScalings[] = {
    R"("type":"linear")", R"("type":"dynamic")", R"("type":"yarn","beta_fast":32,"mscale":1)",
    R"("type":"llama3","low_freq_factor":1,"high_freq_factor":4)",
    R"("type":"longrope","short_factor":[1,1],"long_factor":[2,3])"};

TinyEncoder TransformerSeed(unsigned choice) {
  if (choice % 11 < 4) return TinyClassifier(choice % 11 == 0);
  if (choice % 3 < 2) return choice % 3 == 0 ? TinyBert() : TinyModernBert();
  return TinyLlama(8, 6, 12,
                   Concat(R"(,"rope_scaling":{"factor":2,"original_max_position_embeddings":4,)",
                          kRotaryScalings[choice % 5], '}'));
}

// An embedder's or a cross-encoder's, under the same names.
std::map<std::string, std::string> ModuleFiles(bool is_cross_encoder) {
  std::map<std::string, std::string> files;
  for (const auto& [name, text] : SentenceFiles()) files[name] = text;
  for (const auto& [name, text] : CrossEncoderFiles()) {
    if (is_cross_encoder || !files.contains(name)) files[name] = text;
  }
  return files;
}

std::string Seed(unsigned choice) {
  const TinyEncoder encoder = TransformerSeed(choice);
  const int64_t gates = std::array{0, 0, 0, 0, 1, 3, 4}[choice % 7];
  std::string seed = encoder.config + kBetweenFiles + kGenerationDefaults + kBetweenFiles;
  for (const auto& [name, text] : ModuleFiles(choice % 4 == 0)) seed += text + kBetweenFiles;
  if (gates == 0) return seed + Safetensors(encoder.tensors);
  NamedShapes shapes = RecurrentShapes(gates, 2, 3, 2);
  shapes.back().first = "_extra_state";  // Its place goes to a tie.
  shapes.back().second = {6};
  seed += Safetensors(shapes, R"("bias_hh_l1":"bias_hh_l0")");
  const float record[6] = {0, float(gates == 3), float(gates == 4), 0, -0.5f, 0.5f};
  std::memcpy(seed.data() + seed.size() - sizeof(record), record, sizeof(record));
  return seed;
}

void Fuzz(std::string_view input) {
  static const TemporaryFolder folder;
  const auto precision = static_cast<Precision>(input.size() % 3);
  const auto write = [&](const char* name) {
    const std::string_view text = input.substr(0, input.find(kBetweenFiles));
    folder.Write(name, text);
    input.remove_prefix(std::min(input.size(), text.size() + std::strlen(kBetweenFiles)));
  };
  write("config.json");
  write("generation_config.json");
  static const auto modules = ModuleFiles(false);
  for (const auto& [name, text] : modules) write(name.c_str());
  std::string weights(input);
  if (const size_t end = weights.find("]}}", 8); end != weights.npos && weights[7] == 0) {
    const uint64_t length = end + 3 - 8;
    std::memcpy(weights.data(), &length, sizeof(length));
  }
  const std::filesystem::path file = folder.Write("model.safetensors", weights);

  try {
    const EncoderModel model(folder.path(), {.precision = precision, .prepared_text = true});
    const int64_t ids[] = {0, 1, 2, 3, 2, 1}, mask[] = {1, 0, 1, 1, 1, 0};
    model.Embed({.input_ids = {ids, {2, 3}}, .attention_mask = {mask, {2, 3}}, .prompt_tokens = 1},
                1);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  try {
    const ClassifierModel model(folder.path(), {.precision = precision, .prepared_text = true});
    const int64_t ids[] = {0, 1, 2, 3, 2, 1}, mask[] = {1, 0, 1, 0, 0, 0};
    for (const Scores scores : {Scores::kProbabilities, Scores::kRelevance})
      model({Tensor(ids, {2, 3}), Tensor(mask, {2, 3})}, scores, 1);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  try {
    const Checkpoint tensors(file);
    for (const std::string& name : tensors.names()) {
      if (const Array copy = tensors.Read(name); copy.ndim() == 2)
        tensors.ReadPacked(name, precision);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  try {
    const GeneratorModel model(folder.path(), {.precision = precision});
    const int64_t ids[] = {0, 1, 2, 0, 1};
    const GenerateOptions options = {.max_new_tokens = 4, .seed = 0};
    const Prompt prompts[] = {{ids, options}, {std::span(ids).first(2), options}};
    model.Generate(prompts, {.threads = 1});
    for (const Prompt& prompt : prompts) model.Generate(prompt.ids, options, {.threads = 1});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  try {
    const RecurrentModel model(file, {.precision = precision, .nonlinearity = Nonlinearity::kTanh});
    std::vector<float> x(2 * model.sizes().input_size), y(2 * model.sizes().output_size());
    model(Tensor(x.data(), {2, model.sizes().input_size}), 1);
    RecurrentStream(model, 2)(x, y);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace
}  // namespace seqfuse::test

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

// Now and then it starts again from a valid checkpoint, so that it needs no corpus.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  if (seed % 64 != 0) return LLVMFuzzerMutate(data, size, room);
  return seqfuse::test::Seed(seed / 64).copy(reinterpret_cast<char*>(data), room);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  seqfuse::test::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
