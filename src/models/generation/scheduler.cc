#include "models/generation/scheduler.h"

#include <bit>

namespace seqfuse::models {
namespace {

// With so many rows the products no longer wait for memory, so more samples would only take more.
constexpr int64_t kMaxSlots = 32;
// Of all the slots together, unless there is only one. Long samples gain little from company, since
// each reads its own keys.
constexpr int64_t kMaxCachedTokens = 32'768;
// Of prompts, in one step. It bounds the scratch, and how long the other samples wait.
constexpr int64_t kChunk = 256;
// With a sliding window, a prompt can reuse a conversation that it leaves this near to its end.
constexpr int64_t kConversationRewind = 1024;

// For what a sample has, and a good many more. Each capacity needs plans of its own, so there are
// only two for each doubling.
int64_t CapacityFor(const Scheduler::Sample& sample) {
  constexpr int64_t kLeast = 64, kHeadroom = 128;
  static_assert(kHeadroom > Drafter::kLongestDraft);
  const int64_t tokens = std::min(std::ssize(sample.text) + kHeadroom, sample.settings.max_length);
  return RoundUp(tokens, std::max(kLeast, int64_t(std::bit_floor(uint64_t(tokens))) / 2));
}

size_t MostSlotsFor(const Scheduler::Sample& sample) {
  const int64_t fitting = kMaxCachedTokens / CapacityFor(sample);
  return std::bit_floor(size_t(std::clamp<int64_t>(fitting, 1, kMaxSlots)));
}

Tensor ViewOf(const std::vector<int64_t>& indices) {
  return {indices.data(), {std::ssize(indices)}};
}

}  // namespace

Scheduler::Scheduler(std::shared_ptr<const Generator> generator, std::span<const Prompt> prompts)
    : generator_(std::move(generator)),
      transformer_(generator_->transformer),
      reuses_prefix_(prompts.size() == 1 && prompts[0].options.reuse_prefix) {
  for (const Prompt& prompt : prompts) {
    const auto settings = [&] {
      return generator_->defaults.For(prompt, transformer_.output_size(),
                                      transformer_.max_positions());
    };
    Sample& sample = samples_.emplace_back(
        Sample{prompts.size() == 1 ? settings()
                                   : NamingErrors(Concat("sample ", samples_.size()), settings),
               {prompt.ids.begin(), prompt.ids.end()},
               std::ssize(prompt.ids),
               std::ssize(prompt.ids)});
    if (sample.prompt_length == sample.settings.max_length) sample.ending = Ending::kLength;
    unfinished_ += sample.ending == Ending::kNotYet;
  }
  for (Sample& sample : samples_) waiting_.emplace(sample.text.size(), &sample);
}

Scheduler::~Scheduler() { LeaveConversation(); }

const Scheduler::Sample& Scheduler::sample(int64_t index) const {
  if (!Range{0, std::ssize(samples_)}.contains(index))
    Fail<ErrorCode::kOutOfRange>("there is no sample ", index, " among ", samples_.size());
  return samples_[index];
}

void Scheduler::Stop(int64_t index) {
  if (sample(index).ending == Ending::kNotYet) End(samples_[index], Ending::kStopped);
  if (done()) LeaveConversation();
}

void Scheduler::Step(const Handle& handle) {
  if (done()) return;
  Admit();
  Pack();
  Run(handle, PreparedCache());
  ++counts_.steps;
  for (int64_t index = 0, row = 0; index < std::ssize(slots_); ++index) {
    const Range own = {batch_.offsets[index], batch_.offsets[index + 1]};
    row += Advance(slots_[index], std::span(batch_.ids).subspan(own.begin, own.size()), row);
  }
  if (done()) LeaveConversation();
}

void Scheduler::Admit() {
  for (Slot& slot : slots_) {
    if (!slot.running() || slots_.size() <= MostSlotsFor(*slot.sample)) continue;
    waiting_.emplace(slot.sample->text.size(), slot.sample);
    slot.sample = nullptr;
  }
  for (; !waiting_.empty(); waiting_.erase(waiting_.begin())) {
    Sample& sample = *waiting_.begin()->second;
    if (sample.ending != Ending::kNotYet) continue;
    const size_t most = MostSlotsFor(sample);
    if (slots_.size() > most) {
      if (std::ranges::any_of(slots_, &Slot::running)) return;
      slots_.clear();
      cache_.reset();
    }
    if (const auto free = std::ranges::find_if_not(slots_, &Slot::running); free != slots_.end()) {
      *free = NewSlot(sample);
    } else if (!cache_ && slots_.size() < most) {
      slots_.push_back(NewSlot(sample));
      if (SharesPrefix()) ResumeConversation(slots_[0]);
    } else {
      return;
    }
  }
}

Scheduler::Slot Scheduler::NewSlot(Sample& sample) const {
  return {&sample,
          {sample.settings.sampling, sample.text, sample.prompt_length, transformer_.output_size()},
          Drafter(sample.text)};
}

bool Scheduler::SharesPrefix() const {
  return reuses_prefix_ && samples_[0].length_for_angles <= transformer_.steady_length();
}

void Scheduler::ResumeConversation(Slot& slot) {
  const std::unique_ptr<Conversation> last = generator_->last.Take();
  if (!last) return;
  // The prompt's last token is always read again, for its logits.
  const std::span known = std::span(slot.sample->text).first(slot.sample->prompt_length - 1);
  const int64_t common = std::ranges::mismatch(known, last->tokens).in1 - known.begin();
  // One long conversation should not leave its memory with all the short ones after it.
  constexpr int64_t kAlwaysKept = 2048;
  if (last->cache.capacity() > std::max(kAlwaysKept, 8 * CapacityFor(*slot.sample))) return;
  if (common < last->cache.shortest_crop(0)) return;
  cache_ = std::move(last->cache);
  counts_.reused = slot.cached = common;
}

// It also frees the memory of a generation that has ended, but is kept for its tokens.
void Scheduler::LeaveConversation() noexcept {
  if (cache_ && !slots_.empty() && SharesPrefix()) {
    try {
      const std::span cached = std::span(samples_[0].text).first(slots_[0].cached);
      generator_->last.Put(std::make_unique<Conversation>(
          Conversation{std::move(*cache_), {cached.begin(), cached.end()}}));
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next prompt is all read.
    }
  }
  cache_.reset();
  logits_ = {};
}

void Scheduler::Pack() {
  auto& [ids, offsets, rows, prompt_lengths] = batch_;
  ids.clear(), rows.clear(), prompt_lengths.clear();
  offsets.assign(1, 0);
  const int64_t running = std::ranges::count_if(slots_, &Slot::running);
  int64_t room = kChunk;
  for (const Slot& slot : slots_) {
    if (slot.running()) {
      const Settings& settings = slot.sample->settings;
      const std::vector<int64_t>& text = slot.sample->text;
      const int64_t count = std::min(slot.unread(), std::max<int64_t>(room, 1));
      room -= count;
      ids.insert(ids.end(), text.begin() + slot.cached, text.begin() + slot.cached + count);
      if (count == slot.unread()) {
        const int64_t last = std::ssize(ids) - 1;
        const int64_t limit = settings.draft ? settings.max_length - std::ssize(text) - 1 : 0;
        slot.drafter.Draft(text, limit, running, ids);
        for (int64_t row = last; row < std::ssize(ids); ++row) rows.push_back(row);
      }
    }
    offsets.push_back(std::ssize(ids));
    prompt_lengths.push_back(slot.running() ? slot.sample->length_for_angles : 0);
  }
}

StackCache& Scheduler::PreparedCache() {
  std::vector<int64_t> lengths;
  int64_t capacity = 0;
  for (const Slot& slot : slots_) {
    lengths.push_back(slot.running() ? slot.cached : 0);
    if (slot.running()) capacity = std::max(capacity, CapacityFor(*slot.sample));
  }
  if (!cache_) {
    const int64_t rewind = SharesPrefix() ? kConversationRewind : Drafter::kLongestDraft;
    cache_.emplace(transformer_.stack(), StackCacheOptions{std::ssize(slots_), capacity,
                                                           generator_->cache_dtype, rewind});
  }
  cache_->Crop(lengths);
  cache_->Reserve(capacity);
  return *cache_;
}

void Scheduler::Run(const Handle& handle, StackCache& cache) {
  const int64_t rows = std::ssize(batch_.rows);
  if (!logits_ || logits_.shape[0] < rows) {
    logits_ = {};
    const int64_t room = RoundUp(std::max<int64_t>(rows, 1), 1 + Drafter::kLongestDraft);
    logits_ = Array(DType::kFloat32, {room, transformer_.output_size()});
  }
  transformer_(handle, {.ids = ViewOf(batch_.ids),
                        .token_offsets = slots_.size() > 1 ? ViewOf(batch_.offsets) : Tensor(),
                        .rows = ViewOf(batch_.rows),
                        .y = logits_.Slice(0, 0, rows),
                        .cache = &cache,
                        .prompt_lengths = ViewOf(batch_.prompt_lengths)});
}

// A row's logits are those that a step of that token alone would give. So each token is chosen as
// if there were no draft, and the next row is good if it was fed that very token.
int64_t Scheduler::Advance(Slot& slot, std::span<const int64_t> ids, int64_t first_row) {
  if (!slot.running()) return 0;
  if (std::ssize(ids) < slot.unread()) {
    slot.cached += std::ssize(ids);
    return 0;
  }
  Sample& sample = *slot.sample;
  const std::span draft = ids.subspan(slot.unread());
  counts_.drafted += std::ssize(draft);
  for (int64_t i = 0;; ++i, ++counts_.accepted) {
    const int64_t token = slot.sampler.Choose(
        std::span(logits_.pointer<float>(first_row + i), transformer_.output_size()));
    slot.cached = std::ssize(sample.text);
    sample.text.push_back(token);
    if (sample.settings.draft) slot.drafter.Follow(sample.text);
    if (std::ranges::count(sample.settings.end_tokens, token) > 0) {
      End(sample, Ending::kEndToken);
    } else if (std::ssize(sample.text) == sample.settings.max_length) {
      End(sample, Ending::kLength);
    } else if (slot.cached == generator_->reread_past) {
      sample.length_for_angles = std::ssize(sample.text);
      slot.cached = 0;
      break;
    }
    if (!slot.running() || i == std::ssize(draft) || draft[i] != token) break;
  }
  return 1 + std::ssize(draft);
}

void Scheduler::End(Sample& sample, Ending ending) {
  sample.ending = ending;
  --unfinished_;
}

}  // namespace seqfuse::models
