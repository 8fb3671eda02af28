#include "ops/stack/selection.h"

#include <numeric>

#include "seqfuse/embedding.h"

namespace seqfuse::detail {
namespace {

using Attention = MultiHeadAttentionTensors;

// With fewer, a product's time goes to reading its weight, however many rows it has. The rest are
// gathered, which takes a share of the time too.
constexpr int64_t LeastSparedOf(int64_t rows) { return std::max<int64_t>(32, rows / 8); }

// Whether it gives the same bits as cross attention from some of its tokens to others. Nothing in
// it may depend on where a token lies, and its keys must come from the hidden states as they are.
// In int8, only self attention rounds its scores.
bool MayCross(const Attention& a, const MultiHeadAttentionOptions& options) {
  for (const Slot& slot : MultiHeadAttention::description().slots) {
    const Tensor& tensor = slot.In(&a)[0];
    if (!tensor || &tensor == &a.query || &tensor == &a.y || slot.has(kLengths)) continue;
    if (!slot.has(kLearned) || slot.has(kBroadcast) || slot.has(kCpuOnly)) return false;
    if (tensor.format.precision >= Precision::kInt8) return false;
  }
  const Tensor& x = a.query;
  return !(options.causal || options.window_left || options.window_right || options.training ||
           options.normalize_before) &&
         (x.shape[0] == 1 || x.strides[0] == x.shape[1] * x.strides[1]);
}

}  // namespace

void Selection::Narrow(Attention& a, const MultiHeadAttentionOptions& options, bool is_last) {
  const Tensor x = a.query;
  const int64_t all = x.shape[0] * x.shape[1], width = x.shape[2];
  const auto spares = [&](const Tensor& rows) {
    return rows && Range{1, all - LeastSparedOf(all) + 1}.contains(rows.size()) &&
           MayCross(a, options);
  };
  const bool picks_queries = is_last && spares(t_.rows), picks_keys = spares(t_.key_rows);
  if (picks_keys) {
    if (!keys_.rows) keys_ = BySample(t_.key_rows);
    if (!gathered_keys_ || gathered_keys_.shape[2] != width)
      gathered_keys_ = context_.Scratch(x.dtype, {1, t_.key_rows.size(), width});
    Gather(x, keys_.rows, gathered_keys_);
    a.key = gathered_keys_, a.key_offsets = keys_.offsets;
  } else if (t_.key_rows) {
    Require(!a.hide_keys, "key_rows excludes hide_keys");
    a.hide_keys = HiddenKeys();
  }
  if (!picks_queries) return;

  if (!picks_keys) a.key = x, a.key_lengths = a.query_lengths, a.key_offsets = a.query_offsets;
  queries_ = BySample(t_.rows);
  a.query = context_.Scratch(x.dtype, {1, t_.rows.size(), width});
  Gather(x, queries_.rows, a.query);
  a.query_lengths = {}, a.query_offsets = queries_.offsets;
  a.y = {a.y.data, a.y.dtype, a.query.shape, {}, a.y.device};
}

void Selection::TakeRows(const Tensor& output, const Tensor& y) {
  Gather(output, queries_.places ? queries_.places : t_.rows, y);
}

// A counting sort, which keeps a sample's rows in their order.
Selection::Grouped Selection::BySample(const Tensor& rows) {
  const Sequences tokens = t_.Tokens();
  const int64_t count = rows.size(), samples = tokens.count();
  Grouped grouped = {context_.Scratch(DType::kInt64, {count}),
                     context_.Scratch(DType::kInt64, {samples + 1}),
                     context_.Scratch(DType::kInt64, {count})};
  if (context_.planning()) return grouped;
  const auto sample_of = [&](int64_t row) {
    if (!t_.token_offsets) return row / tokens.positions;
    int64_t first = 0;  // The last sample that starts at or before the row is in [first, end).
    for (int64_t end = samples; end - first > 1;) {
      const int64_t middle = (first + end) / 2;
      (IndexAt(t_.token_offsets, middle) <= row ? first : end) = middle;
    }
    return first;
  };
  int64_t* offsets = grouped.offsets.pointer<int64_t>();
  std::fill_n(offsets, samples + 1, 0);
  for (int64_t i = 0; i < count; ++i) ++offsets[sample_of(IndexAt(rows, i))];
  std::partial_sum(offsets, offsets + samples + 1, offsets);
  for (int64_t i = count - 1; i >= 0; --i) {
    const int64_t row = IndexAt(rows, i), place = --offsets[sample_of(row)];
    grouped.rows.at<int64_t>(place) = row;
    grouped.places.at<int64_t>(i) = place;
  }
  return grouped;
}

void Selection::Gather(const Tensor& hidden, const Tensor& rows, const Tensor& y) {
  Tensor table = hidden.Select(0, 0);
  table.shape[0] = hidden.shape[0] * hidden.shape[1];
  context_.Run<Embedding>({.indices = rows.Unsqueezed(0), .weight = table, .y = y});
}

const Tensor& Selection::HiddenKeys() {
  if (hidden_keys_) return hidden_keys_;
  hidden_keys_ = context_.Scratch(DType::kBool, {t_.Tokens().batch, t_.Tokens().positions});
  if (context_.planning()) return hidden_keys_;
  bool* hidden = hidden_keys_.pointer<bool>();
  std::fill_n(hidden, hidden_keys_.size(), true);
  for (int64_t i = 0; i < t_.key_rows.size(); ++i) hidden[IndexAt(t_.key_rows, i)] = false;
  return hidden_keys_;
}

}  // namespace seqfuse::detail
