# Loaded by the Python benchmark, so that everything is timed in one process and one thread pool.
add_library(seqfuse_machine MODULE harness/machine.cc harness/native_calls.cc)
target_include_directories(seqfuse_machine PRIVATE .)
target_link_libraries(seqfuse_machine PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,seqfuse_static>)

add_executable(seqfuse_stream_steps harness/stream_steps.cc)
target_link_libraries(seqfuse_stream_steps PRIVATE seqfuse::seqfuse)

add_executable(seqfuse_generator_start harness/generator_start.cc)
target_link_libraries(seqfuse_generator_start PRIVATE seqfuse::seqfuse)

set(SEQFUSE_ONEDNN_PREFIX "" CACHE PATH "Where oneDNN 3 is installed, to time it as a peer")
if(SEQFUSE_ONEDNN_PREFIX)
  add_library(seqfuse_onednn_peer MODULE peers/onednn_peer.cc)
  target_compile_features(seqfuse_onednn_peer PRIVATE cxx_std_20)
  target_include_directories(seqfuse_onednn_peer SYSTEM PRIVATE ${SEQFUSE_ONEDNN_PREFIX}/include)
  target_link_libraries(seqfuse_onednn_peer PRIVATE ${SEQFUSE_ONEDNN_PREFIX}/lib/libdnnl.so)
endif()
