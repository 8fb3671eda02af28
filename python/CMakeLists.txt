find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cc)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native SYSTEM PRIVATE ${PROJECT_SOURCE_DIR}/third_party)
target_link_libraries(_native PRIVATE seqfuse_static)
install(TARGETS _native LIBRARY DESTINATION seqfuse COMPONENT python)
