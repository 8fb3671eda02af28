// Keeping what NVIDIA's libraries are slow to choose.
#pragma once

#include <algorithm>
#include <list>
#include <utility>

namespace seqfuse::cuda {

// The values of the keys that were last asked for.
template <class Key, class Value>
class Recent {
 public:
  // Calls make() if the key is not among them.
  template <class Make>
  Value Get(const Key& key, const Make& make) {
    const auto found = std::ranges::find(by_recency_, key, &Entry::first);
    if (found != by_recency_.end()) {
      by_recency_.splice(by_recency_.begin(), by_recency_, found);
    } else {
      by_recency_.emplace_front(key, make());
      if (by_recency_.size() > kCapacity) by_recency_.pop_back();
    }
    return by_recency_.front().second;
  }

 private:
  using Entry = std::pair<Key, Value>;
  static constexpr size_t kCapacity = 256;

  std::list<Entry> by_recency_;
};

}  // namespace seqfuse::cuda
