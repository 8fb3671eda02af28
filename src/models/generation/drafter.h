// Guesses at a sample's next tokens, for the model to check all in one step.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace seqfuse::models {

// It finds the longest earlier match of the text's end, and guesses that the text goes on as it did
// there. Each new token shows whether that guess was right, even if it was never drafted. So the
// drafter learns for nothing how far to trust a match of each length, in this very text.
class Drafter {
 public:
  static constexpr int64_t kLongestDraft = 31;

  explicit Drafter(std::span<const int64_t> text) { Search(text); }

  // `text` has gained one token.
  void Follow(std::span<const int64_t> text);
  // Appends to `ids` the guesses that are worth their rows, and returns how many: at most `limit`.
  // `samples` share the step.
  int64_t Draft(std::span<const int64_t> text, int64_t limit, int64_t samples,
                std::vector<int64_t>& ids) const;

 private:
  static constexpr int64_t kLongestMatch = 16;  // Longer ones count as this.

  // Of the recent guesses from matches of about one length.
  struct Record {
    float right;
    float made;
  };

  void Search(std::span<const int64_t> text);

  int64_t source_ = 0;   // Where the guess is in the text.
  int64_t matched_ = 0;  // So many tokens before it are the same as the text's last.
  // For matches of 1, 2, 3 to 4, 5 to 8, and more. They start from what is usual in prose.
  std::array<Record, 5> records_ = {{{0.6f, 6}, {1, 4}, {1.6f, 4}, {2.6f, 4}, {3.4f, 4}}};
};

}  // namespace seqfuse::models
