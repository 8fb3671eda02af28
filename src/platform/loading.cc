#include "platform/loading.h"

#include <dlfcn.h>
#include <sys/auxv.h>

#include <filesystem>

namespace seqfuse {

std::string BesideThisLibrary(const char* file) {
  Dl_info self{}, program{};
  dladdr(reinterpret_cast<void*>(&BesideThisLibrary), &self);
  dladdr(reinterpret_cast<void*>(getauxval(AT_PHDR)), &program);
  // dladdr() names a program by its argv[0], which would be taken from the working directory.
  const bool in_program = self.dli_fbase == program.dli_fbase;
  std::error_code unknown;
  return (in_program ? std::filesystem::read_symlink("/proc/self/exe", unknown)
                     : std::filesystem::absolute(self.dli_fname))
      .replace_filename(file);
}

LoadedSymbol LoadSymbol(const std::string& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = handle != nullptr ? dlsym(handle, name) : nullptr;
  return {address, address == nullptr ? dlerror() : ""};
}

}  // namespace seqfuse
