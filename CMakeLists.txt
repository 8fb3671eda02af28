cmake_minimum_required(VERSION 3.24)
project(seqfuse VERSION 0.3.0 LANGUAGES CXX)

option(SEQFUSE_BUILD_TESTS "Build the C++ tests, examples and benchmarks" OFF)
option(SEQFUSE_BUILD_COMMUNICATORS "Build the MPI and NCCL libraries, where they are found" ON)
set(SEQFUSE_BUILD_CUDA OFF CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for where nvcc 13 is found")
option(SEQFUSE_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/Highway.cmake)
include(cmake/Json.cmake)

# The flags of everything that we compile. Contraction is off so that a formula rounds the same way
# wherever it is inlined; the kernels ask for fused multiply-adds by name.
add_library(seqfuse_internal INTERFACE)
target_compile_features(seqfuse_internal INTERFACE cxx_std_20)
target_include_directories(seqfuse_internal INTERFACE include src)
target_include_directories(seqfuse_internal SYSTEM INTERFACE ${highway_headers} ${json_headers})
target_compile_options(seqfuse_internal INTERFACE
  -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi
  $<$<BOOL:${SEQFUSE_WERROR}>:-Werror>)

# The Python module and the tests link this, and reach the internals.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.cc)
list(FILTER sources EXCLUDE REGEX "^src/(comm|cuda)/")
add_library(seqfuse_static STATIC ${sources} ${PROJECT_BINARY_DIR}/families.cc)
target_link_libraries(seqfuse_static PUBLIC seqfuse_internal OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

# Parsing these is a quarter of a short file's time. clang-tidy does without, and so finds a missing #include.
target_precompile_headers(seqfuse_static PRIVATE <algorithm> <array> <atomic> <cmath> <functional>
  <memory> <mutex> <optional> <ranges> <span> <sstream> <string> <variant> <vector>)

# Users link this, which exports only the public API.
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
add_library(seqfuse SHARED $<TARGET_OBJECTS:seqfuse_static>)
add_library(seqfuse::seqfuse ALIAS seqfuse)
set_target_properties(seqfuse PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINK_DEPENDS ${exports})
target_compile_features(seqfuse INTERFACE cxx_std_20)
target_include_directories(seqfuse INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(seqfuse PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(seqfuse PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
include(cmake/Install.cmake)
if(SEQFUSE_BUILD_COMMUNICATORS)
  add_subdirectory(src/comm)
endif()

include(cmake/Cuda.cmake)

# GCC weaves independent chains of vector operations together only if asked; see MapVectors().
set(transcendental attention/forward.cc attention/backward.cc attention/rounded.cc matmul/quantize.cc
  simd/pointwise.cc recurrent/gru_cell.cc recurrent/lstm_cell.cc recurrent/rnn_cell.cc
  scan/forward.cc scan/backward.cc)
list(TRANSFORM transcendental PREPEND src/cpu/)
set_source_files_properties(${transcendental} PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

if(SKBUILD)
  add_subdirectory(python)
endif()
if(SEQFUSE_BUILD_TESTS)
  enable_language(C)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(SEQFUSE_BUILD_COMMUNICATORS)
    add_subdirectory(tests/mpi)
  endif()
  if(TARGET seqfuse_cuda)
    add_subdirectory(tests/cuda)
  endif()
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
endif()
