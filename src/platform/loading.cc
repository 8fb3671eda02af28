#include "platform/loading.h"

#include <dlfcn.h>

#include <filesystem>

namespace seqfuse {

std::string BesideThisLibrary(const char* file) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&BesideThisLibrary), &self);
  return std::filesystem::absolute(self.dli_fname).replace_filename(file);
}

LoadedSymbol LoadSymbol(const std::string& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = handle != nullptr ? dlsym(handle, name) : nullptr;
  return {address, address == nullptr ? dlerror() : ""};
}

}  // namespace seqfuse
