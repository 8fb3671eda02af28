include(GoogleTest)
include_directories(.)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
list(FILTER sources EXCLUDE REGEX ^on_request/)
set(SEQFUSE_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, to test with no system library, and so without oneDNN")
if(SEQFUSE_GTEST_SOURCE)
  add_subdirectory(${SEQFUSE_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
  list(FILTER sources EXCLUDE REGEX onednn_test)
else()
  find_package(GTest REQUIRED)
  set(onednn dnnl)
endif()

add_executable(seqfuse_tests ${sources})
target_link_libraries(seqfuse_tests PRIVATE seqfuse_static GTest::gtest_main ${onednn})
# models_test.cc counts these calls.
target_link_options(seqfuse_tests PRIVATE LINKER:--wrap=pthread_mutex_lock,--wrap=__cxa_guard_acquire)
gtest_discover_tests(seqfuse_tests DISCOVERY_MODE PRE_TEST)

# The tests compile in half the time, and the cases, which have no loops of their own, in a quarter.
target_compile_options(seqfuse_tests PRIVATE -O1)
file(GLOB_RECURSE cases bad_input_test.cc c_api_test.cc cases_test.cc framework_test.cc models_test.cc problems.cc runtime_test.cc)
set_source_files_properties(${cases} PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
target_precompile_headers(seqfuse_tests PRIVATE <gtest/gtest.h> <cmath> <functional> <random> <ranges>)

add_test(NAME InstalledPackageWorks COMMAND ${PROJECT_SOURCE_DIR}/tests/install/cpp.sh ${PROJECT_BINARY_DIR})

add_executable(seqfuse_large_tests EXCLUDE_FROM_ALL on_request/large_test.cc support/random_tensors.cc)
target_link_libraries(seqfuse_large_tests PRIVATE seqfuse_static GTest::gtest_main)

add_executable(seqfuse_c_api_fuzzer EXCLUDE_FROM_ALL on_request/c_api_fuzzer.cc)
target_link_libraries(seqfuse_c_api_fuzzer PRIVATE seqfuse_static)
add_executable(seqfuse_checkpoint_fuzzer EXCLUDE_FROM_ALL on_request/checkpoint_fuzzer.cc support/checkpoints.cc)
target_link_libraries(seqfuse_checkpoint_fuzzer PRIVATE seqfuse_static)
option(SEQFUSE_FUZZ "Show libFuzzer the branches of the code that checks and plans" OFF)
if(SEQFUSE_FUZZ)
  set(src ${PROJECT_SOURCE_DIR}/src)
  file(GLOB_RECURSE front_end ${src}/base/*.cc ${src}/c_api/*.cc ${src}/compat/*.cc ${src}/ops/*.cc
    ${src}/models/*.cc ${src}/plan/*.cc on_request/*_fuzzer.cc)
  list(FILTER front_end EXCLUDE REGEX "/(copy|formulas|reference)\\.cc")
  set_source_files_properties(${front_end} DIRECTORY ${PROJECT_SOURCE_DIR} .
    PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link SKIP_PRECOMPILE_HEADERS ON)
  target_link_options(seqfuse_c_api_fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_options(seqfuse_checkpoint_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
