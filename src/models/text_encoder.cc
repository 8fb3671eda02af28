#include "models/text_encoder.h"

#include <bit>
#include <cmath>

#include "models/checkpoint.h"
#include "models/family.h"
#include "models/sentence_folder.h"

namespace seqfuse::models {
namespace {

using T = EncoderTensors;

// The base model's modules, under whatever prefix a task head has put them.
class Modules {
 public:
  Modules(const std::filesystem::path& folder, const Family& family, Precision precision)
      : checkpoint_(Checkpoint::OfFolder(folder)), family_(family), precision_(precision) {
    const std::string landmark = InLayer(0, family.layout["attention"]["output"]) + ".weight";
    const std::vector<std::string> prefixes = checkpoint_.PrefixesOf(landmark);
    Require(!prefixes.empty(), checkpoint_.name(), " has no tensor named ", landmark);
    Require(prefixes.size() == 1, checkpoint_.name(), " holds several encoders, under ",
            Listed(prefixes));
    prefix_ = prefixes[0];
  }

  std::string InLayer(int64_t layer, const Json& path) const {
    return Concat(family_.encoder["layers"].Text(), '.', layer, '.', path.Text());
  }

  Array Table(const Json& path, int64_t rows, int64_t width) {
    return checkpoint_.Dense(prefix_ + path.Text() + ".weight", {rows, width});
  }

  Affine Linear(const std::string& path, int64_t out, int64_t in, bool has_bias = true) {
    return {checkpoint_.Packed(prefix_ + path + ".weight", {out, in}, precision_),
            has_bias ? checkpoint_.Dense(prefix_ + path + ".bias", {out}) : Array()};
  }

  Affine Norm(const std::string& path, int64_t width) {
    const auto parameter = [&](const char* name, const char* old_name) {
      const std::string old = prefix_ + path + old_name;
      return checkpoint_.Dense(checkpoint_.Has(old) ? old : prefix_ + path + name, {width});
    };
    const bool has_shift = family_.Setting("norm_bias").FlagOr(true);
    return {parameter(".weight", ".gamma"), has_shift ? parameter(".bias", ".beta") : Array()};
  }

  // Heads and a pooler that is not asked for may be left, and so may buffers of ids.
  void CheckAllRead() const {
    const std::string words = family_.encoder["words"].Text();
    const std::string embeddings = prefix_ + words.substr(0, words.find('.'));
    const std::string layers = prefix_ + family_.encoder["layers"].Text() + '.';
    const auto unread = checkpoint_.Unread([&](std::string_view name) {
      return name.starts_with(layers) || (name.starts_with(embeddings) && !name.ends_with("_ids"));
    });
    if (!unread) return;
    Fail<ErrorCode::kUnimplemented>(checkpoint_.name(), " holds ", *unread,
                                    ", for which this model has no place");
  }

