#pragma once

#include <memory>
#include <string>
#include <vector>

#include "plan/description.h"
#include "plan/staging.h"
#include "plan/stamp.h"

namespace seqfuse::detail {

class Signature;

// A checked problem, the implementation that takes it, and how each tensor gets there.
class Plan {
 public:
  // A part has `rounding` from its whole.
  Plan(const Description& description, std::optional<int> implementation_index, const void* tensors,
       const void* options, Rounding rounding = {});

  const Description& description() const { return description_; }
  int implementation_index() const { return implementation_index_; }
  Device device() const { return device_; }
  size_t WorkspaceSize(int threads) const;

  // Throws unless the tensors are laid out like those that the plan was made from.
  void CheckLayout(const void* tensors) const;
  // Checks the addresses and the data, finds scratch and executes. `trains` tells it that backward
  // will follow, which it otherwise knows only if it is asked for something that backward reads.
  void Run(const Handle& handle, const void* tensors, bool trains = false) const {
    Check(handle, tensors, trains);
    RunChecked(handle, tensors);
  }
  // Its two halves.
  void Check(const Handle& handle, const void* tensors, bool trains = false) const;
  void RunChecked(const Handle& handle, const void* tensors) const;

 private:
  friend class seqfuse::Context;

  // An entry of a slot that is not left out.
  struct Argument {
    const Slot* slot;
    size_t entry;
    size_t entries;  // Of its slot.
    Tensor given;
    Stage stage;
    bool read;
    bool written;
    Range bytes;  // The addresses it spans, relative to its data pointer.

    const Tensor& In(const void* tensors) const { return slot->In(tensors)[entry]; }
    std::string name() const { return slot->EntryName(entry); }
  };

  // Whether it is the plan that a part with these arguments would get.
  bool Serves(const Description& description, const void* tensors, const void* options) const;
  // Calls differs(slot, entry, planned tensor) for each entry whose layout is not the plan's.
  void CompareLayouts(const void* tensors, const auto& differs) const;
  void Choose(const Signature& signature, std::optional<int> forced);
  void PlanStages(const Signature& signature);
  void CheckAddresses(const void* tensors, const Handle& handle) const;
  // Room for the seed that the ranks agree on, if it has to lie on a GPU.
  int64_t* TakeAgreedSeed(Context& context) const;
  void Copy(const Context& context, const Tensor& from, const Tensor& to) const;
  // `context` has its scratch and thread count set. While planning, `tensors` holds no addresses.
  void Execute(Context& context, const void* tensors) const;
  void Trace(double seconds) const;

  const Description& description_;
  std::shared_ptr<const void> options_;
  Rounding rounding_;
  DType data_ = DType::kNone;
  Device device_;
  Sharding sharding_;
  Stamp stamp_;
  bool trains_ = false;
  const Argument* seed_ = nullptr;
  int implementation_index_ = -1;
  std::string refusals_;
  std::vector<Argument> arguments_;

  std::vector<std::byte>
      seen_;  // The implementation's Tensors struct, but for addresses and lists.
  size_t list_entries_ = 0;
  Context::Parts parts_;
  bool holds_threads_ = false;
  ScratchSize scratch_;
};

}  // namespace seqfuse::detail
