# The back end's own sources as plain C++, on the emulator, whose headers come first.
file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cc)
add_library(seqfuse_cuda_emulated MODULE
  ${cuda_sources} ${emulator_sources}
  ${PROJECT_SOURCE_DIR}/src/platform/page_advice.cc ${PROJECT_SOURCE_DIR}/src/base/tensor.cc)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-O1;-fsanitize=alignment,bounds;-fsanitize-undefined-trap-on-error")
target_include_directories(seqfuse_cuda_emulated BEFORE PRIVATE emulator)
target_include_directories(seqfuse_cuda_emulated SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
# Kernels read memory as whatever type suits them, and fibers jump between stacks.
target_compile_options(seqfuse_cuda_emulated PRIVATE -fno-strict-aliasing -fcf-protection=none)
target_link_libraries(seqfuse_cuda_emulated PRIVATE seqfuse_internal)
target_link_options(seqfuse_cuda_emulated PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/cuda/exports.map LINKER:--no-undefined)

# The tests named Gpu skip where there is none. These run the same ones on the emulator.
foreach(shard RANGE 2)
  add_test(NAME EmulatedGpu/${shard} COMMAND seqfuse_tests --gtest_filter=*Gpu*:-*WideLstm*)
  set_property(TEST EmulatedGpu/${shard} PROPERTY ENVIRONMENT
    SEQFUSE_CUDA_LIBRARY=$<TARGET_FILE:seqfuse_cuda_emulated> SEQFUSE_TEST_ROUNDS=0.1
    GTEST_TOTAL_SHARDS=3 GTEST_SHARD_INDEX=${shard})
  set_property(TEST EmulatedGpu/${shard} PROPERTY FAIL_REGULAR_EXPRESSION SKIPPED)
endforeach()

# Only as many multiprocessors as an H100's bring these to the persistent kernel.
add_test(NAME EmulatedGpu/WideLstm COMMAND seqfuse_tests --gtest_filter=*WideLstm/1)
set_tests_properties(EmulatedGpu/WideLstm PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED ENVIRONMENT
  "SEQFUSE_CUDA_LIBRARY=$<TARGET_FILE:seqfuse_cuda_emulated>;SEQFUSE_EMULATED_MULTIPROCESSORS=132")

# The tests hold the library's code, so they look for the real back end beside themselves.
file(CREATE_LINK ${PROJECT_BINARY_DIR}/libseqfuse_cuda.so
  ${PROJECT_BINARY_DIR}/tests/cpp/libseqfuse_cuda.so SYMBOLIC)
