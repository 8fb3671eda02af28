// Tiny checkpoints, as the bytes of their files.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "seqfuse/tensor.h"

namespace seqfuse::test {

using NamedShapes = std::vector<std::pair<std::string, Shape>>;

// With float32 values that are the same each time. `metadata` is the members of that object.
std::string Safetensors(const NamedShapes& tensors, std::string_view metadata = R"("format":"pt")");

// A state_dict. `gates` is 4 for an LSTM, 3 for a GRU and 1 for an RNN.
NamedShapes RecurrentShapes(int64_t gates, int64_t input, int64_t hidden, int64_t layers);

struct TinyEncoder {
  std::string config;
  NamedShapes tensors;
};
// One layer, with a hidden size of 4, and 6 words and positions.
TinyEncoder TinyBert();
TinyEncoder TinyModernBert();
// A BERT with the labels "no" and "yes", for each sample or for each token.
TinyEncoder TinyClassifier(bool labels_tokens);

// The names and the text of sentence-transformers' files, with most of the fields that we read.
// They truncate texts to 5 tokens and embeddings to 3 features, and have a default prompt.
std::vector<std::pair<const char*, std::string>> SentenceFiles();
// What changes those into a cross-encoder's, whose head is a Dense module and a norm.
std::vector<std::pair<const char*, std::string>> CrossEncoderFiles();

// It is removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path Write(const char* name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

}  // namespace seqfuse::test
