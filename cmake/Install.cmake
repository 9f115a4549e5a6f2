include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/weightwire)
install(TARGETS weightwire EXPORT weightwire)
install(DIRECTORY include/weightwire TYPE INCLUDE)
# Every dependency is private to the shared library, so the exported target is the whole package.
install(EXPORT weightwire NAMESPACE weightwire:: FILE weightwire-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(weightwire-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/weightwire-config-version.cmake DESTINATION ${package_dir})
install(FILES LICENSE TYPE DOC)
if(WEIGHTWIRE_PROGRAM)
  install(TARGETS weightwire_program)
endif()
