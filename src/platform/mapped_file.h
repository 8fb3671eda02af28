#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace seqfuse {

// A regular file, mapped for reading. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const { return {data_.get(), size_}; }
  // Takes what has been read so far out of the process's resident memory. It can be read again.
  void Evict() const;

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

}  // namespace seqfuse
