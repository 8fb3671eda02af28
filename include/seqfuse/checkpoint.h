// Named tensors from safetensors files, for a model that you assemble from operators.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "seqfuse/tensor.h"

namespace seqfuse {

// It maps its files, so nothing may truncate one while it lives. Any threads may use it at once.
//
// What it returns is a copy, which outlives it. Reading a tensor again, or one that is tied to it,
// gives the same memory.
class SEQFUSE_API Checkpoint {
 public:
  // A file; or a folder that has model.safetensors, or shards with their index.
  explicit Checkpoint(const std::filesystem::path& path);

  const std::vector<std::string>& names() const&;  // In alphabetical order.
  void names() const&& = delete;
  bool Has(const std::string& name) const;
  Shape ShapeOf(const std::string& name) const;

  // Float32 if it is of any floating-point type, and else in its own: bool, int32 or int64.
  Array Read(const std::string& name) const;
  // An [out, in] matrix, as a PackedWeight of it would be.
  Array ReadPacked(const std::string& name, Precision precision = Precision::kExact) const;

 private:
  struct Files;
  std::shared_ptr<Files> files_;
};

}  // namespace seqfuse
