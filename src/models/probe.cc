#include "models/probe.h"

#include <cmath>
#include <numbers>

#include "models/front_end.h"
#include "ops/feed_forward/geometry.h"
#include "ops/formulas.h"
#include "seqfuse/layer_norm.h"
#include "seqfuse/multi_head_attention.h"

namespace seqfuse::models {
namespace {

constexpr int64_t kSamples = 4, kTokens = 64;
// These tokens are no real text, so each size is drawn towards the others by this power.
constexpr double kTrust = 0.8;

// A vocabulary lists its common words first, after its special ones. So these follow Zipf's law, in
// the even but irregular order that the golden ratio gives.
std::vector<int64_t> Ids(int64_t count, int64_t vocabulary) {
  const double first = std::min(20.0, double(vocabulary) / 2);
  std::vector<int64_t> ids(count);
  for (int64_t i = 0; i < count; ++i) {
    const double place = std::fmod(double(i * i + 1) * std::numbers::phi, 1);
    ids[i] = std::min(vocabulary - 1, int64_t(first * std::pow(double(vocabulary) / first, place)));
  }
  return ids;
}

// Hands out float32 copies, and notes the sizes of the inputs that meet them.
class Recorder : public Weights {
 public:
  explicit Recorder(Weights& source) : source_(source) {}

  DType dtype() const override { return DType::kFloat32; }
  bool Has(const std::string& name) const override { return source_.Has(name); }
  Tensor Read(const Parameter& parameter) override {
    if (parameter.use == Parameter::kTable)
      return source_.View({parameter.name, Parameter::kFleeting, parameter.shape});
    const Tensor view = source_.View(parameter);
    if (!view) return {};
    const Array copy(DType::kFloat32, view.shape);
    Copy(view, copy);
    return copies_.emplace_back(parameter.name, copy).second;
  }
  void Forget() { copies_.clear(); }

  // `inputs` is dense, with a row for each token.
  void Note(std::initializer_list<Tensor> matrices, const Tensor& inputs) {
    for (const auto& [name, copy] : copies_) {
      if (std::ranges::find(matrices, copy.data, &Tensor::data) == matrices.end()) continue;
      const int64_t width = copy.shape[1], rows = inputs.size() / width;
      std::vector<double> squares(width);
      for (const float* row = inputs.pointer<float>(); row < inputs.pointer<float>() + rows * width;
           row += width) {
        for (int64_t i = 0; i < width; ++i) squares[i] += double{row[i]} * row[i];
      }
      for (const double sum : squares)
        sizes[name].push_back(float(std::pow(sum / double(rows), kTrust / 2)));
    }
  }

  InputSizes sizes;

 private:
  Weights& source_;
  std::vector<std::pair<std::string, Array>> copies_;
};

// What a block's first products read.
Tensor Normalized(const Tensor& x, const auto& t, const auto& options) {
  if (options.norm == Norm::kNone || !options.normalize_before) return x;
  return LayerNorm::Call({.x = x, .scale = t.norm_scale, .shift = t.norm_shift},
                         {options.epsilon, options.norm == Norm::kRms, options.zero_centered})
      .y;
}

Tensor ThroughAttention(Block& block, const Tensor& x, Recorder& recorder) {
  const auto& options = block.options<MultiHeadAttention>();
  block.tensor("query") = x;
  const auto t = MultiHeadAttention::Call({}, {.save_for_backward = true},
                                          block.tensors<MultiHeadAttention>(), options);
  recorder.Note({t.query_weight, t.key_weight, t.value_weight, t.qkv_weight},
                Normalized(x, t, options));
  recorder.Note({t.output_weight}, t.saved_context);
  return t.y;
}

Tensor ThroughFeedForward(Block& block, const Tensor& x, Recorder& recorder) {
  const auto& options = block.options<FeedForward>();
  const int64_t rows = x.shape[0] * x.shape[1];
  block.tensor("x") = Tensor(x.data, x.dtype, {rows, x.shape[2]});
  const auto t =
      FeedForward::Call({}, {.save_for_backward = true}, block.tensors<FeedForward>(), options);
  recorder.Note({t.weight1, t.gate_weight}, Normalized(x, t, options));

  const FeedForwardTensors parts = Unstacked(t, options);
  const Array hidden(DType::kFloat32, parts.saved_hidden.shape);
  const auto row_of = [&](const Tensor& saved, int64_t row) {
    reference::Row values(hidden.shape[1]);
    std::copy_n(saved.pointer<float>(row), values.size(), std::begin(values));
    return values;
  };
  for (int64_t row = 0; row < rows; ++row) {
    reference::Row h = reference::Activate(
        options.activation, row_of(parts.gate_weight ? parts.saved_gate : parts.saved_hidden, row));
    if (parts.gate_weight) h *= row_of(parts.saved_hidden, row);
    std::ranges::copy(h, hidden.pointer<float>(row));
  }
  recorder.Note({t.weight2}, hidden);
  Tensor y = t.y;
  y.shape = x.shape, y.strides = x.strides;
  return y;
}

}  // namespace

InputSizes Probe(const Family& family, Weights& weights) {
  if (!family.is_causal()) return {};
  Recorder recorder(weights);
  FrontEnd front_end(family, recorder);
  Reader reader(family, recorder);
  const int64_t tokens = std::min(kTokens, front_end.max_positions());
  const std::vector<int64_t> ids = Ids(kSamples * tokens, front_end.vocabulary_size());
  const TransformerStep step = {.ids = Tensor(ids.data(), {kSamples, tokens})};
  std::vector<Array> embeddings;
  Tensor x = front_end.Prepare({}, step, embeddings).x;
  for (int64_t layer = 0; layer < family.Size("num_layers"); ++layer) {
    for (const BlockLayout& layout : BlocksOf(family.layout)) {
      recorder.Forget();
      Block block = reader.InLayer(layout, layer);
      if (layout.name == "attention") {
        std::vector<Array> angles;
        front_end.Wire(block, family);
        front_end.GiveAngles(block, family, front_end.Prepare({}, step, angles));
        x = ThroughAttention(block, x, recorder);
      } else {
        x = ThroughFeedForward(block, x, recorder);
      }
    }
  }
  return std::move(recorder.sizes);
}

}  // namespace seqfuse::models
