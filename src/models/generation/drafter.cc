#include "models/generation/drafter.h"

#include <algorithm>
#include <bit>

namespace seqfuse::models {
namespace {

// What one more row adds to a step of one. Most of that step is spent on reading the weights.
constexpr double kRowCost = 0.12;

constexpr float kFading = 0.97f;  // Of a record, at each guess.

size_t RecordFor(int64_t matched) {
  return std::bit_width(uint64_t(std::min<int64_t>(matched, 9) - 1));
}

}  // namespace

void Drafter::Follow(std::span<const int64_t> text) {
  if (matched_ == 0) return Search(text);
  const bool right = text[source_] == text.back();
  Record& record = records_[RecordFor(matched_)];
  record = {kFading * record.right + float(right), kFading * record.made + 1};
  if (!right) return Search(text);
  ++source_;
  ++matched_;
}

// Of equally long matches, the latest. A pass over the text costs far less than attending to it.
void Drafter::Search(std::span<const int64_t> text) {
  const int64_t size = std::ssize(text);
  matched_ = 0;
  for (int64_t end = size - 1; end > matched_ && matched_ < kLongestMatch; --end) {
    const int64_t most = std::min(end, kLongestMatch);
    int64_t length = 0;
    while (length < most && text[end - 1 - length] == text[size - 1 - length]) ++length;
    if (length > matched_) source_ = end, matched_ = length;
  }
}

// A guess counts only if all before it are right. It is added while it raises the expected tokens
// for each unit of cost.
int64_t Drafter::Draft(std::span<const int64_t> text, int64_t limit, int64_t samples,
                       std::vector<int64_t>& ids) const {
  if (matched_ == 0) return 0;
  const int64_t first = std::ssize(ids), period = std::ssize(text) - source_;
  double chance = 1, tokens = 1, cost = (1 - kRowCost) / double(samples) + kRowCost;
  int64_t count = 0;
  for (; count < std::min(limit, kLongestDraft); ++count) {
    const Record& record = records_[RecordFor(matched_ + count)];
    chance *= record.right / record.made;
    if (chance * cost <= kRowCost * tokens) break;
    tokens += chance;
    cost += kRowCost;
    ids.push_back(count < period ? text[source_ + count] : int64_t{ids[first + count - period]});
  }
  return count;
}

}  // namespace seqfuse::models
