# An outside project. It finds an installed seqfuse, or builds the one in SEQFUSE_SOURCE.
cmake_minimum_required(VERSION 3.24)
project(outside LANGUAGES C CXX)

if(SEQFUSE_SOURCE)
  add_subdirectory(${SEQFUSE_SOURCE} seqfuse)
else()
  find_package(seqfuse 0.1 REQUIRED)
endif()
add_executable(char_lstm ../../examples/char_lstm.cc)
target_link_libraries(char_lstm PRIVATE seqfuse::seqfuse)
add_executable(on_gpu_static on_gpu.cc)
target_link_libraries(on_gpu_static PRIVATE seqfuse::static)
