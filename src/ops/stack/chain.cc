#include "ops/stack/chain.h"

#include "base/weight_format.h"
#include "platform/caches.h"

namespace seqfuse::detail {

const Slot& HiddenInput(const Description& block) { return block.slots.front(); }

const Slot& HiddenOutput(const Description& block) {
  return *std::ranges::find(block.slots, Role::kOutput, &Slot::role);
}

SlotAxis WidthOf(const Description& block) {
  const int width = HiddenOutput(block).axes.back().choices.front();
  // It ends at the output itself, if not before.
  for (const Slot* slot = block.slots.data();; ++slot) {
    const auto found = std::ranges::find_if(slot->axes, [&](const Axis& axis) {
      return axis.choices.size() == 1 && axis.choices.front() == width;
    });
    if (found != slot->axes.end()) return {slot, static_cast<int>(found - slot->axes.end())};
  }
}

void WeightTally::Add(const Tensor& weight) {
  if (!weight) return;
  all_packed_ &= weight.format.packed();
  if (all_packed_) bytes_ += PackedBytes(weight);
}

void WeightTally::Add(const Description& description, const void* tensors) {
  for (const Slot& slot : description.slots) {
    for (const Tensor& weight : slot.has(kWeight) ? slot.In(tensors) : TensorList()) Add(weight);
  }
}

bool WeightTally::FitsTheCache() const { return all_packed_ && bytes_ <= cpu::Caches().streamed; }

const Tensor& Chain::Room(DType dtype, const Shape& shape) {
  auto& [last, bytes] = spares_[turn_ ^= 1];
  if (last.dtype == dtype && last.shape == shape) return last;
  last = {last.data, dtype, shape, {}, context_.device()};
  if (last.size() * SizeOf(dtype) > bytes) {
    bytes = last.size() * SizeOf(dtype);
    last.data = context_.Shared<std::byte>(bytes);
  }
  return last;
}

void Chain::Link(const Description& block, void* tensors, const Tensor& y) {
  HiddenInput(block).Writable(tensors, {})[0] = hidden;
  const auto [slot, axis] = WidthOf(block);
  const Tensor& source = slot->In(tensors)[0];
  Shape shape = hidden.shape;
  if (source.ndim() >= -axis) shape[-1] = source.shape[axis];  // Or else the block will refuse it.
  HiddenOutput(block).Writable(tensors, {})[0] = y ? y : Room(hidden.dtype, shape);
}

void Chain::Run(const Description& block, const void* tensors, const void* options) {
  context_.Poll();
  context_.Run(block, tensors, options);
  hidden = HiddenOutput(block).In(tensors)[0];
}

}  // namespace seqfuse::detail
