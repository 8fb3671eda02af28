find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(seqfuse_tests ${sources})
target_compile_options(seqfuse_tests PRIVATE -O1)  # The tests compile in half the time.
target_link_libraries(seqfuse_tests PRIVATE seqfuse seqfuse_internal GTest::gtest_main OpenMP::OpenMP_CXX)
gtest_discover_tests(seqfuse_tests DISCOVERY_MODE PRE_TEST)
