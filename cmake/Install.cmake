include(CMakePackageConfigHelpers)
set(PACKAGE_DIR ${CMAKE_INSTALL_LIBDIR}/cmake/varinv)

install(TARGETS varinv EXPORT varinv FILE_SET HEADERS)
install(TARGETS varinv_cli)
install(TARGETS ${MODULES} DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(FILES LICENSE TYPE DOC)

install(EXPORT varinv NAMESPACE varinv:: FILE varinv-config.cmake DESTINATION ${PACKAGE_DIR})
write_basic_package_version_file(varinv-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/varinv-config-version.cmake DESTINATION ${PACKAGE_DIR})

# Paths are relative to the .pc file, so that "cmake --install --prefix" works.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
           OUTPUT_VARIABLE INCLUDE_FROM_LIB)
configure_file(cmake/varinv.pc.in varinv.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/varinv.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
