# Sets highway_headers: the system's Highway, or else a pinned release. We use only its headers, so
# nothing that we build needs its library at run time.
find_package(hwy 1.0.3 QUIET)
if(hwy_FOUND)
  get_target_property(highway_headers hwy::hwy INTERFACE_INCLUDE_DIRECTORIES)
else()
  include(FetchContent)
  FetchContent_Declare(highway
    GIT_REPOSITORY https://github.com/google/highway.git GIT_TAG 1.2.0 GIT_SHALLOW TRUE
    SOURCE_SUBDIR hwy)  # It has no CMakeLists.txt, so nothing of Highway's is built.
  FetchContent_MakeAvailable(highway)
  set(highway_headers ${highway_SOURCE_DIR})
endif()
