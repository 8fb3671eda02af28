// From a family's facts, a config and named weights to the blocks of a stack.
#pragma once

#include "models/family.h"
#include "models/layout.h"
#include "models/weights.h"
#include "seqfuse/stack.h"

namespace seqfuse::models {

// An operator's call, to which more may be added before it becomes a StackBlock.
class Block {
 public:
  explicit Block(const detail::Description& description);

  const detail::Description& description() const { return *description_; }
  Tensor& tensor(std::string_view slot);
  template <class Op>
  typename Op::Tensors& tensors() {
    return *static_cast<typename Op::Tensors*>(tensors_.get());
  }
  template <class Op>
  typename Op::Options& options() {
    return *static_cast<typename Op::Options*>(options_.get());
  }
  const void* any_options() const { return options_.get(); }
  detail::OptionValue option(std::string_view name) const;  // Unset if the operator lacks it.

  void Set(const detail::Option& option, const Json& value);
  void SetAll(const Json& options);  // An object, or nothing.

  operator StackBlock() const { return {*description_, tensors_.get(), options_.get()}; }

 private:
  const detail::Description* description_;
  std::shared_ptr<void> tensors_, options_;
};

class Reader {
 public:
  Reader(const Family& family, Weights& weights) : family_(family), weights_(weights) {}

  // Attention has its scale, mask and window, but nothing that changes from step to step.
  Block InLayer(const BlockLayout& layout, int64_t layer);
  Block Norm(const std::string& path, int64_t width);
  Block Linear(const std::string& path, int64_t out, int64_t in, bool has_bias);

 private:
  void Configure(Block& block, const Json& own) const;
  void ConfigureAttention(Block& block, int64_t layer) const;
  const std::vector<Part>& ChooseParts(const BlockLayout& layout, const std::string& prefix) const;
  detail::Extents ExtentsOf(const Block& block) const;

  const Family& family_;
  Weights& weights_;
};

}  // namespace seqfuse::models
