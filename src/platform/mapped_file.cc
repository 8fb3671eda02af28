#include "platform/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/fail.h"

namespace seqfuse {
namespace {

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

[[noreturn]] void FailToRead(const std::filesystem::path& path) {
  const int error = errno;
  if (error == ENOMEM) throw std::bad_alloc();
  Fail("cannot read ", path.native(), ": ", std::generic_category().message(error));
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // Opening a pipe would wait for a writer.
  const Descriptor file = {open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status = {};
  if (file.number < 0 || fstat(file.number, &status) != 0) FailToRead(path);
  Require(S_ISREG(status.st_mode), path.native(), " is not a regular file");
  size_ = status.st_size;
  if (size_ == 0) return;
  void* data = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (data == MAP_FAILED) FailToRead(path);
  data_.reset(static_cast<char*>(data), [size = size_](char* mapped) { munmap(mapped, size); });
}

void MappedFile::Evict() const { madvise(data_.get(), size_, MADV_DONTNEED); }

}  // namespace seqfuse
