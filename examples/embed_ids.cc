// Prints the embedding of some token ids. For MiniLM, "hello world" is 101 7592 2088 102.
#include <seqfuse/models.h>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: embed_ids FOLDER ID...");
  std::vector<int64_t> ids;
  for (int i = 2; i < argc; ++i) ids.push_back(std::stoll(argv[i]));

  const seqfuse::EncoderModel model(argv[1]);
  const seqfuse::Array embedding = model.Embed({.input_ids = {ids.data(), {std::ssize(ids)}}});

  for (int64_t i = 0; i < model.embedding_size(); ++i)
    std::cout << embedding.at<float>(0, i) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
