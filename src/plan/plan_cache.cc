#include "plan/plan_cache.h"

#include <pthread.h>

#include <bit>
#include <list>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "plan/scratch.h"

namespace seqfuse::detail {
namespace {

using Key = std::vector<int64_t>;

std::string_view Bytes(const Key& key) {
  return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)};
}

void WriteKey(const Description& description, std::optional<int> implementation_index,
              const void* tensors, const void* options, Key& key) {
  key.assign({reinterpret_cast<intptr_t>(&description),
              implementation_index ? int64_t{*implementation_index} : INT64_MIN});
  int64_t unset = 0;  // A bit per option.
  for (const Option& option : description.options) {
    const OptionValue value = option.get(options);
    unset = 2 * unset + (value.index() == 0 ? 1 : 0);
    std::visit(
        [&]<class Value>(Value held) {
          if constexpr (std::is_same_v<Value, double>) key.push_back(std::bit_cast<int64_t>(held));
          if constexpr (std::is_integral_v<Value>) key.push_back(held);
        },
        value);
  }
  key.insert(key.begin() + 2, unset);
  for (size_t slot = 0; slot < description.slots.size(); ++slot) {
    for (const Tensor& tensor : description.slots[slot].In(tensors)) {
      if (!tensor && !tensor.allocate && !description.slots[slot].is_list) continue;
      const auto format = std::bit_cast<uint32_t>(tensor.format);  // 0 for an ordinary tensor.
      const int flags = int{tensor.accumulate} + 2 * int{tensor.allocate} + 4 * int{format != 0} +
                        8 * static_cast<int>(slot >> 8);
      const std::array<uint8_t, 8> header = {uint8_t(slot),
                                             uint8_t(tensor.dtype),
                                             uint8_t(flags),
                                             uint8_t(tensor.device.type),
                                             uint8_t(tensor.ndim()),
                                             uint8_t(tensor.strides.size()),
                                             uint8_t(tensor.device.index),
                                             uint8_t(tensor.device.index >> 8)};
      key.push_back(std::bit_cast<int64_t>(header));
      if (format != 0) key.push_back(format);
      for (const int64_t extent : tensor.shape) key.push_back(extent);
      for (const int64_t stride : tensor.strides) key.push_back(stride);
    }
  }
}

class PlanCache {
 public:
  std::shared_ptr<const Plan> Find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(Bytes(key));
    if (found == index_.end()) return nullptr;
    by_recency_.splice(by_recency_.begin(), by_recency_, found->second);
    return found->second->second;
  }

  void Insert(const Key& key, const std::shared_ptr<const Plan>& plan) {
    const std::scoped_lock lock(mutex_);
    if (index_.contains(Bytes(key))) return;  // Another thread made it meanwhile.
    Entries entry;  // It joins the others once nothing more can fail to be allocated.
    entry.emplace_front(key, plan);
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
  thread_local Key key;
  WriteKey(description, implementation_index, tensors, options, key);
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
