// Loading shared libraries.
#pragma once

#include <string>

namespace seqfuse {

// The path of `file` in the folder of the library, Python module or program that holds this code.
std::string BesideThisLibrary(const char* file);

struct LoadedSymbol {
  void* address;
  std::string failure;  // If the address is null.
};

// The library stays loaded.
LoadedSymbol LoadSymbol(const std::string& library, const char* name);

}  // namespace seqfuse
