// A model's layers in one call: a list of blocks over hidden states, for inference on the CPU.
// See docs/operators/stack.md.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "seqfuse/operator.h"

namespace seqfuse {

namespace detail {
struct CacheState;
class Program;
}  // namespace detail

class StackCache;

// A call of MultiHeadAttention, or of an operator that works row by row: FeedForward, LayerNorm,
// Linear or ApplyDropout. It leaves out its data, its y, and attention's lengths, offsets and
// cache, which the stack fills in.
class SEQFUSE_API StackBlock {
 public:
  // The tensors are views, whose memory must outlive the stack.
  template <class Op>
  static StackBlock Of(const typename Op::Tensors& tensors,
                       const typename Op::Options& options = {}) {
    return {Op::description(), &tensors, &options};
  }
  StackBlock(const detail::Description& description, const void* tensors, const void* options);

  // The same block, but that its tensor `entry` is the one that each step calls `name`: a mask, or
  // an optional output, say. Takes("key", "memory") makes it cross attention.
  [[nodiscard]] StackBlock Takes(std::string_view entry, std::string_view name) const;

 private:
  friend class detail::Program;

  const detail::Description* description_;
  std::shared_ptr<const void> tensors_, options_;
  std::vector<std::pair<std::string, std::string>> taken_;
};

// The tensors of one call. A single sample, or a packed batch, may leave out the batch axis.
struct SEQFUSE_API StackStep {
  Tensor x;              // [batch, tokens, width]
  Tensor token_lengths;  // [batch], optional: the batch is padded, and y means nothing past them
  Tensor token_offsets;  // [samples + 1], optional: the batch is packed

  // What cross attention attends to. Each source serves samples / sources samples in a row: its
  // beams. A cache keeps its keys and values, so later steps leave it out.
  Tensor memory;          // [sources, memory_tokens, any width]
  Tensor memory_lengths;  // [sources], optional
  Tensor memory_offsets;  // [sources + 1], optional; not with a cache

  // [count], optional: the only rows wanted, each as its batch index * tokens + its token's index.
  // The blocks after the last attention compute no others, and where it can, nor does that.
  Tensor rows;
  // [any count], optional and rising: the only rows that self attention sees, as with hide_keys.
  // Where it can, it computes no keys or values for the others.
  Tensor key_rows;
  Tensor y;  // Like x, or [count, width], with the width that the last block gives.

  // What blocks take. For a name that is not here, they leave that tensor out.
  std::vector<std::pair<std::string, Tensor>> named;

  // Optional. The tokens follow those that it holds, and join them if the step succeeds.
  StackCache* cache = nullptr;

  // Sets the member of this name, or else adds to `named`.
  void Set(std::string_view name, const Tensor& tensor);
};

// A stack, planned for one layout of step and one capacity of cache. It keeps the stack alive.
class SEQFUSE_API StackPlan {
 public:
  // With a workspace in the handle it allocates nothing, unless it brings a cache its memory.
  void operator()(const Handle& handle, const StackStep& step) const;
  void operator()(const StackStep& step) const { (*this)(Handle{}, step); }

  size_t workspace_size_in_bytes(int threads = 0) const;

 private:
  friend class Stack;
  StackPlan() = default;

  std::shared_ptr<const detail::Program> program_;
  std::shared_ptr<const detail::Plan> plan_;
};

// It never changes, so any threads may call it at once, and copies share it.
class SEQFUSE_API Stack {
 public:
  explicit Stack(std::vector<StackBlock> blocks);

  // Finds or makes a plan, and runs it. Returns y, which it allocates if it is left out.
  Tensor Call(const Handle& handle, const Config& config, const StackStep& step) const;
  Tensor Call(const StackStep& step) const { return Call(Handle{}, Config{}, step); }

  // Checks the step and the blocks. Reads no data, and leaves the cache as it is.
  StackPlan Make(const Config& config, const StackStep& step) const;
  StackPlan Make(const StackStep& step) const { return Make(Config{}, step); }

 private:
  friend class StackCache;

  std::shared_ptr<const detail::Program> program_;
};

struct StackCacheOptions {
  int64_t samples = 1;
  int64_t capacity = 0;  // In tokens, for each sample.
  // That of the steps' x. For float32 it may also be float16, which takes half as long to read.
  DType dtype = DType::kFloat32;
  // A block with a window_left forgets the tokens that it will not see again, unless a Crop() by
  // this many would bring them back into its window.
  int64_t rewind = 64;
};

// The keys and values of a stack's attention blocks. It serves any stack that has heads
// and windows of the same sizes in the same blocks. One thread may use it at a time.
class SEQFUSE_API StackCache {
 public:
  StackCache(const Stack& stack, const StackCacheOptions& options);
  StackCache(StackCache&&) noexcept;
  StackCache& operator=(StackCache&&) noexcept;
  ~StackCache();

  DType dtype() const;
  int64_t samples() const;
  int64_t capacity() const;
  std::span<const int64_t> lengths() const&;  // The tokens that each sample holds.
  std::span<const int64_t> lengths() const&& = delete;
  // No Crop() may leave a sample with fewer tokens than this, unless it leaves none.
  int64_t shortest_crop(int64_t sample) const;

  // Read-only views, which keep their memory alive: [samples, key heads, capacity, width], or for
  // cross attention [sources, key heads, memory_tokens, width]. Left out if the block has none.
  // Of a block with a window_left, they hold only the tokens from shortest_crop() less that on.
  Tensor keys(int64_t block) const;
  Tensor values(int64_t block) const;

  // Makes the capacity at least this.
  void Reserve(int64_t capacity);
  // Forgets each sample's tokens past this many, or past its own entry.
  void Crop(int64_t length);
  void Crop(std::span<const int64_t> lengths);
  // A copy that has each sample `beams` times in a row. All share the memory's keys and values.
  [[nodiscard]] StackCache Fork(int64_t beams = 1) const;
  // Sample i becomes what sample parents[i] was, which must be a beam of the same source. It copies
  // only the tokens after those that the two have in common.
  void Reorder(std::span<const int64_t> parents, int threads = 1);
  // The same, but that only so many samples are left. A source's beams move together.
  void Select(std::span<const int64_t> kept, int threads = 1);
  // Adds tokens that were computed elsewhere. Each list has an entry for each block, which is
  // [samples, key heads, tokens, width] for self attention. A block with a window_left may be given
  // only the last so many or more; if all are, say how many `tokens` there were. Entries for cross
  // attention, as keys() has them, replace the memory. Those of other blocks are left out.
  void Append(const TensorList& keys, const TensorList& values,
              std::optional<int64_t> tokens = std::nullopt);

 private:
  friend class detail::Program;
  explicit StackCache(detail::CacheState state);

  std::unique_ptr<detail::CacheState> state_;
};

}  // namespace seqfuse
