find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/XxHash.cmake)

# Of apache-tvm-ffi we use only DLPack's header.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m; print(m.distribution('apache-tvm-ffi').locate_file('tvm_ffi/include'))"
  OUTPUT_VARIABLE dlpack_headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# With wheel.py-api set, the module uses the stable ABI alone. The part of nanobind that depends on
# Python's version then comes from the nanobind-backend package.
if(SKBUILD_SABI_VERSION)
  set(split_mode BACKEND_MODULE nanobind_backend)
endif()

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cc)
nanobind_add_module(_native ${sources} NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${split_mode})
target_include_directories(_native SYSTEM PRIVATE ${dlpack_headers} ${xxhash_headers})
target_link_libraries(_native PRIVATE seqfuse_static)
install(TARGETS _native LIBRARY DESTINATION seqfuse COMPONENT python)

# The module's type stub, where mypy_path in pyproject.toml expects it.
set(stub ${CMAKE_CURRENT_BINARY_DIR}/seqfuse/_native.pyi)
set(patterns ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/seqfuse)
set_property(TARGET _native APPEND PROPERTY LINK_DEPENDS ${patterns})
add_custom_command(TARGET _native POST_BUILD BYPRODUCTS ${stub} VERBATIM
  COMMAND ${Python_EXECUTABLE} -m nanobind.stubgen --quiet --module _native
    --import $<TARGET_FILE_DIR:_native> --pattern-file ${patterns} --output-file ${stub})
install(FILES ${stub} DESTINATION seqfuse COMPONENT python)