 private:
  Checkpoint checkpoint_;
  const Family& family_;
  Precision precision_;
  std::string prefix_;
};

EncoderOptions OptionsOf(const Family& family) {
  const bool pre_norm = family.layout["normalize_before"].FlagOr(false);
  EncoderOptions options = {
      .num_layers = family.Size("num_layers"),
      .d_model = family.Size("d_model"),
      .n_heads = family.Size("n_heads"),
      .activation = family.activation(),
      .epsilon = family.Setting("epsilon").Positive(),
      .normalize_before = pre_norm,
      .stacked_gate = family.layout["feed_forward"].At(0)["stacked_gate"].FlagOr(false),
      .embedding_norm = pre_norm};
  Require(options.d_model % options.n_heads == 0, family.Setting("n_heads").name(),
          " must divide the hidden size ", options.d_model, ", got ", options.n_heads);
  if (family.Setting("window")) {
    options.window_left = options.window_right = family.Reach();
    options.global_every = family.GlobalEvery();
  }
  return options;
}

void LoadTables(TextEncoder& model, Modules& modules, const Family& family, int64_t width) {
  const Json& paths = family.encoder;
  model.words = modules.Table(paths["words"], family.Size("vocabulary"), width);
  if (paths["token_types"])
    model.token_types = modules.Table(paths["token_types"], family.Size("token_types"), width);
  model.max_positions = family.Size("positions");
  if (paths["positions"])
    model.positions = modules.Table(paths["positions"], model.max_positions, width);
  if (paths["positions_skip_padding"].FlagOr(false)) {
    model.padding_id = family.Setting("padding_id").Integer({0, model.max_positions - 1});
    model.max_positions -= *model.padding_id + 1;
  }
}

// A pre-norm stack has the embeddings' norm in the place of its first block's.
void LoadLayers(TextEncoder& model, Modules& modules, const Family& family,
                const Affine& embedding_norm) {
  const auto each_layer = [&](const Json& path, TensorList T::* weights, TensorList T::* biases,
                              FunctionRef<Affine(const std::string&, int64_t)> load) {
    if (!path) return;
    std::vector<Array>& first = model.lists.emplace_back();
    std::vector<Array>& second = model.lists.emplace_back();
    for (int64_t layer = 0; layer < model.options.num_layers; ++layer) {
      const auto [weight, bias] = load(modules.InLayer(layer, path), layer);
      first.push_back(weight);
      if (bias) second.push_back(bias);
    }
    model.parameters.*weights = first;
    model.parameters.*biases = second;
  };
  const auto linear = [&](int64_t out, int64_t in, const char* bias_setting) {
    return
        [=, &modules, has_bias = family.Setting(bias_setting).FlagOr(true)](
            const std::string& path, int64_t) { return modules.Linear(path, out, in, has_bias); };
  };
  const int64_t width = model.options.d_model, hidden = family.Size("hidden");

  const Json attention = family.layout["attention"];
  const auto square = linear(width, width, "attention_bias");
  each_layer(attention["query"], &T::query_weight, &T::query_bias, square);
  each_layer(attention["key"], &T::key_weight, &T::key_bias, square);
  each_layer(attention["value"], &T::value_weight, &T::value_bias, square);
  each_layer(attention["qkv"], &T::qkv_weight, &T::qkv_bias,
             linear(3 * width, width, "attention_bias"));
  each_layer(attention["output"], &T::output_weight, &T::output_bias, square);
  each_layer(attention["norm"], &T::attention_norm_scale, &T::attention_norm_shift,
             [&](const std::string& path, int64_t layer) {
               const bool is_first = layer == 0 && model.options.embedding_norm;
               return is_first ? embedding_norm : modules.Norm(path, width);
             });

  const Json feed_forward = family.layout["feed_forward"].At(0);
  each_layer(feed_forward["first"], &T::weight1, &T::bias1,
             linear(model.options.stacked_gate ? 2 * hidden : hidden, width, "feed_forward_bias"));
  each_layer(feed_forward["gate"], &T::gate_weight, &T::gate_bias,
             linear(hidden, width, "feed_forward_bias"));
  each_layer(feed_forward["second"], &T::weight2, &T::bias2,
             linear(width, hidden, "feed_forward_bias"));
  each_layer(feed_forward["norm"], &T::feed_forward_norm_scale, &T::feed_forward_norm_shift,
             [&](const std::string& path, int64_t) { return modules.Norm(path, width); });
}

// MPNet has 16 buckets on either side: one for each distance below 8, and then two an octave.
constexpr int64_t kBuckets = 32;
int64_t BucketOf(int64_t key_minus_query) {
  const auto distance = static_cast<uint64_t>(std::min<int64_t>(std::abs(key_minus_query), 127));
  const uint64_t bucket = distance < 8 ? distance : 1 + std::bit_width(distance * distance);
  return static_cast<int64_t>(bucket) + (key_minus_query > 0 ? kBuckets / 2 : 0);
}

Array BiasByDistance(const Array& by_bucket, int64_t max_positions) {
  const Array biases(DType::kFloat32, {by_bucket.shape[1], 2 * max_positions - 1});
  for (int64_t head = 0; head < biases.shape[0]; ++head) {
    for (int64_t i = 0; i < biases.shape[1]; ++i)
      biases.at<float>(head, i) = by_bucket.at<float>(BucketOf(i + 1 - max_positions), head);
  }
  return biases;
}

// Rounded to float32 where transformers rounds, since a far position magnifies the difference.
std::vector<float> Frequencies(double base, int64_t head_dim) {
  std::vector<float> frequencies;
  for (int64_t i = 0; i < head_dim; i += 2)
    frequencies.push_back(1 / static_cast<float>(std::pow(base, float(i) / float(head_dim))));
  return frequencies;
}

}  // namespace

TextEncoder::TextEncoder(const std::filesystem::path& folder, const EncoderModelOptions& given) {
  const SentenceFolder sentence(folder);
  const Family family(Json::Read(sentence.encoder() / "config.json"));
  const Json& paths = family.encoder;
  options = OptionsOf(family);
  pooling = sentence.Recipe(given);
  Modules modules(sentence.encoder(), family, given.precision);

  const int64_t d_model = options.d_model, head_dim = d_model / options.n_heads;
  const int64_t width = paths["embedding_projection"] ? family.Size("embedding_width") : d_model;
  LoadTables(*this, modules, family, width);
  max_tokens = sentence.MaxTokens(max_positions);
  const Affine embedding_norm = modules.Norm(paths["embedding_norm"].Text(), width);
  LoadLayers(*this, modules, family, embedding_norm);
  if (width != d_model) {
    narrow_norm = embedding_norm;
    projection = modules.Linear(paths["embedding_projection"].Text(), d_model, width);
    options.stack_norm = false;
  } else {
    const Json final_norm = paths["final_norm"];
    stack_norm = final_norm ? modules.Norm(final_norm.Text(), width) : embedding_norm;
  }
  parameters.stack_norm_scale = stack_norm.weight;
  parameters.stack_norm_shift = stack_norm.bias;

  if (const Json path = paths["relative_bias"])
    bias_by_distance =
        BiasByDistance(modules.Table(path, kBuckets, options.n_heads), max_positions);
  if (paths["rotary"]) {
    Require(head_dim % 2 == 0, family.config.name(), ": rotary heads must have an even size, got ",
            head_dim);
    if (const Json rotated = family.config["head_dim"]) rotated.Integer({head_dim, head_dim + 1});
    global_frequencies = Frequencies(family.RotaryBase(true), head_dim);
    local_frequencies = Frequencies(family.RotaryBase(false), head_dim);
  }
  if (given.pooling == Pooling::kPooler) {
    Require(bool(paths["pooler"]), family.config["model_type"].Text(), " has no pooler");
    pooler = modules.Linear(paths["pooler"].Text() + ".dense", d_model, d_model);
  }
  modules.CheckAllRead();
}

}  // namespace seqfuse::models
