// A stack's blocks, checked and wired to the tensors of a step.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/stack/cache.h"
#include "ops/stack/chain.h"
#include "ops/stack/step.h"

namespace seqfuse::detail {

class Program {
 public:
  // A tensor of a block that comes from the step.
  struct Wire {
    const Slot* slot;
    int source;  // A slot of description().
  };

  struct Block {
    const Description& description;
    std::string label;              // For errors.
    std::shared_ptr<void> tensors;  // They own nothing, so a call may copy their bytes.
    std::shared_ptr<const void> options;
    std::vector<Wire> wires = {};
  };

  explicit Program(std::vector<StackBlock> blocks);
  Program(const Program&) = delete;
  ~Program();

  const Description& description() const { return description_; }
  const std::vector<Block>& blocks() const { return blocks_; }
  const CacheLayout& layout() const { return layout_; }
  bool crosses() const { return layout_.depth(CacheLayout::Store::kMemory) > 0; }

  // The slot of description() that has this name. Throws if no block takes it.
  int Find(std::string_view name) const;
  // Throws if the cache is of another stack's shape.
  CacheState& StateOf(StackCache& cache) const;

  // The block after which only the rows that a step wants are computed.
  size_t last_to_need_all_rows() const { return last_to_need_all_rows_; }
  Shape OutputShape(const StepTensors& t) const;
  bool WeightsFitTheCache(const StepTensors& t) const;
  // A plan's checks do not see the blocks' own tensors.
  void CheckSparesBlocks(std::string_view name, const Tensor& written) const;

 private:
  struct Parameter {
    size_t block;
    const Slot* slot;
  };

  void Add(const StackBlock& given, std::vector<Slot>& named);
  int Name(const std::string& name, const Slot& use, std::vector<Slot>& named);

  std::vector<StackBlock> given_;  // Their tensors may own memory.
  std::vector<Block> blocks_;
  Description description_;
  std::map<std::string, int, std::less<>> names_;
  CacheLayout layout_;
  size_t last_to_need_all_rows_ = 0;
  std::vector<Parameter> parameters_;
};

void Compose(Context& context, const StepTensors& t, const StepOptions& options);

}  // namespace seqfuse::detail
