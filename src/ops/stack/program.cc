#include "ops/stack/program.h"

#include "base/overlap.h"
#include "ops/compositions.h"
#include "plan/signature.h"

namespace seqfuse::detail {
namespace {

using Store = CacheLayout::Store;

// A call holds their views on its own stack.
constexpr size_t kMaxNames = 1024;

bool IsAttention(const Description& block) { return &block == &MultiHeadAttention::description(); }

// Whether each row of its output comes from that row of its input alone.
bool WorksRowByRow(const Description& block) {
  const Slot& x = HiddenInput(block);
  return !block.is_backward() && x.kind == Kind::kData && x.has_leading && x.axes.size() == 1;
}

bool IsFilledIn(const Description& block, const Slot& slot) {
  return &slot == &HiddenInput(block) || &slot == &HiddenOutput(block) || slot.has(kLengths) ||
         slot.has(kCache) || (IsAttention(block) && Mentions("key value", slot.name));
}

void CheckMayBeSet(const Description& block, const Slot& slot) {
  Require(!IsFilledIn(block, slot), slot.name, " must be left out, since the stack fills it in",
          slot.name == "key" ? "; for cross attention, let it take memory" : "");
  Require(slot.role != Role::kSaved && !slot.has(kStamp), slot.name,
          " must be left out, since a stack has no backward pass");
}

const Tensor& Bound(const Program::Block& block, const Slot& slot, const StepTensors& t) {
  const auto wire = std::ranges::find(block.wires, &slot, &Program::Wire::slot);
  return wire == block.wires.end() ? slot.In(block.tensors.get())[0] : t[wire->source];
}

}  // namespace

Program::Program(std::vector<StackBlock> blocks) : given_(std::move(blocks)) {
  Require(!given_.empty(), "there must be at least one block");
  std::vector<Slot> named;
  for (const StackBlock& given : given_) {
    const Description& description = *given.description_;
    blocks_.push_back({description, Concat("block ", blocks_.size(), ", ", description.name),
                       description.new_tensors(given.tensors_.get()), given.options_});
    NamingErrors(blocks_.back().label, [&] { Add(given, named); });
  }
  description_ = DescribeStep(std::move(named));
}

Program::~Program() { ForgetPlans(description_); }

void Program::Add(const StackBlock& given, std::vector<Slot>& named) {
  Block& block = blocks_.back();
  const Description& description = block.description;
  Require(IsAttention(description) || WorksRowByRow(description),
          "a block must be multi_head_attention, or an operator that works row by row");
  CheckOptions(description, block.options.get());
  if (description.sharding) {
    const Sharding sharding = description.sharding(block.options.get());
    Require(sharding.nranks == 1 && sharding.ring_id == -1, "a block cannot be split over ranks");
  }

  for (const Slot& slot : description.slots) {
    Tensor& tensor = slot.Writable(block.tensors.get(), {})[0];
    if (!tensor && !tensor.allocate) continue;
    CheckMayBeSet(description, slot);
    Require(slot.role == Role::kInput, slot.name,
            " is an output, so it must be taken from the step");
    Require(tensor.data != nullptr || tensor.size() == 0, slot.name, " has no data");
    Require(!StridesOverflow(tensor), slot.name, " has strides ", tensor.strides, " that overflow");
    tensor.ownership = {};
    parameters_.push_back({blocks_.size() - 1, &slot});
  }

  bool crosses = false;
  for (const auto& [entry, name] : given.taken_) {
    const Slot& slot = description.slots[description.FindEntry(entry).slot];
    if (IsAttention(description) && entry == "key" && name == "memory") {
      crosses = true;
      continue;
    }
    CheckMayBeSet(description, slot);
    Require(!slot.In(block.tensors.get())[0] &&
                std::ranges::count(block.wires, &slot, &Wire::slot) == 0,
            entry, " is given twice");
    block.wires.push_back({&slot, Name(name, slot, named)});
  }

  if (!IsAttention(description)) return layout_.Add({});
  const auto& options = *static_cast<const MultiHeadAttentionOptions*>(block.options.get());
  const HeadSizes sizes(options);
  layout_.Add({.store = crosses ? Store::kMemory : Store::kOwn,
               .heads = sizes.key_heads,
               .widths = {sizes.head_dim, sizes.value_dim},
               .window = crosses ? kMaxElements : options.window_left.value_or(kMaxElements)});
  last_to_need_all_rows_ = blocks_.size() - 1;
}

// Each name is read by any blocks, or else written by one, so no block's tensors overlap unchecked.
int Program::Name(const std::string& name, const Slot& use, std::vector<Slot>& named) {
  const Description& step = Step::description();
  Require(step.Find(name) < 0, use.name, " cannot take ", name, ", which is the stack's own");
  const auto [place, is_new] = names_.emplace(name, step.slots.size() + named.size());
  if (is_new) {
    Require(named.size() < kMaxNames, "a stack takes at most ", kMaxNames, " names");
    named.push_back(
        {.name = name, .role = use.role, .kind = Kind::kFlag, .traits = kOptional | kOpaque});
  }
  Require(is_new || (use.role == Role::kInput &&
                     named[place->second - step.slots.size()].role == use.role),
          name, " is written to, so only one tensor may take it");
  return place->second;
}

int Program::Find(std::string_view name) const {
  const auto found = names_.find(name);
  Require(found != names_.end(), "no block takes a tensor named ", name);
  return found->second;
}

CacheState& Program::StateOf(StackCache& cache) const {
  Require(cache.state_->layout == layout_,
          "the cache was made for a stack with other blocks, or with other heads or windows");
  return *cache.state_;
}

Shape Program::OutputShape(const StepTensors& t) const {
  Shape shape = t.rows ? Shape{t.rows.size(), t.x.shape[-1]} : t.x.shape;
  for (const Block& block : blocks_) {
    const auto [slot, axis] = WidthOf(block.description);
    const Tensor& source = Bound(block, *slot, t);
    if (source.ndim() >= -axis) shape[-1] = source.shape[axis];
  }
  return shape;
}

bool Program::WeightsFitTheCache(const StepTensors& t) const {
  WeightTally weights;
  for (const auto& [block, slot] : parameters_) {
    if (slot->has(kWeight)) weights.Add(slot->In(blocks_[block].tensors.get())[0]);
  }
  for (const Block& block : blocks_) {
    for (const Wire& wire : block.wires) {
      if (wire.slot->has(kWeight)) weights.Add(t[wire.source]);
    }
  }
  return weights.FitsTheCache();
}

void Program::CheckSparesBlocks(std::string_view name, const Tensor& written) const {
  for (const auto& [block, slot] : parameters_) {
    Require(!SharesMemory(written, slot->In(blocks_[block].tensors.get())[0]), name, " overlaps ",
            slot->name, " of ", blocks_[block].label);
  }
}

}  // namespace seqfuse::detail
