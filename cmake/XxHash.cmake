# Sets xxhash_headers: the system's xxHash, or else a pinned release. We use only its header.
find_path(xxhash_headers xxhash.h)
if(NOT xxhash_headers)
  include(FetchContent)
  FetchContent_Declare(xxhash
    GIT_REPOSITORY https://github.com/Cyan4973/xxHash.git GIT_TAG v0.8.3 GIT_SHALLOW TRUE
    SOURCE_SUBDIR doc)  # It has no CMakeLists.txt, so nothing of xxHash's is built.
  FetchContent_MakeAvailable(xxhash)
  set(xxhash_headers ${xxhash_SOURCE_DIR})
endif()
