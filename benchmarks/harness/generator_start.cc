// Loads a language model in int8, and generates 128 tokens after 32. Prints the seconds until it
// was loaded and until its first token, and then the peak memory in KiB: without drafts, and with
// them. The prompt is nonsense, which SmolLM2 answers with a loop, so the drafts are as long as
// they get.
#include <seqfuse/generator.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <numeric>

static void PrintPeakMemory() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  status >> word;
  std::cout << word << '\n';
}

int main(int argc, char** argv) try {
  using namespace seqfuse;
  const auto start = std::chrono::steady_clock::now();
  const auto print_time = [&] {
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    std::cout << seconds.count() << '\n';
  };
  if (argc != 2) throw std::invalid_argument("usage: seqfuse_generator_start FOLDER");
  const GeneratorModel model(argv[1], {Precision::kInt8});
  print_time();

  std::vector<int64_t> ids(32);
  std::iota(ids.begin(), ids.end(), 1000);
  GenerateOptions options = {
      .max_new_tokens = 128, .end_tokens = std::vector<int64_t>(), .draft = false};
  Generation generation(model, {ids, options});
  generation.Step();
  print_time();
  while (!generation.done()) generation.Step();
  PrintPeakMemory();

  options.draft = true;
  model.Generate(ids, options);
  PrintPeakMemory();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
