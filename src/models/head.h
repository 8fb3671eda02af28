// The small layers after a transformer: a classifier, or sentence-transformers' Dense modules.
#pragma once

#include <functional>

#include "models/checkpoint.h"
#include "seqfuse/operator.h"
#include "seqfuse/options.h"

namespace seqfuse::models {

// It works row by row, and in float32 at every precision, since it is next to none of the work.
class Head {
 public:
  struct Names {
    std::string weight, bias;  // The bias is empty if there is none.
  };

  explicit Head(int64_t input_size = 0) : output_size_(input_size) {}

  // A residual is the layer's input if the widths agree, and else its product with that matrix.
  void AddLinear(Checkpoint& file, const Names& names, Activation activation,
                 const std::optional<std::string>& residual = {});
  void AddLayerNorm(Checkpoint& file, const Names& names, double epsilon);
  void AddNormalizing();

  // x is [rows, input_size], and may be overwritten.
  Array operator()(const Handle& handle, Array x) const;
  int64_t output_size() const { return output_size_; }

 private:
  std::vector<std::function<Array(const Handle&, const Array&)>> layers_;
  int64_t output_size_;
};

// By its name among linear's options.
Activation ActivationNamed(std::string_view name);
// By the path of its class in PyTorch, as sentence-transformers saves it.
Activation ActivationOfClass(const Json& path);

}  // namespace seqfuse::models
