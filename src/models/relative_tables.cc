#include "models/relative_tables.h"

#include <cmath>

#include "seqfuse/layer_norm.h"
#include "seqfuse/linear.h"
#include "seqfuse/multi_head_attention.h"

namespace seqfuse::models {
namespace {

constexpr int64_t kMostPositions = 1 << 20;  // Each takes memory that no stored tensor bounds.

// Some settings are a list of words, or a text with bars between them.
bool Lists(const Json& words, std::string_view word) {
  if (!words) return false;
  for (int64_t i = 0; !words.is_text() && i < words.size(); ++i) {
    if (words.At(i).Text() == word) return true;
  }
  if (!words.is_text()) return false;
  std::string text = words.Text();
  for (char& letter : text) letter = letter == '|' ? ' ' : char(std::tolower(uint8_t(letter)));
  return detail::Mentions(text, word);
}

// A config gives -1 for these.
std::optional<int64_t> IfPositive(const Json& size) {
  if (!size || size.Number() <= 0) return std::nullopt;
  return size.Integer(kSizes);
}

}  // namespace

// The logarithms are in float32, as transformers' are, since rounding them up magnifies an error.
Array LogBuckets(int64_t span, std::optional<int64_t> farthest, int64_t reach) {
  const int64_t near = span / 2;
  const Array buckets(DType::kInt64, {2 * reach + 1});
  for (int64_t distance = 0; distance <= reach; ++distance) {
    int64_t steps = distance;
    if (farthest && distance > near) {
      const float share = std::log(float(distance) / float(near)) /
                          std::log(float(double(*farthest - 1) / double(near)));
      steps = near + static_cast<int64_t>(std::ceil(share * float(near - 1)));
    }
    buckets.at<int64_t>(reach - distance) = std::min(span + steps, 2 * span - 1);
    buckets.at<int64_t>(reach + distance) = std::max<int64_t>(span - steps, 0);
  }
  return buckets;
}

RelativeTables::RelativeTables(const Family& family, Weights& weights, std::vector<Array>& memory)
    : family_(family), weights_(weights), memory_(memory) {
  const Json path = family.model["relative_embeddings"];
  if (!path) return;
  const int64_t width = family.Size("d_model");
  const int64_t positions = family.Setting("positions").Integer({1, kMostPositions + 1});
  const int64_t farthest = IfPositive(family.Setting("farthest")).value_or(positions);
  const std::optional<int64_t> buckets = IfPositive(family.Setting("buckets"));
  const int64_t span = buckets.value_or(farthest);
  Require(!buckets || (span >= 2 && span / 2 < farthest - 1), family.Setting("buckets").name(),
          " must be from 2 to ", 2 * farthest - 3, ", got ", span);

  embeddings_ = weights.Read({path.Text() + ".weight", Parameter::kFleeting, {2 * span, width}});
  if (Lists(family.Setting("relative_norms"), "layer_norm")) {
    const Stack norm({Reader(family, weights).Norm(family.model["relative_norm"].Text(), width)});
    embeddings_ = norm.Call({.x = embeddings_});
  }
  buckets_ = memory.emplace_back(
      LogBuckets(span, buckets ? std::optional(farthest) : std::nullopt, positions - 1));
}

void RelativeTables::GiveTo(Block& attention, int64_t layer) {
  if (!embeddings_) return;
  const Json facts = family_.layout["attention"];
  const bool shares = family_.Setting("shares_projections").FlagOr(false);
  MultiHeadAttentionOptions& options = attention.options<MultiHeadAttention>();
  const int64_t head_dim = options.head_dim.value_or(0), width = options.n_heads * head_dim;
  int terms = 1;
  facts["relative"].ForEachMember([&](const std::string& slot, const Json& term) {
    if (!Lists(family_.Setting("relative_terms"), term["name"].Text())) return;
    const std::string path = family_.LayerPath(layer) + term[shares ? "shared" : "own"].Text();
    const Array& table = memory_.emplace_back(weights_.dtype(), Shape{embeddings_.shape[0], width});
    Linear::Call({.x = embeddings_,
                  .weight = weights_.Read(
                      {path + ".weight", Parameter::kFleeting, {width, options.d_model}}),
                  .bias = weights_.Read({path + ".bias", Parameter::kFleeting, {width}}),
                  .y = table});
    attention.tensor(slot) = table;
    attention.tensor("relative_buckets") = buckets_;
    ++terms;
  });
  options.scale = 1 / std::sqrt(double(terms * head_dim));
}

}  // namespace seqfuse::models
