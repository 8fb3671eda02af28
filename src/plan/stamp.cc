#include "plan/stamp.h"

#include <cstring>

namespace seqfuse::detail {
namespace {

// An input may lie at any address.
int64_t ReadInt64(const void* address) {
  int64_t value = 0;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

}  // namespace

Stamp::Stamp(const Description& description, const void* tensors, const void* options) {
  const int index = description.Find(kStampName);
  if (index < 0 || !description.slots[index].In(tensors)[0]) return;
  slot_ = &description.slots[index];

  std::string facts;
  const auto note = [&](auto fact) {
    facts.append(reinterpret_cast<const char*>(&fact), sizeof(fact));
  };
  for (const Option& option : description.options) {
    const OptionValue value = option.get(options);
    facts += option.name;
    std::visit(
        [&]<class Value>(Value held) {
          if constexpr (std::is_arithmetic_v<Value>) note(held);
        },
        value);
  }
  for (const Slot& slot : description.slots) {
    if (slot.has(kLengths) && slot.has(kKept)) lengths_ = &slot;
    // What both directions read. The seed may be left out wherever no dropout is active.
    if (slot.role != Role::kInput || slot.is_gradient || slot.has(kForwardOnly) ||
        slot.has(kKept) || slot.has(kSeed)) {
      continue;
    }
    for (const Tensor& tensor : slot.In(tensors)) {
      if (!tensor) continue;
      facts += slot.name;
      note(tensor.device.type);  // Each back end saves what suits it.
      note(tensor.dtype);
      for (const int64_t extent : tensor.shape) note(extent);
    }
  }
  value_ = static_cast<int64_t>(std::hash<std::string>()(facts));
}

uint32_t Stamp::HashOfLengths(const void* tensors) const {
  if (lengths_ == nullptr) return 0;
  const Tensor& lengths = lengths_->In(tensors)[0];
  if (!lengths || lengths.device.type != DeviceType::kCpu) return 0;
  uint32_t hash = 1;
  for (int64_t sample = 0; sample < lengths.size(); ++sample)
    hash = hash * 0x9E3779B1 + static_cast<uint32_t>(ReadInt64(lengths.pointer(sample)));
  return hash;
}

void Stamp::Write(const void* tensors) const {
  if (slot_ && slot_->role == Role::kOutput)
    slot_->In(tensors)[0].at<int64_t>() = value_ ^ HashOfLengths(tensors);
}

void Stamp::Check(const void* tensors) const {
  if (!slot_ || slot_->role == Role::kOutput) return;
  const int64_t flipped = ReadInt64(slot_->In(tensors)[0].data) ^ value_;
  if (flipped == 0) return;
  Require(lengths_ != nullptr && flipped >> 32 == 0,
          "the saved state is from another plan: backward must have the options of its forward "
          "call, and the same inputs in the same dtypes and shapes, on the same kind of device");
  Require(flipped == HashOfLengths(tensors), lengths_->name,
          " has changed since the forward call; to train, give each call its own");
}

}  // namespace seqfuse::detail
