#include "models/classifier.h"

namespace seqfuse {

using models::Classifier;

ClassifierModel::ClassifierModel(const std::filesystem::path& folder,
                                 const ClassifierModelOptions& options)
    : classifier_(NamingErrors(Classifier::kName, [&] {
        return std::make_shared<Classifier>(Classifier::Load(folder, options));
      })) {}

Array ClassifierModel::operator()(const TokenBatch& batch, Scores scores, int threads) const {
  const Array y(DType::kFloat32, classifier_->OutputShape(batch));
  (*this)(batch, scores, y, {.threads = threads});
  return y;
}

void ClassifierModel::operator()(const TokenBatch& batch, Scores scores, const Tensor& y,
                                 const Handle& handle) const {
  NamingErrors(Classifier::kName, [&] {
    classifier_->takes_ids.get();
    classifier_->Score(batch, scores, y, handle);
  });
}

const std::vector<std::string>& ClassifierModel::labels() const& { return classifier_->labels; }
bool ClassifierModel::labels_tokens() const { return classifier_->readout.modes.empty(); }
int64_t ClassifierModel::max_tokens() const { return classifier_->max_tokens; }
int64_t ClassifierModel::vocabulary_size() const {
  return classifier_->transformer.vocabulary_size();
}

}  // namespace seqfuse
