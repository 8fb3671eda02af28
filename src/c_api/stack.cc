// Stacks and their caches.
#include "seqfuse/stack.h"

#include "c_api/support.h"

// NOLINTBEGIN(readability-identifier-naming)
struct seqfuse_stack : seqfuse::Stack {};
struct seqfuse_cache : seqfuse::StackCache {};
// NOLINTEND(readability-identifier-naming)

namespace seqfuse::c_api {
namespace {

template <class T>
std::span<const T> SpanOf(int64_t count, const T* items, const char* name) {
  Require(count >= 0, "the count of ", name, " must be at least 0, got ", count);
  return {count > 0 ? NotNull(items, name) : items, static_cast<size_t>(count)};
}

StackBlock BlockOf(const seqfuse_block_t& given) {
  const seqfuse_op_desc& desc = *NotNull(given.desc, "desc");
  Require(desc.prop_kind == seqfuse_forward_inference,
          "its kind must be seqfuse_forward_inference");
  auto layouts = desc.tensors;
  for (const auto [name, data] : SpanOf(given.arg_count, given.args, "args")) {
    const auto found = layouts.find(NotNull(name, "name"));
    Require(found != layouts.end(), name, " has data, but is not described");
    found->second.data = data;
  }
  const std::shared_ptr<void> tensors = desc.forward->new_tensors(nullptr);
  for (const auto& [name, tensor] : layouts) {
    const detail::Slot& slot = desc.forward->slots[desc.forward->FindEntry(name).slot];
    Require(!slot.is_list, "a block has no lists, so ", desc.forward->name, " cannot be one");
    slot.Writable(tensors.get(), {})[0] = tensor;
  }
  StackBlock block(*desc.forward, tensors.get(), desc.options.get());
  for (const auto [entry, name] : SpanOf(given.taken_count, given.taken, "taken"))
    block = block.Takes(NotNull(entry, "entry"), NotNull(name, "name"));
  return block;
}

StackStep StepOf(seqfuse_cache_t cache, int32_t count, const seqfuse_tensor_t* tensors) {
  return NamingErrors("stack", [&] {
    StackStep step = {.cache = cache};
    for (const auto [name, desc, data] : SpanOf(count, tensors, "tensors")) {
      Tensor tensor = desc != nullptr ? FromC(*desc) : Tensor();
      tensor.data = data;
      step.Set(NotNull(name, "name"), tensor);
    }
    Require(bool(step.y), "y is required");
    return step;
  });
}

}  // namespace
}  // namespace seqfuse::c_api

using namespace seqfuse;
using namespace seqfuse::c_api;

seqfuse_status_t seqfuse_stack_create(seqfuse_stack_t* stack, int32_t count,
                                      const seqfuse_block_t* blocks) {
  return Guarded([&] {
    NotNull(stack, "stack");
    std::vector<StackBlock> all;
    for (const seqfuse_block_t& block : SpanOf(count, blocks, "blocks"))
      all.push_back(
          NamingErrors(Concat("stack: block ", all.size()), [&] { return BlockOf(block); }));
    *stack = new seqfuse_stack{Stack(std::move(all))};
  });
}

void seqfuse_stack_destroy(seqfuse_stack_t stack) { delete stack; }

seqfuse_status_t seqfuse_stack_run(seqfuse_stack_t stack, const seqfuse_handle_t* handle,
                                   seqfuse_cache_t cache, int32_t count,
                                   const seqfuse_tensor_t* tensors) {
  return Guarded(
      [&] { NotNull(stack, "stack")->Call(FromC(handle), {}, StepOf(cache, count, tensors)); });
}

seqfuse_status_t seqfuse_stack_workspace_size(seqfuse_stack_t stack, seqfuse_cache_t cache,
                                              int32_t count, const seqfuse_tensor_t* tensors,
                                              int32_t threads, size_t* bytes) {
  return Guarded([&] {
    const StackPlan plan = NotNull(stack, "stack")->Make(StepOf(cache, count, tensors));
    *NotNull(bytes, "bytes") = plan.workspace_size_in_bytes(threads);
  });
}

seqfuse_status_t seqfuse_cache_create(seqfuse_cache_t* cache, seqfuse_stack_t stack,
                                      int64_t samples, int64_t capacity,
                                      seqfuse_data_type_t data_type) {
  return Guarded([&] {
    NotNull(cache, "cache");
    const DType dtype = FromC(seqfuse_memory_desc_t{.data_type = data_type}).dtype;
    *cache = new seqfuse_cache{{*NotNull(stack, "stack"), {samples, capacity, dtype}}};
  });
}

seqfuse_status_t seqfuse_cache_fork(seqfuse_cache_t* fork, seqfuse_cache_t cache, int64_t beams) {
  return Guarded([&] {
    NotNull(fork, "fork");
    *fork = new seqfuse_cache{NotNull(cache, "cache")->Fork(beams)};
  });
}

void seqfuse_cache_destroy(seqfuse_cache_t cache) { delete cache; }

seqfuse_status_t seqfuse_cache_sizes(seqfuse_cache_t cache, seqfuse_cache_sizes_t* sizes) {
  return Guarded([&] {
    NotNull(cache, "cache");
    *NotNull(sizes, "sizes") = {cache->samples(), cache->capacity(), cache->lengths().data()};
  });
}

seqfuse_status_t seqfuse_cache_reserve(seqfuse_cache_t cache, int64_t capacity) {
  return Guarded([&] { NotNull(cache, "cache")->Reserve(capacity); });
}

seqfuse_status_t seqfuse_cache_crop(seqfuse_cache_t cache, int64_t count, const int64_t* lengths) {
  return Guarded([&] { NotNull(cache, "cache")->Crop(SpanOf(count, lengths, "lengths")); });
}

seqfuse_status_t seqfuse_cache_reorder(seqfuse_cache_t cache, int64_t count,
                                       const int64_t* parents) {
  return Guarded([&] { NotNull(cache, "cache")->Reorder(SpanOf(count, parents, "parents")); });
}
