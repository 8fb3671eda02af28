// Blocks, one after another over hidden states. The stack and the encoder both run theirs here.
#pragma once

#include <array>

#include "plan/description.h"

namespace seqfuse::detail {

// A block's operator reads the hidden states in its first slot, and writes its first output.
const Slot& HiddenInput(const Description& block);
const Slot& HiddenOutput(const Description& block);

// An axis of one of a block's tensors.
struct SlotAxis {
  const Slot* slot;
  int axis;
};
// The one whose extent is the width of the block's output: most often, the last of its input.
SlotAxis WidthOf(const Description& block);

// Adds up a model's weights, for Context::weights_cached.
class WeightTally {
 public:
  void Add(const Tensor& weight);
  void Add(const Description& description, const void* tensors);
  bool FitsTheCache() const;

 private:
  int64_t bytes_ = 0;
  bool all_packed_ = true;
};

class Chain {
 public:
  explicit Chain(Context& context) : context_(context) {}

  // Scratch for the next hidden states. Two take turns, so it is never that of the present ones.
  const Tensor& Room(DType dtype, const Shape& shape);

  // Points a block at the hidden states, and at `y` or else at Room() for the next ones.
  void Link(const Description& block, void* tensors, const Tensor& y = {});
  // Runs a block that is linked, after giving the caller a chance to end the call.
  void Run(const Description& block, const void* tensors, const void* options);

  template <class Op>
  void Run(Op::Tensors tensors, const Op::Options& options, const Tensor& y) {
    Link(Op::description(), &tensors, y);
    Run(Op::description(), &tensors, &options);
  }

  Tensor hidden;

 private:
  struct Spare {
    Tensor last;         // What it was last asked for.
    int64_t bytes = -1;  // What it has.
  };

  Context& context_;
  std::array<Spare, 2> spares_;
  int turn_ = 0;
};

}  // namespace seqfuse::detail
