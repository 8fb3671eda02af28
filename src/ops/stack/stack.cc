// The public stack: from a StackStep to a plan's tensors, and back to its cache.
#include "seqfuse/stack.h"

#include <alloca.h>

#include <memory_resource>

#include "ops/stack/program.h"
#include "plan/plan_cache.h"
#include "plan/signature.h"

namespace seqfuse {
namespace {

using detail::CacheState;
using detail::Plan;
using detail::Program;
using detail::StepTensors;

// In the order of StepTensors.
constexpr std::array kMembers = {
    &StackStep::x,      &StackStep::token_lengths,  &StackStep::token_offsets,
    &StackStep::memory, &StackStep::memory_lengths, &StackStep::memory_offsets,
    &StackStep::rows,   &StackStep::key_rows,       &StackStep::y};

Tensor ViewOf(const std::vector<int64_t>& lengths) {
  return {lengths.data(), {std::ssize(lengths)}};
}

// A step and its cache, as the tensors of the stack's description.
class BoundStep {
 public:
  // `room` has a tensor for each slot.
  BoundStep(const Program& program, const StackStep& step, std::span<Tensor> room)
      : program_(program),
        all_(room),
        t_(*reinterpret_cast<StepTensors*>(room.data())),
        cache_(step.cache != nullptr ? &program.StateOf(*step.cache) : nullptr) {
    for (size_t slot = 0; slot < kMembers.size(); ++slot) all_[slot] = step.*kMembers[slot];
    for (const auto& [name, tensor] : step.named) {
      Tensor& place = all_[program.Find(name)];
      Require(!place, name, " is given twice");
      place = tensor;
    }
    if (cache_ == nullptr) return;
    t_.cache = cache_->store;
    t_.cache_lengths = ViewOf(cache_->lengths);
    if (t_.memory.ndim() >= 2) {
      const int64_t depth = program.layout().depth(detail::CacheLayout::Store::kMemory);
      const Sequences sources = t_.Memory();
      t_.memory_cache = {nullptr, cache_->store.dtype, {depth, sources.batch, sources.positions}};
      t_.memory_cache_lengths = {nullptr, DType::kInt64, {sources.batch}};
    } else if (cache_->memory.store) {
      t_.memory_cache = cache_->memory.store;
      t_.memory_cache_lengths = ViewOf(cache_->memory.lengths);
    }
  }

  StepTensors& tensors() { return t_; }

  // The plan must be one for these tensors.
  void Run(const Plan& plan, const Handle& handle) {
    detail::CachedMemory memory;
    if (cache_ != nullptr && t_.memory) {
      detail::GiveMemory(t_.memory_cache);
      memory = {t_.memory_cache, std::vector<int64_t>(t_.sources())};
      t_.memory_cache_lengths = ViewOf(memory.lengths);
    }
    CheckWrites(handle);
    plan.Check(handle, &t_);
    if (cache_ != nullptr) cache_->CheckRoom(t_.Tokens());
    plan.RunChecked(handle, &t_);

    if (cache_ == nullptr) return;
    if (memory.store) {
      for (int64_t source = 0; source < t_.sources(); ++source)
        memory.lengths[source] = t_.Memory()[source].positions.size();
    }
    cache_->Extend(t_.Tokens());
    if (memory.store) cache_->memory = std::move(memory);
  }

 private:
  void CheckWrites(const Handle& handle) const {
    for (const detail::Slot& slot : program_.description().slots) {
      const Tensor& tensor = slot.In(&t_)[0];
      if (tensor && slot.role == detail::Role::kOutput && slot.has(detail::kOpaque))
        program_.CheckSparesBlocks(slot.name, tensor);
    }
    if (handle.workspace == nullptr) return;
    const auto bytes = static_cast<int64_t>(handle.workspace_size_in_bytes);
    program_.CheckSparesBlocks("the workspace", {handle.workspace, DType::kBool, {bytes}});
  }

  const Program& program_;
  std::span<Tensor> all_;
  StepTensors& t_;
  CacheState* cache_;
};

auto WithStep(const Program& program, const StackStep& step, const auto& body) {
  const detail::Description& description = program.description();
  return NamingErrors(description.name, [&] {
    std::pmr::monotonic_buffer_resource stack(alloca(description.tensors_size),
                                              description.tensors_size);
    std::pmr::vector<Tensor> room(description.slots.size(), &stack);
    BoundStep bound(program, step, room);
    return body(bound);
  });
}

void CheckInference(const Config& config) {
  Require(!config.save_for_backward, "a stack has no backward pass to save for");
}

}  // namespace

StackBlock::StackBlock(const detail::Description& description, const void* tensors,
                       const void* options)
    : description_(&description),
      tensors_(description.new_tensors(tensors)),
      options_(description.new_options(options)) {}

StackBlock StackBlock::Takes(std::string_view entry, std::string_view name) const {
  StackBlock block = *this;
  block.taken_.emplace_back(entry, name);
  return block;
}

void StackStep::Set(std::string_view name, const Tensor& tensor) {
  const int slot = detail::Step::description().Find(name);
  if (Range{0, kMembers.size()}.contains(slot)) {
    this->*kMembers[slot] = tensor;
  } else {
    named.emplace_back(name, tensor);
  }
}

void StackPlan::operator()(const Handle& handle, const StackStep& step) const {
  WithStep(*program_, step, [&](BoundStep& bound) {
    plan_->CheckLayout(&bound.tensors());
    bound.Run(*plan_, handle);
  });
}

size_t StackPlan::workspace_size_in_bytes(int threads) const {
  return plan_->WorkspaceSize(threads);
}

Stack::Stack(std::vector<StackBlock> blocks)
    : program_(
          NamingErrors("stack", [&] { return std::make_shared<Program>(std::move(blocks)); })) {}

Tensor Stack::Call(const Handle& handle, const Config& config, const StackStep& step) const {
  return WithStep(*program_, step, [&](BoundStep& bound) {
    CheckInference(config);
    StepTensors& t = bound.tensors();
    if (!t.y && IsFloat(t.x.dtype) && t.x.ndim() >= 2)  // Any other x is about to be refused.
      detail::GiveMemory(t.y = {nullptr, t.x.dtype, program_->OutputShape(t), {}, t.x.device});
    const detail::StepOptions options = {program_.get()};
    bound.Run(*CachedPlan(program_->description(), config.implementation_index, &t, &options),
              handle);
    return t.y;
  });
}

StackPlan Stack::Make(const Config& config, const StackStep& step) const {
  return WithStep(*program_, step, [&](BoundStep& bound) {
    CheckInference(config);
    const detail::StepOptions options = {program_.get()};
    StackPlan made;
    made.program_ = program_;
    made.plan_ = CachedPlan(program_->description(), config.implementation_index, &bound.tensors(),
                            &options);
    return made;
  });
}

}  // namespace seqfuse
