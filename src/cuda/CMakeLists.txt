# libseqfuse_cuda, which the library loads from its own folder when a CUDA tensor arrives.
add_library(seqfuse_cuda MODULE ${cuda_sources} ../base/tensor.cc ../platform/page_advice.cc)
target_include_directories(seqfuse_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
# The standard is a flag and not a feature: before 3.25.2, CMake does not know that nvcc has C++20.
target_compile_options(seqfuse_cuda PRIVATE -std=c++20
  $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda --expt-relaxed-constexpr
    $<$<BOOL:${SEQFUSE_WERROR}>:--Werror=all-warnings>>)
target_link_libraries(seqfuse_cuda PRIVATE CUDA::cublasLt)
target_link_options(seqfuse_cuda PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)
set_target_properties(seqfuse_cuda PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)

# cuDNN itself is loaded on first use. Its front end is headers, from PyPI's nvidia-cudnn-frontend.
find_path(SEQFUSE_CUDNN_FRONTEND cudnn_frontend.h PATH_SUFFIXES include)
find_path(SEQFUSE_CUDNN_HEADERS cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(SEQFUSE_CUDNN_FRONTEND AND SEQFUSE_CUDNN_HEADERS)
  target_sources(seqfuse_cuda PRIVATE attention/cudnn_attention.cu attention/cudnn_graphs.cc)
  set_source_files_properties(gpu.cu PROPERTIES COMPILE_DEFINITIONS SEQFUSE_HAS_CUDNN)
  set_source_files_properties(attention/cudnn_graphs.cc PROPERTIES
    COMPILE_DEFINITIONS "NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING;CUDNN_FRONTEND_SKIP_JSON_LIB"
    COMPILE_OPTIONS -O0)  # Otherwise it takes minutes.
  target_include_directories(seqfuse_cuda SYSTEM PRIVATE ${SEQFUSE_CUDNN_FRONTEND} ${SEQFUSE_CUDNN_HEADERS})
  target_link_libraries(seqfuse_cuda PRIVATE ${CMAKE_DL_LIBS})
endif()

install(TARGETS seqfuse_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
if(SKBUILD)
  install(TARGETS seqfuse_cuda LIBRARY DESTINATION seqfuse COMPONENT python-cuda)
endif()
