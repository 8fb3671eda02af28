#include <mutex>

#include "models/checkpoint.h"
#include "seqfuse/checkpoint.h"

namespace seqfuse {
namespace {

constexpr const char* kName = "checkpoint";

models::Checkpoint Opened(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) ? models::Checkpoint::OfFolder(path)
                                                      : models::Checkpoint::OfFile(path);
}

}  // namespace

struct Checkpoint::Files {
  explicit Files(const std::filesystem::path& path) : tensors(Opened(path)) {}

  models::Checkpoint tensors;
  const std::vector<std::string> names = tensors.Names();
  std::mutex copying;
};

Checkpoint::Checkpoint(const std::filesystem::path& path)
    : files_(NamingErrors(kName, [&] { return std::make_shared<Files>(path); })) {}

const std::vector<std::string>& Checkpoint::names() const& { return files_->names; }
bool Checkpoint::Has(const std::string& name) const { return files_->tensors.Has(name); }

Shape Checkpoint::ShapeOf(const std::string& name) const {
  return NamingErrors(kName, [&] { return files_->tensors.ShapeOf(name); });
}

Array Checkpoint::Read(const std::string& name) const {
  const std::scoped_lock lock(files_->copying);
  return NamingErrors(kName, [&] { return files_->tensors.OfAnyType(name); });
}

Array Checkpoint::ReadPacked(const std::string& name, Precision precision) const {
  const std::scoped_lock lock(files_->copying);
  models::Checkpoint& tensors = files_->tensors;
  return NamingErrors(kName,
                      [&] { return tensors.Packed(name, tensors.MatrixShape(name), precision); });
}

}  // namespace seqfuse
