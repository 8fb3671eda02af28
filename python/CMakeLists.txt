find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Of apache-tvm-ffi we use only DLPack's header.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m; print(m.distribution('apache-tvm-ffi').locate_file('tvm_ffi/include'))"
  OUTPUT_VARIABLE dlpack_headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cc)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native SYSTEM PRIVATE ${dlpack_headers})
target_link_libraries(_native PRIVATE seqfuse_static)
install(TARGETS _native LIBRARY DESTINATION seqfuse COMPONENT python)
