// Where a model's parameters come from.
#pragma once

#include <string>

#include "models/checkpoint.h"
#include "models/family.h"

namespace seqfuse::models {

struct Parameter {
  enum Use : uint8_t {
    kVector,       // A bias, say.
    kTable,        // Its rows are looked up.
    kTiedTable,    // The same, and the output head multiplies by it.
    kHead,         // A matrix outside the layers, which keeps at least 8 bits.
    kMatrix,       // [out, in], for a product.
    kInOutMatrix,  // The same, but stored as [in, out].
    kFleeting,     // Unpacked, and read only while the model is being made.
  };

  std::string name;  // As in the base model's state_dict. "/name" is beside it, as a head is.
  Use use = kVector;
  Shape shape;              // By the config. A matrix's is [out, in], however it is stored.
  bool is_expected = true;  // Or else the config says that there is none.
};

// By a matrix's name, how large each of its inputs is.
using InputSizes = std::map<std::string, std::vector<float>>;

class Weights {
 public:
  virtual ~Weights() = default;

  virtual DType dtype() const = 0;  // Of the hidden states.
  virtual bool Has(const std::string& name) const = 0;
  // Left out if there is none.
  virtual Tensor Read(const Parameter& parameter) = 0;
  // The same where it lies, in any dtype, and with no copy that would outlive its use.
  virtual Tensor View(const Parameter& parameter) { return Read(parameter); }
  // It keeps alive all that has been or will be read, unless the caller sees to that.
  virtual std::shared_ptr<const void> memory() const { return nullptr; }
};

// Copies from a checkpoint, made one at a time. Matrices are packed at the precision, tables keep
// their dtype, and the rest are float32. At int4, a tied table is the packed head itself.
class CheckpointWeights : public Weights {
 public:
  // It finds the base model under whatever prefix a task head has put it.
  CheckpointWeights(const std::filesystem::path& folder, const Family& family, Precision precision);

  DType dtype() const override { return DType::kFloat32; }
  bool Has(const std::string& name) const override;
  Tensor Read(const Parameter& parameter) override;
  Tensor View(const Parameter& parameter) override;
  std::shared_ptr<const void> memory() const override { return copies_; }

  Checkpoint& checkpoint() { return checkpoint_; }
  std::string StoredName(const std::string& name) const;
  // Throws if the embeddings or the layers hold a parameter that nothing has read.
  void CheckAllRead() const;

 private:
  Checkpoint checkpoint_;
  Json paths_;
  Precision precision_;
  std::string prefix_;
  InputSizes input_sizes_;
  std::vector<Array> fleeting_;
  std::shared_ptr<std::vector<Array>> copies_ = std::make_shared<std::vector<Array>>();
};

}  // namespace seqfuse::models
