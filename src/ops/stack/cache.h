// What a StackCache holds, and where in it each block's keys and values lie.
#pragma once

#include <array>
#include <vector>

#include "base/weight_format.h"
#include "ops/attention/geometry.h"
#include "seqfuse/stack.h"

namespace seqfuse::detail {

// A store is one dense tensor [depth, samples, capacity], with every block's keys and values one
// after another. So a plan has two tensors to check however many blocks there are: the store of
// self attention, and the memory's.
class CacheLayout {
 public:
  enum class Store : uint8_t { kNone, kOwn, kMemory };

  struct Entry {
    Store store = Store::kNone;
    int64_t heads = 0;
    std::array<int64_t, 2> widths = {};  // Of a key and of a value.
    int64_t window = kMaxElements;       // A token sees this many before it.
    int64_t first = 0;                   // Along the store's depth.

    // The keys (0) or the values (1), as [samples, heads, capacity, width].
    Tensor In(const Tensor& tensor, int which) const;
    // The first token that is read once a sample has `length`: attention starts at a panel's edge.
    int64_t FirstRead(int64_t length) const {
      return RoundDown(std::max<int64_t>(length - window, 0), kPanelWidth);
    }
    bool operator==(const Entry&) const = default;
  };

  // For the next block.
  void Add(Entry entry);

  const std::vector<Entry>& entries() const { return entries_; }
  int64_t depth(Store store) const { return depths_[static_cast<size_t>(store)]; }
  int64_t shortest_window() const { return shortest_window_; }
  bool operator==(const CacheLayout&) const = default;

 private:
  std::vector<Entry> entries_;
  std::array<int64_t, 3> depths_ = {};
  int64_t shortest_window_ = kMaxElements;
};

// Never written once a step has filled it, so forks share it, on any threads.
struct CachedMemory {
  Tensor store;  // Left out until then.
  std::vector<int64_t> lengths;
};

struct CacheState {
  CacheState(CacheLayout layout, const StackCacheOptions& options);

  int64_t samples() const { return store.shape[1]; }
  int64_t capacity() const { return store.shape[2]; }

  // Throws unless each sample has room for its tokens.
  void CheckRoom(const Sequences& tokens) const;
  // Counts the tokens that have been written after each sample's last.
  void Extend(const Sequences& tokens);
  // Raises a sample's shortest crop to `length`, and releases the pages that no step can then read.
  void Forget(int64_t sample, int64_t length);

  CacheLayout layout;
  Tensor store;
  std::vector<int64_t> lengths;
  CachedMemory memory;

  // A sliding block's tokens keep their places, so that attention has the same bits and masks as
  // ever. Those that it forgets still have addresses, but no memory.
  int64_t rewind;
  std::vector<int64_t> shortest_crops;  // 0 until a sample has forgotten something.

  // [samples, capacity]: which write each token is from, or is a copy of one from. Where two
  // samples have the same origin, they have the same keys and values.
  std::vector<int64_t> origins;
  int64_t writes = 0;
};

}  // namespace seqfuse::detail
