find_package(MPI REQUIRED COMPONENTS C)
pkg_check_modules(PETSC REQUIRED IMPORTED_TARGET PETSc>=3.17)

add_library(varinv_petsc_errors OBJECT collective_error.c)
target_link_libraries(varinv_petsc_errors PUBLIC varinv PkgConfig::PETSC MPI::MPI_C)
set_target_properties(varinv_petsc_errors PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)

add_library(varinv_petsc SHARED differences.c operators.c solve.c)
target_link_libraries(varinv_petsc PUBLIC varinv PkgConfig::PETSC MPI::MPI_C PRIVATE varinv_petsc_errors OpenMP::OpenMP_C)
set_target_properties(varinv_petsc PROPERTIES OUTPUT_NAME varinv-petsc C_VISIBILITY_PRESET hidden VERSION ${PROJECT_VERSION}
                                              SOVERSION ${PROJECT_VERSION_MAJOR} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
find_libraries_in(varinv_petsc $ORIGIN)

add_executable(varinv_mpi command/main.c command/describe.c command/load.c command/save.c)
target_link_libraries(varinv_mpi PRIVATE varinv_petsc varinv_petsc_errors varinv_terminal jansson)
set_target_properties(varinv_mpi PROPERTIES OUTPUT_NAME varinv-mpi RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
find_libraries_in(varinv_mpi ${COMMAND_PATHS})

add_executable(tomography_mpi ../examples/tomography_mpi.c)
target_link_libraries(tomography_mpi PRIVATE varinv_petsc m)
if(VARINV_TESTS)
  add_executable(test_ranks ../tests/mpi/test_ranks.c)
  target_link_libraries(test_ranks PRIVATE varinv_petsc m)
endif()

install(TARGETS varinv_petsc varinv_mpi)
configure_file(varinv-petsc.pc.in varinv-petsc.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/varinv-petsc.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
