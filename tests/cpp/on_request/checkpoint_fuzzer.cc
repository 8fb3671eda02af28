// Loads any bytes as a model, and runs what loads. An Error is the only way in which that may fail.
//
// The input is config.json, sentence-transformers' files and a safetensors file, with a form feed
// after all but the last. The harness mends the header's length for most inputs, or nearly every
// edit of a header would be refused for that alone.
#include <cstring>

#include "seqfuse/models.h"
#include "support/checkpoints.h"

namespace seqfuse::test {
namespace {

std::string Seed(unsigned choice) {
  const TinyEncoder encoder = choice % 2 == 0 ? TinyBert() : TinyModernBert();
  const int64_t gates = std::array{0, 0, 0, 0, 1, 3, 4}[choice % 7];
  std::string seed = encoder.config + '\f';
  for (const auto& [name, text] : SentenceFiles()) seed += text + '\f';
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
    const std::string_view text = input.substr(0, input.find('\f'));
    folder.Write(name, text);
    input.remove_prefix(std::min(input.size(), text.size() + 1));
  };
  write("config.json");
  for (const auto& [name, text] : SentenceFiles()) write(name);
  std::string weights(input);
  if (const size_t end = weights.find("]}}", 8); end != weights.npos && weights[7] == 0) {
    const uint64_t length = end + 3 - 8;
    std::memcpy(weights.data(), &length, sizeof(length));
  }
  const std::filesystem::path file = folder.Write("model.safetensors", weights);

  try {
    const EncoderModel model(folder.path(), {.precision = precision, .prepared_text = true});
    const int64_t ids[] = {0, 1, 2, 3, 2, 1}, mask[] = {1, 0, 1, 1, 1, 0};
    model.Embed({Tensor(ids, {2, 3}), Tensor(mask, {2, 3})}, 1);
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
