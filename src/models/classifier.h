// What a ClassifierModel holds, and how it is read from a folder.
#pragma once

#include "models/deferred.h"
#include "models/sentence_folder.h"

namespace seqfuse::models {

enum class Squashing : uint8_t { kNone, kSigmoid, kTanh, kSoftmax };

struct Classifier {
  static constexpr const char* kName = "classifier model";
  static Classifier Load(const std::filesystem::path& folder,
                         const ClassifierModelOptions& options);

  // The ids are of texts that have been through `text`.
  void Score(const TokenBatch& batch, Scores scores, const Tensor& y, const Handle& handle) const;
  Shape OutputShape(const TokenBatch& batch) const;

  Transformer transformer;
  int64_t max_tokens;
  Readout readout;
  std::vector<std::string> labels;
  Squashing to_probabilities;
  Deferred<Squashing> to_relevance;
  Deferred<TextRecipe> text;
  Deferred<> takes_ids;  // Or else a caller's own ids could silently give other scores.
};

// "logits", "probabilities" or "relevance". Any other name is an error.
Scores ScoresNamed(std::string_view name);

}  // namespace seqfuse::models
