find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(seqfuse_tests ${sources})
target_compile_options(seqfuse_tests PRIVATE -O1)  # The tests compile in half the time.
target_link_libraries(seqfuse_tests PRIVATE seqfuse_static GTest::gtest_main dnnl)
gtest_discover_tests(seqfuse_tests DISCOVERY_MODE PRE_TEST)

add_test(NAME InstalledPackageWorks COMMAND ${PROJECT_SOURCE_DIR}/tests/install/cpp.sh ${PROJECT_BINARY_DIR})
