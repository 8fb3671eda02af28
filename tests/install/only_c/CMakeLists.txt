# An outside project with no C++ compiler, which links the static library.
cmake_minimum_required(VERSION 3.24)
project(only_c LANGUAGES C)

find_package(seqfuse 0.1 REQUIRED)
add_executable(layer_norm ../../../examples/layer_norm.c)
target_link_libraries(layer_norm PRIVATE seqfuse::static)
