# Loaded by the Python benchmark, so that everything is timed in one process and one thread pool.
add_library(seqfuse_machine MODULE machine.cc)
target_include_directories(seqfuse_machine PRIVATE .)
target_link_libraries(seqfuse_machine PRIVATE seqfuse seqfuse_internal hwy::hwy)

find_package(dnnl 3 CONFIG QUIET)
if(dnnl_FOUND)
  add_library(seqfuse_onednn_peer MODULE onednn_peer.cc)
  target_compile_features(seqfuse_onednn_peer PRIVATE cxx_std_20)
  target_link_libraries(seqfuse_onednn_peer PRIVATE DNNL::dnnl)
endif()
