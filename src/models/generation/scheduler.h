// Takes any number of prompts through a model, and decides which tokens each step reads.
#pragma once

#include <map>

#include "models/generation/drafter.h"
#include "models/generation/generator.h"

namespace seqfuse::models {

// Each running sample has a slot in one cache, and gives it to the next prompt when it ends. A step
// is a packed batch: pieces of prompts, and the last token and the draft of each sample that has
// read its prompt.
//
// All slots have one capacity, so long samples get fewer of them. The shortest go first. One that
// outgrows its company waits again, and is read again among its like, which gives the same bits.
class Scheduler {
 public:
  struct Sample {
    Settings settings;
    std::vector<int64_t> text;  // The prompt, and then the new tokens.
    int64_t prompt_length;
    int64_t length_for_angles;  // The same, unless it has been read again for its length.
    Ending ending = Ending::kNotYet;
  };

  Scheduler(std::shared_ptr<const Generator> generator, std::span<const Prompt> prompts);
  Scheduler(const Scheduler&) = delete;
  ~Scheduler();

  void Step(const Handle& handle);
  void Stop(int64_t index);

  bool done() const { return unfinished_ == 0; }
  const Sample& sample(int64_t index) const;
  const GenerationCounts& counts() const { return counts_; }

 private:
  struct Slot {
    Sample* sample;  // Null if it has gone back to wait.
    Sampler sampler;
    Drafter drafter;
    int64_t cached = 0;  // The cache may hold more: a rejected draft, or an interrupted step's.

    bool running() const { return sample != nullptr && sample->ending == Ending::kNotYet; }
    int64_t unread() const { return std::ssize(sample->text) - cached; }
  };
  // The indices of a TransformerStep.
  struct Batch {
    std::vector<int64_t> ids, offsets, rows, prompt_lengths;
  };

  void Admit();
  Slot NewSlot(Sample& sample) const;
  bool SharesPrefix() const;
  void ResumeConversation(Slot& slot);
  void LeaveConversation() noexcept;
  void Pack();
  StackCache& PreparedCache();
  void Run(const Handle& handle, StackCache& cache);
  // Returns the count of rows that the slot had.
  int64_t Advance(Slot& slot, std::span<const int64_t> ids, int64_t first_row);
  void End(Sample& sample, Ending ending);

  std::shared_ptr<const Generator> generator_;
  const Transformer& transformer_;
  bool reuses_prefix_;
  std::vector<Sample> samples_;
  int64_t unfinished_ = 0;
  std::multimap<size_t, Sample*> waiting_;  // By their lengths.
  std::vector<Slot> slots_;
  std::optional<StackCache> cache_;
  Batch batch_;
  Array logits_;
  GenerationCounts counts_;
};

}  // namespace seqfuse::models
