// Matching the arguments of a call against an operator's description.
#pragma once

#include <vector>

#include "plan/description.h"

namespace seqfuse::detail {

// Throws unless they are in range. Returns the extents that they give.
Extents CheckOptions(const Description& description, const void* options);

// The extents and the dtype that a call's options and tensors give.
class Signature {
 public:
  // Checks what deriving shapes depends on: options' ranges, and inputs' presence and ndim.
  // It compares no extents, so they may be placeholders for symbolic sizes.
  Signature(const Description& description, const void* tensors, const void* options);

  DType data() const { return data_; }
  Device device() const { return device_; }

  // What an entry's shape and dtype are by default.
  Shape ExpectedShape(const Slot& slot, size_t entry) const;
  DType ExpectedDType(const Slot& slot, size_t entry) const;
  // The tensor that an entry takes after, which may be left out.
  const Tensor& Model(const Slot& slot, size_t entry) const;

  // The rest of the checks, on a call that has all its outputs.
  void Check() const;

 private:
  void Bind(const Slot& slot, size_t entry, const Tensor& tensor);
  std::optional<int64_t> Resolve(const Axis& axis) const;
  Shape PatternShape(const Slot& slot, const Tensor& given) const;
  void CheckPresence(const Slot& slot, bool saving) const;
  void CheckShape(const Slot& slot, size_t entry, const Tensor& tensor) const;
  void CheckDType(const Slot& slot, size_t entry, const Tensor& tensor) const;
  void CheckMemory(const Slot& slot, size_t entry, const Tensor& tensor) const;

  const Description& description_;
  const void* tensors_;
  const void* options_;
  Extents extents_;
  DType data_ = DType::kNone;
  Device device_;
  const Slot* first_ = nullptr;  // Sets the device.
  bool unbatched_ = false;       // The first tensor leaves its optional axis out.
};

// Whether a call with these options writes to the slot.
bool Writes(const Description& description, const Slot& slot, const void* options);

// An output that a call leaves to be allocated.
struct Allocation {
  const Slot* slot;
  size_t entry;
  DType dtype;
  Shape shape;
  const Tensor* model;  // Has the order of axes that it should follow; may be left out.
};

// Dense, with the axes that it shares with its model in the model's physical order: the statistics
// of [t, n, c] data stored as n, t, c are stored as n, t.
Tensor LayoutAfter(const Tensor& model, DType dtype, const Shape& shape);

// Points a dense layout at new memory, which it owns.
void GiveMemory(Tensor& layout);

std::vector<Allocation> MissingOutputs(const Description& description, const void* tensors,
                                       const void* options, bool save_for_backward);

}  // namespace seqfuse::detail
