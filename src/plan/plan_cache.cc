#include "plan/plan_cache.h"

#include <pthread.h>

#include <bit>
#include <cstring>
#include <list>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "plan/scratch.h"

namespace seqfuse::detail {
namespace {

using Key = std::vector<int64_t>;
using KeyView = std::span<const int64_t>;

std::string_view Bytes(KeyView key) {
  return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)};
}

// Writes the key to the start of `room`, which it makes large enough.
KeyView WriteKey(const Description& description, std::optional<int> implementation_index,
                 const void* tensors, const void* options, Key& room) {
  constexpr size_t kMostOfATensor = 2 + 2 * Shape::kMaxDims;
  size_t size = 3 + description.options.size();
  if (room.size() < size) room.resize(size);
  room[0] = reinterpret_cast<intptr_t>(&description);
  room[1] = implementation_index ? int64_t{*implementation_index} : INT64_MIN;
  int64_t unset = 0;  // A bit per option.
  for (size_t i = 0; i < description.options.size(); ++i) {
    const OptionValue value = description.options[i].get(options);
    unset = 2 * unset + (value.index() == 0 ? 1 : 0);
    room[3 + i] = std::visit(
        []<class Value>(Value held) -> int64_t {
          if constexpr (std::is_same_v<Value, double>) return std::bit_cast<int64_t>(held);
          if constexpr (std::is_integral_v<Value>) return held;
          return 0;
        },
        value);
  }
  room[2] = unset;
  uint64_t index = 0;
  for (const Slot& slot : description.slots) {
    for (const Tensor& tensor : slot.In(tensors)) {
      if (!tensor && !tensor.allocate && !slot.is_list) continue;
      if (room.size() < size + kMostOfATensor) room.resize(2 * size + kMostOfATensor);
      const auto format = std::bit_cast<uint32_t>(tensor.format);  // 0 for an ordinary tensor.
      const uint64_t flags =
          int{tensor.accumulate} + 2 * int{tensor.allocate} + 4 * int{format != 0};
      int64_t* word = &room[size];
      *word++ =
          static_cast<int64_t>(index << 48 | uint64_t(uint16_t(tensor.device.index)) << 32 |
                               uint64_t(tensor.device.type) << 24 | uint64_t(tensor.dtype) << 16 |
                               flags << 8 | tensor.ndim() << 4 | tensor.strides.size());
      if (format != 0) *word++ = format;
      // Whole arrays are copied with no loop. What lies past their sizes is overwritten or unread.
      for (const Shape* extents : {&tensor.shape, &tensor.strides}) {
        std::memcpy(word, extents->begin(), Shape::kMaxDims * sizeof(int64_t));
        word += extents->size();
      }
      size = word - room.data();
    }
    ++index;
  }
  return {room.data(), size};
}

class PlanCache {
 public:
  std::shared_ptr<const Plan> Find(KeyView key) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(Bytes(key));
    if (found == index_.end()) return nullptr;
    by_recency_.splice(by_recency_.begin(), by_recency_, found->second);
    return found->second->second;
  }

  void Insert(KeyView key, const std::shared_ptr<const Plan>& plan) {
    const std::scoped_lock lock(mutex_);
    if (index_.contains(Bytes(key))) return;  // Another thread made it meanwhile.
    Entries entry;  // It joins the others once nothing more can fail to be allocated.
    entry.emplace_front(Key(key.begin(), key.end()), plan);
    index_.emplace(Bytes(entry.front().first), entry.begin());
    by_recency_.splice(by_recency_.begin(), entry);
    if (by_recency_.size() > kPlanCacheCapacity) {
      index_.erase(Bytes(by_recency_.back().first));
      by_recency_.pop_back();
    }
  }

  void Forget(const Description& description) {
    const std::scoped_lock lock(mutex_);
    by_recency_.remove_if([&](const Entries::value_type& entry) {
      return &entry.second->description() == &description && index_.erase(Bytes(entry.first)) > 0;
    });
  }

  void Clear() {
    const std::scoped_lock lock(mutex_);
    index_.clear();
    by_recency_.clear();
  }

  size_t size() {
    const std::scoped_lock lock(mutex_);
    return by_recency_.size();
  }

  // Never destroyed, since other threads may still be calling while the process exits.
  static PlanCache& Instance() {
    static PlanCache& cache = *new PlanCache;
    return cache;
  }

 private:
  PlanCache() {
    const auto unlock = [] { Instance().mutex_.unlock(); };
    pthread_atfork([] { Instance().mutex_.lock(); }, unlock, unlock);
  }

  using Entries = std::list<std::pair<Key, std::shared_ptr<const Plan>>>;
  std::mutex mutex_;
  Entries by_recency_;
  std::unordered_map<std::string_view, Entries::iterator> index_;
};

}  // namespace

std::shared_ptr<const Plan> CachedPlan(const Description& description,
                                       std::optional<int> implementation_index, const void* tensors,
                                       const void* options) {
  thread_local Key room;
  const KeyView key = WriteKey(description, implementation_index, tensors, options, room);
  std::shared_ptr<const Plan> plan = PlanCache::Instance().Find(key);
  if (plan == nullptr) {
    plan = std::make_shared<Plan>(description, implementation_index, tensors, options);
    PlanCache::Instance().Insert(key, plan);
  }
  return plan;
}

void ForgetPlans(const Description& description) { PlanCache::Instance().Forget(description); }

}  // namespace seqfuse::detail

namespace seqfuse {

void clear_cache() {
  detail::PlanCache::Instance().Clear();
  detail::ReleaseScratch();
}

size_t cached_plan_count() { return detail::PlanCache::Instance().size(); }

}  // namespace seqfuse
