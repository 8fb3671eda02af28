find_package(GTest REQUIRED)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)

add_executable(seqfuse_mpi_tests sharding_test.cc ../cpp/support/random_tensors.cc)
target_compile_options(seqfuse_mpi_tests PRIVATE -O1)
target_include_directories(seqfuse_mpi_tests PRIVATE ../cpp)
target_link_libraries(seqfuse_mpi_tests PRIVATE seqfuse::mpi seqfuse_internal MPI::MPI_CXX GTest::gtest)

foreach(ranks 2 3 4)
  add_test(NAME ShardedOverMpi/${ranks}
    COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} --oversubscribe --allow-run-as-root --mca btl self,vader
      $<TARGET_FILE:seqfuse_mpi_tests> --gtest_brief=1)
  set_tests_properties(ShardedOverMpi/${ranks} PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1 TIMEOUT 300)
endforeach()
