# A package that can be moved after it is installed, for find_package and pkg-config.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/seqfuse)
set(pkgconfig_dir ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The static library for users, without our own flags and headers. It names the OpenMP that it was
# compiled for, so that they need not look for one.
set(needed ${OpenMP_CXX_LIB_NAMES} ${CMAKE_DL_LIBS})
set(cxx_runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER cxx_runtime INCLUDE REGEX "c\\+\\+|^m$")
add_library(seqfuse_archive STATIC $<TARGET_OBJECTS:seqfuse_static>)
add_library(seqfuse::static ALIAS seqfuse_archive)
set_target_properties(seqfuse_archive PROPERTIES OUTPUT_NAME seqfuse EXPORT_NAME static)
target_compile_features(seqfuse_archive INTERFACE cxx_std_20)
target_include_directories(seqfuse_archive INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(seqfuse_archive INTERFACE ${needed} "$<$<LINK_LANGUAGE:C>:${cxx_runtime}>")

# A linker takes the shared library of the two, so the static one has a pkg-config name of its own.
file(RELATIVE_PATH prefix_from_pkgconfig /${pkgconfig_dir} /)
list(APPEND needed ${cxx_runtime})
list(JOIN needed " -l" static_libs)
function(write_pkgconfig name libs)
  configure_file(cmake/seqfuse.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${pkgconfig_dir})
endfunction()
write_pkgconfig(seqfuse -lseqfuse)
write_pkgconfig(seqfuse-static "-l:libseqfuse.a -l${static_libs}")

write_basic_package_version_file(seqfuse-config-version.cmake COMPATIBILITY SameMajorVersion)

# Installing the Python package takes only the component named python.
install(TARGETS seqfuse seqfuse_archive EXPORT seqfuse INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/seqfuse TYPE INCLUDE)
install(EXPORT seqfuse NAMESPACE seqfuse:: FILE seqfuse-config.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/seqfuse-config-version.cmake DESTINATION ${package_dir})
