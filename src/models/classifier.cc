#include "models/classifier.h"

#include <cctype>
#include <cmath>

#include "models/pooling.h"

namespace seqfuse::models {
namespace {

struct Task {
  const char* name;    // In a head's entry in families.json.
  const char* ending;  // Of its classes' names in transformers.
};
constexpr Task kSequence = {"sequence", "ForSequenceClassification"};
constexpr Task kToken = {"token", "ForTokenClassification"};

// The class that the checkpoint was saved from, and what it is for.
std::pair<std::string, Task> TaskOf(const Json& config) {
  const Json names = config["architectures"];
  std::vector<std::string> others;
  for (int64_t i = 0; names && i < names.size(); ++i) {
    const std::string name = names.At(i).Text();
    for (const Task& task : {kSequence, kToken}) {
      if (name.ends_with(task.ending)) return {name, task};
    }
    others.push_back(name);
  }
  Fail(names.name(), " is [", Listed(others), "], and a classifier's ends in ", kSequence.ending,
       " or ", kToken.ending, "; load this model as an encoder or a generator");
}

std::string LettersAndDigits(std::string_view text) {
  std::string kept;
  for (const unsigned char c : text) {
    if (std::isalnum(c) != 0) kept += static_cast<char>(std::tolower(c));
  }
  return kept;
}

// transformers' own classes ignore what pre-training left in a checkpoint. Any other may well use
// its other tensors, as a tagger with a CRF does.
void CheckHeadIsKnown(const Json& config, const std::string& architecture, const Task& task,
                      CheckpointWeights& weights) {
  const std::string automatic = Concat("AutoModel", task.ending);
  if (const Json code = config["auto_map"][automatic]) FailToSupport(code, "the model's own code");
  if (LettersAndDigits(architecture) == LettersAndDigits(config["model_type"].Text() + task.ending))
    return;
  const auto unread = weights.checkpoint().Unread([](std::string_view name) {
    return !name.ends_with("_ids") && name.find("pooler.") == name.npos;
  });
  if (!unread) return;
  Fail<ErrorCode::kUnimplemented>(weights.checkpoint().name(), " holds ", *unread, ", and seqfuse ",
                                  "does not know what a ", architecture, " does with it");
}

// A value of a head's entry, or else the config's field that the entry names under "<key>_field".
Json ValueOrField(const Family& family, const Json& entry, const std::string& key) {
  const Json field = entry[key + "_field"];
  return field && family.config[field.Text()] ? family.config[field.Text()] : entry[key];
}

Readout FamilysReadout(const Family& family, CheckpointWeights& weights, int64_t hidden_size) {
  const auto [architecture, task] = TaskOf(family.config);
  if (!family.model["heads"]) FailToSupport(family.config["architectures"], architecture);
  const Json entry = Resolved(family.facts["heads"], family.model["heads"].Text());
  Readout readout = {.head = Head(hidden_size)};
  if (std::string_view(task.name) == kSequence.name) {
    const Json mode = ValueOrField(family, entry, "pooling");
    readout.modes = {NamingErrors(mode.name(), [&] { return PoolingNamed(mode.Text()); })};
    if (const Json id = family.config["pad_token_id"]; id && id.Number() >= 0)
      readout.padding_id = id.Integer({0, kSizes.end});
  }
  const Json layers = entry[entry.Has("any_task") ? "any_task" : task.name];
  for (int64_t i = 0; i < layers.size(); ++i) {
    const Json layer = layers.At(i), linear = layer["linear"];
    const std::string path = (linear ? linear : layer["norm"]).Text();
    const bool has_bias = ValueOrField(family, layer, "bias").FlagOr(true);
    const Head::Names names = {weights.StoredName(path + ".weight"),
                               has_bias ? weights.StoredName(path + ".bias") : ""};
    if (!linear) {
      readout.head.AddLayerNorm(weights.checkpoint(), names, family.Setting("epsilon").Positive());
      continue;
    }
    const Json activation = ValueOrField(family, layer, "activation");
    readout.head.AddLinear(
        weights.checkpoint(), names,
        activation ? ActivationNamed(family.Activation(activation).Text()) : Activation::kNone);
  }
  CheckHeadIsKnown(family.config, architecture, task, weights);
  return readout;
}

std::vector<std::string> LabelsOf(const Json& names, int64_t count) {
  Require(!names[std::to_string(count)], names.name(), " has more labels than the head's ", count);
  std::vector<std::string> labels;
  for (int64_t i = 0; i < count; ++i) {
    const Json name = names[std::to_string(i)];
    Require(name || !names, name.name(), " is missing, and the head has ", count, " outputs");
    labels.push_back(!name ? Concat("LABEL_", i) : name.is_text() ? name.Text() : name.Dump());
  }
  return labels;
}

// As transformers' pipelines choose.
Squashing ToProbabilities(const Json& config, const Readout& readout) {
  if (readout.modes.empty()) return Squashing::kSoftmax;
  const std::string problem = config["problem_type"].TextOr("");
  if (problem == "regression") return Squashing::kNone;
  const bool is_each_apart =
      problem == "multi_label_classification" || readout.head.output_size() == 1;
  return is_each_apart ? Squashing::kSigmoid : Squashing::kSoftmax;
}

// As sentence-transformers' CrossEncoder chooses. It has kept the choice in three places.
Squashing ToRelevance(const SentenceFolder& sentence, const Json& config, int64_t labels) {
  for (const Json& path :
       {sentence.settings()["activation_fn"], config["sentence_transformers"]["activation_fn"],
        config["sbert_ce_default_activation_function"]}) {
    if (!path) continue;
    const Activation activation = ActivationOfClass(path);
    if (activation == Activation::kNone) return Squashing::kNone;
    if (activation == Activation::kSigmoid) return Squashing::kSigmoid;
    if (activation == Activation::kTanh) return Squashing::kTanh;
    FailToSupport(path, path.Text());
  }
  return labels == 1 ? Squashing::kSigmoid : Squashing::kNone;
}

void Squash(Squashing squashing, std::span<float> logits) {
  if (squashing == Squashing::kSigmoid) {
    for (float& value : logits) value = 1 / (1 + std::exp(-value));
  } else if (squashing == Squashing::kTanh) {
    for (float& value : logits) value = std::tanh(value);
  } else if (squashing == Squashing::kSoftmax) {
    const float largest = std::ranges::max(logits);
    float total = 0;
    for (float& value : logits) total += value = std::exp(value - largest);
    for (float& value : logits) value /= total;
  }
}

}  // namespace

Classifier Classifier::Load(const std::filesystem::path& folder,
                            const ClassifierModelOptions& options) {
  const SentenceFolder sentence(folder);
  const Family family(Json::Read(sentence.encoder() / "config.json"));
  const bool has_own_head = !sentence.is_cross_encoder() || sentence.HasOnlyClassifier();
  if (has_own_head) TaskOf(family.config);  // Before the weights are read.
  CheckpointWeights weights(sentence.encoder(), family, options.precision);
  const Transformer transformer(family, weights);
  const int64_t width = transformer.hidden_size();
  auto [readout, normalizes] = has_own_head
                                   ? SentenceFolder::Modules{FamilysReadout(family, weights, width)}
                                   : sentence.ReadModules(width);
  if (normalizes) readout.head.AddNormalizing();
  weights.CheckAllRead();

  const int64_t count = readout.head.output_size();
  return {.transformer = transformer,
          .max_tokens = sentence.MaxTokens(transformer.max_positions()),
          .readout = readout,
          .labels = LabelsOf(has_own_head ? family.config["id2label"] : Json(), count),
          .to_probabilities = ToProbabilities(family.config, readout),
          .to_relevance =
              Deferred<Squashing>([&] { return ToRelevance(sentence, family.config, count); }),
          .text = Deferred<TextRecipe>([&] { return sentence.ReadTextRecipe(); }),
          .takes_ids = Deferred<>([&] {
            if (!options.prepared_text) sentence.CheckTextIsUnchanged();
          })};
}

void Classifier::Score(const TokenBatch& batch, Scores scores, const Tensor& y,
                       const Handle& handle) const {
  Require(scores <= Scores::kRelevance, "scores is none of its values");
  const Squashing squashing = scores == Scores::kLogits          ? Squashing::kNone
                              : scores == Scores::kProbabilities ? to_probabilities
                                                                 : to_relevance.get();
  const int64_t prompt_tokens = readout.PromptTokens(batch);
  const Tokens tokens(transformer, batch);
  std::fill_n(DenseOutput(y, OutputShape(batch)), y.size(), 0);
  readout(transformer, handle, tokens, prompt_tokens, [&](int64_t index, std::span<float> row) {
    Squash(squashing, row);
    std::ranges::copy(row, y.pointer<float>() + index * std::ssize(row));
  });
}

Shape Classifier::OutputShape(const TokenBatch& batch) const {
  Shape shape = readout.modes.empty() ? batch.input_ids.shape : Shape{SampleCount(batch)};
  shape.push_back(std::ssize(labels));
  return shape;
}

Scores ScoresNamed(std::string_view name) {
  constexpr std::array kNames = {"logits", "probabilities", "relevance"};
  const auto* const found = std::ranges::find(kNames, name);
  if (found != kNames.end()) return static_cast<Scores>(found - kNames.begin());
  Fail("scores must be one of ", Listed({kNames.begin(), kNames.end()}), ", got '", name, "'");
}

}  // namespace seqfuse::models
