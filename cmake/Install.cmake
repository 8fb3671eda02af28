# A package that can be moved after it is installed, for find_package and pkg-config.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/seqfuse)
set(pkgconfig_dir ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

file(RELATIVE_PATH prefix_from_pkgconfig /${pkgconfig_dir} /)
configure_file(cmake/seqfuse.pc.in seqfuse.pc @ONLY)
write_basic_package_version_file(seqfuse-config-version.cmake COMPATIBILITY SameMinorVersion)

# Installing the Python package takes only the component named python.
install(TARGETS seqfuse EXPORT seqfuse INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/seqfuse TYPE INCLUDE)
install(EXPORT seqfuse NAMESPACE seqfuse:: FILE seqfuse-config.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/seqfuse-config-version.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/seqfuse.pc DESTINATION ${pkgconfig_dir})
