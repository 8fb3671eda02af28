// The tensors in some safetensors files, and copies of them for a model to own.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/json.h"
#include "platform/mapped_file.h"
#include "seqfuse/tensor.h"

namespace seqfuse::models {

// It checks every header against its file when it is made, and a tensor's shape before it copies
// it. So no size that a file merely claims is ever allocated. A tensor that was tied to others has
// all their names, which share its copy.
class Checkpoint {
 public:
  static Checkpoint OfFile(const std::filesystem::path& file);
  // model.safetensors, or the shards that model.safetensors.index.json lists.
  static Checkpoint OfFolder(const std::filesystem::path& folder);

  const std::string& name() const { return name_; }
  bool Has(const std::string& tensor) const { return entries_.contains(tensor); }
  std::vector<std::string> Names() const;
  const Shape& ShapeOf(const std::string& tensor) const { return Find(tensor).shape; }
  // What comes before `path` in each name that ends with it: nothing, or something and a dot.
  std::vector<std::string> PrefixesOf(const std::string& path) const;
  // Of a matrix that is not empty.
  const Shape& MatrixShape(const std::string& tensor) const;

  // Puts each of `parts` in the place of `path` wherever a name has that among its modules. Several
  // parts divide the tensor's rows equally.
  void Rename(const std::string& path, const std::vector<std::string>& parts);

  // In the file, which must stay as it is while this is read.
  Tensor View(const std::string& tensor, const Shape& shape);
  // With kNone, the copy keeps the file's dtype.
  Array Dense(const std::string& tensor, const Shape& shape, DType dtype = DType::kFloat32);
  // The same as float32, unless it holds integers or flags.
  Array OfAnyType(const std::string& tensor);
  // It is float32 and [out, in], whatever the file holds. The shape is the one in the file.
  Array Packed(const std::string& tensor, const Shape& shape, Precision precision,
               bool is_in_out = false, std::span<const float> input_sizes = {});

  // The first parameter that nothing has read. It belongs to some option that we lack.
  std::optional<std::string> Unread(FunctionRef<bool(std::string_view tensor)> is_of_model) const;

 private:
  struct Stored {
    MappedFile file;
    std::string dtype;
    Shape shape;
    const char* data;
    std::map<DType, Array> dense;
    std::map<std::pair<Precision, bool>, Array> packed;
  };
  struct Entry {
    std::shared_ptr<Stored> stored;
    bool is_tied = false;  // Only the metadata has this name.
    bool read = false;
  };

  explicit Checkpoint(std::string name) : name_(std::move(name)) {}
  void Add(const std::filesystem::path& path);
  void AddTies(const Json& metadata);
  Stored& Find(const std::string& tensor) const;

  std::string name_;
  std::map<std::string, Entry> entries_;
};

// A broken link exists, so that reading it fails and it is not passed over.
bool Exists(const std::filesystem::path& path);
// What a file of the folder names. It may not lead elsewhere.
std::filesystem::path Within(const std::filesystem::path& folder, const Json& name);
// With commas between them.
std::string Listed(const std::vector<std::string>& names);

}  // namespace seqfuse::models
