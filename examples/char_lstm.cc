// Trains a character LSTM on a text file and samples from it, with no Python.
//
//   char_lstm FILE [STEPS]
#include <seqfuse/seqfuse.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <exception>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <vector>

namespace {

using namespace seqfuse;

constexpr int64_t kAlphabet = 256, kWidth = 64, kHidden = 256, kContext = 64, kBatch = 32;
constexpr LstmOptions kLstm = {.state_size = kHidden};

// Values, their gradient and Adam's two moments.
class Parameter {
 public:
  Parameter(const Shape& shape, float deviation, std::mt19937& random)
      : value(DType::kFloat32, shape),
        gradient(DType::kFloat32, shape),
        mean_(value.size()),
        square_(value.size()) {
    std::normal_distribution<float> normal(0, deviation);
    std::generate_n(value.pointer<float>(), value.size(), [&] { return normal(random); });
  }

  void Update(int step) {
    const auto rate =
        static_cast<float>(4e-3 * std::sqrt(1 - std::pow(0.99, step)) / (1 - std::pow(0.9, step)));
    auto* values = value.pointer<float>();
    const auto* slopes = gradient.pointer<float>();
    for (size_t i = 0; i < mean_.size(); ++i) {
      mean_[i] += 0.1f * (slopes[i] - mean_[i]);
      square_[i] += 0.01f * (slopes[i] * slopes[i] - square_[i]);
      values[i] -= rate * mean_[i] / (std::sqrt(square_[i]) + 1e-8f);
    }
  }

  Array value, gradient;

 private:
  std::vector<float> mean_, square_;
};

void Softmax(float* logits) {
  const float highest = *std::max_element(logits, logits + kAlphabet);
  float sum = 0;
  for (int64_t i = 0; i < kAlphabet; ++i) sum += logits[i] = std::exp(logits[i] - highest);
  for (int64_t i = 0; i < kAlphabet; ++i) logits[i] /= sum;
}

class Model {
 public:
  explicit Model(std::mt19937& random)
      : table_({kAlphabet, kWidth}, 1, random),
        lstm_({FlatLstmWeights::size(kWidth, kLstm)}, 0.05f, random),
        head_({kAlphabet, kHidden}, 0.05f, random) {}

  // `text` is [kContext + 1, kBatch]. Returns the loss in bits a character.
  double Train(const Tensor& text, int step) {
    const FlatLstmWeights weights(lstm_.value, kWidth, kLstm),
        gradients(lstm_.gradient, kWidth, kLstm);
    const Config saving = {.save_for_backward = true};
    const auto embedded =
        Embedding::Call({.indices = text.Slice(0, 0, kContext), .weight = table_.value});
    const auto recurrent = Lstm::Call({}, saving, weights.with({.x = embedded.y}), kLstm);
    const auto logits = Linear::Call({}, saving, {.x = recurrent.y, .weight = head_.value});

    // The logits become the gradient of the mean cross entropy.
    double loss = 0;
    for (int64_t token = 0; token < kContext * kBatch; ++token) {
      float* row = logits.y.pointer<float>() + token * kAlphabet;
      const int32_t next = text.pointer<int32_t>()[token + kBatch];
      Softmax(row);
      loss -= std::log2(row[next]);
      row[next] -= 1;
      for (int64_t i = 0; i < kAlphabet; ++i) row[i] /= kContext * kBatch;
    }

    const auto of_head =
        LinearBackward::Call({logits, {.x = kAllocate, .weight = head_.gradient, .y = logits.y}});
    const auto of_lstm = LstmBackward::Call(
        {recurrent, gradients.with({.x = kAllocate, .y = of_head.grad.x})}, kLstm);
    EmbeddingBackward::Call({embedded, {.weight = table_.gradient, .y = of_lstm.grad.x}});
    for (Parameter* parameter : {&table_, &lstm_, &head_}) parameter->Update(step);
    return loss / (kContext * kBatch);
  }

  // One step at a time, with the state updated in place.
  std::string Sample(int length, std::mt19937& random) const {
    const FlatLstmWeights weights(lstm_.value, kWidth, kLstm);
    std::vector<float> state(2 * kHidden);
    const Tensor h(state.data(), {1, kHidden}), c(state.data() + kHidden, {1, kHidden});
    std::string text;
    for (int32_t character = '\n'; std::ssize(text) < length;
         text += static_cast<char>(character)) {
      const auto embedded =
          Embedding::Call({.indices = Tensor(&character, {1}), .weight = table_.value});
      Lstm::Call(weights.with({.x = embedded.y, .hx = h, .cx = c, .hy = h, .cy = c}), kLstm);
      const auto logits = Linear::Call({.x = h, .weight = head_.value});
      auto* row = logits.y.pointer<float>();
      Softmax(row);
      character = std::discrete_distribution<int32_t>(row, row + kAlphabet)(random);
    }
    return text;
  }

 private:
  Parameter table_, lstm_, head_;
};

void Run(const std::string& path, int steps) {
  std::ifstream file(path, std::ios::binary);
  const std::vector<uint8_t> text(std::istreambuf_iterator<char>(file), {});
  if (std::ssize(text) <= kContext) {
    throw std::runtime_error(path + " must be a readable file of more than 64 bytes");
  }
  std::mt19937 random(text.size());
  Model model(random);
  const Array batch(DType::kInt32, {kContext + 1, kBatch});
  for (int step = 1; step <= steps; ++step) {
    for (int64_t sample = 0; sample < kBatch; ++sample) {
      const size_t start = random() % (text.size() - kContext);
      for (int64_t i = 0; i <= kContext; ++i) batch.at<int32_t>(i, sample) = text[start + i];
    }
    const double loss = model.Train(batch, step);
    if (step % 100 == 0 || step == steps)
      std::printf("step %4d: %.2f bits a character\n", step, loss);
  }
  std::printf("\n%s\n", model.Sample(600, random).c_str());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 3) throw std::runtime_error("usage: char_lstm FILE [STEPS]");
  Run(argv[1], argc == 3 ? std::stoi(argv[2]) : 1000);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
  return 1;
}
