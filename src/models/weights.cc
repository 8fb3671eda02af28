#include "models/weights.h"

#include "models/probe.h"

namespace seqfuse::models {
namespace {

Shape StoredShape(const Parameter& parameter) {
  const Shape& shape = parameter.shape;
  return parameter.use == Parameter::kInOutMatrix ? Shape{shape[1], shape[0]} : shape;
}

}  // namespace

CheckpointWeights::CheckpointWeights(const std::filesystem::path& folder, const Family& family,
                                     Precision precision)
    : checkpoint_(Checkpoint::OfFolder(folder)), paths_(family.model), precision_(precision) {
  if (const Json renamed = paths_["renamed"]) {
    renamed.ForEachMember([&](const std::string& stored, const Json& modules) {
      std::vector<std::string> parts;
      parts.reserve(modules.size());
      for (int64_t i = 0; i < modules.size(); ++i) parts.push_back(modules.At(i).Text());
      checkpoint_.Rename(stored, parts);
    });
  }
  const std::string landmark =
      family.LayerPath(0) + family.layout["attention"]["linears"]["output_*"].Text() + ".weight";
  const std::vector<std::string> prefixes = checkpoint_.PrefixesOf(landmark);
  Require(!prefixes.empty(), checkpoint_.name(), " has no tensor named ", landmark);
  Require(prefixes.size() == 1, checkpoint_.name(), " holds several ",
          family.is_causal() ? "decoders" : "encoders", ", under ", Listed(prefixes));
  prefix_ = prefixes[0];
  if (precision == Precision::kInt4) input_sizes_ = Probe(family, *this);
}

std::string CheckpointWeights::StoredName(const std::string& name) const {
  if (name.starts_with('/')) {
    const size_t outer = prefix_.empty() ? 0 : prefix_.rfind('.', prefix_.size() - 2) + 1;
    return prefix_.substr(0, outer) + name.substr(1);
  }
  // Checkpoints that came from TensorFlow have its names for a norm's parameters.
  const std::string module = prefix_ + name.substr(0, name.rfind('.'));
  const std::string old = module + (name.ends_with(".bias") ? ".beta" : ".gamma");
  return checkpoint_.Has(old) ? old : prefix_ + name;
}

bool CheckpointWeights::Has(const std::string& name) const {
  return checkpoint_.Has(StoredName(name));
}

Tensor CheckpointWeights::Read(const Parameter& parameter) {
  if (!parameter.is_expected) return {};
  const std::string name = StoredName(parameter.name);
  const Shape& shape = parameter.shape;
  switch (parameter.use) {
    case Parameter::kVector:
      return copies_->emplace_back(checkpoint_.Dense(name, shape));
    case Parameter::kFleeting:
      return fleeting_.emplace_back(checkpoint_.Dense(name, shape));
    case Parameter::kTiedTable:
      if (precision_ == Precision::kInt4) return Read({parameter.name, Parameter::kHead, shape});
      [[fallthrough]];
    case Parameter::kTable:
      return copies_->emplace_back(checkpoint_.Dense(name, shape, DType::kNone));
    case Parameter::kHead:
      return copies_->emplace_back(
          checkpoint_.Packed(name, shape, std::min(precision_, Precision::kInt8)));
    default:
      return copies_->emplace_back(checkpoint_.Packed(name, StoredShape(parameter), precision_,
                                                      parameter.use == Parameter::kInOutMatrix,
                                                      input_sizes_[parameter.name]));
  }
}

Tensor CheckpointWeights::View(const Parameter& parameter) {
  if (!parameter.is_expected) return {};
  const Tensor stored = checkpoint_.View(StoredName(parameter.name), StoredShape(parameter));
  return parameter.use == Parameter::kInOutMatrix ? stored.Transposed() : stored;
}

// Heads and a pooler that is not asked for may be left, and so may buffers.
void CheckpointWeights::CheckAllRead() const {
  const std::string words = paths_["words"].Text();
  const std::string embeddings = prefix_ + words.substr(0, words.find('.'));
  const std::string layers = prefix_ + paths_["layers"].Text() + '.';
  const Json buffers = paths_["buffers"];
  const auto unread = checkpoint_.Unread([&](std::string_view name) {
    for (int64_t i = 0; buffers && i < buffers.size(); ++i) {
      if (name.ends_with(buffers.At(i).Text())) return false;
    }
    return name.starts_with(layers) || name.starts_with(embeddings);
  });
  if (!unread) return;
  Fail<ErrorCode::kUnimplemented>(checkpoint_.name(), " holds ", *unread,
                                  ", for which this model has no place");
}

}  // namespace seqfuse::models
