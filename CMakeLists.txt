cmake_minimum_required(VERSION 3.18)
project(varinv VERSION 0.1.0 LANGUAGES C CXX DESCRIPTION "Ill-posed problems, with error bars and no parameter to tune")

option(VARINV_TESTS "Build the tests and the examples" OFF)
option(VARINV_BENCH "Build the benchmarks' helper library, which needs GSL" OFF)
option(VARINV_PETSC "Build varinv-petsc and varinv-mpi, which need PETSc and MPI" OFF)
option(VARINV_WERROR "Treat compiler warnings as errors" OFF)
option(VARINV_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(GNUInstallDirs)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wvla -Wno-missing-field-initializers -Wno-psabi
                    -fno-math-errno -ffp-contract=fast)
if(VARINV_WERROR)
  add_compile_options(-Werror)
endif()
if(VARINV_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(OpenMP REQUIRED COMPONENTS C)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET openblas jansson muparser nettle fftw3 libpng)
pkg_check_modules(POPT REQUIRED IMPORTED_TARGET popt)
find_library(CSV_LIBRARY csv REQUIRED)
find_library(FFTW_THREADS_LIBRARY fftw3_threads REQUIRED)
find_library(RMATH_LIBRARY Rmath REQUIRED) # Its pkg-config file names a folder that only R installs.
find_path(LAPACK_HEADER_DIR lapack.h HINTS ${LIBRARIES_INCLUDE_DIRS} REQUIRED)
find_library(CHOLMOD_LIBRARY cholmod REQUIRED)
find_path(CHOLMOD_DIR cholmod.h PATH_SUFFIXES suitesparse REQUIRED)
find_path(RANDOM123_DIR Random123/philox.h REQUIRED)

# The tests link these objects directly, to reach what the shared library hides.
file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS src/*.c src/*.cpp)
list(FILTER SOURCES EXCLUDE REGEX "/formats/modules/")
add_library(varinv_objects OBJECT ${SOURCES})
set_target_properties(varinv_objects PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden
                                                CXX_VISIBILITY_PRESET hidden)
target_compile_definitions(varinv_objects PRIVATE VI_VERSION="${PROJECT_VERSION}")
target_include_directories(varinv_objects PUBLIC include src)
target_include_directories(varinv_objects SYSTEM PRIVATE ${LAPACK_HEADER_DIR} ${RANDOM123_DIR} ${CHOLMOD_DIR})
target_link_libraries(varinv_objects PUBLIC ${FFTW_THREADS_LIBRARY} PkgConfig::LIBRARIES ${CSV_LIBRARY} ${RMATH_LIBRARY}
                                            ${CHOLMOD_LIBRARY} OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})

add_library(varinv SHARED)
add_library(varinv::varinv ALIAS varinv)
target_link_libraries(varinv PRIVATE varinv_objects)
target_include_directories(varinv PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(varinv PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                                        INSTALL_RPATH_USE_LINK_PATH ON)

include(cmake/Modules.cmake)

add_library(varinv_terminal OBJECT cli/arguments.c cli/progress.c)
target_link_libraries(varinv_terminal PUBLIC varinv PkgConfig::POPT)
add_executable(varinv_cli cli/main.c)
target_link_libraries(varinv_cli PRIVATE varinv_terminal)
file(RELATIVE_PATH LIB_FROM_BIN ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(varinv_cli PROPERTIES OUTPUT_NAME varinv INSTALL_RPATH "$ORIGIN/${LIB_FROM_BIN}")

if(SKBUILD)
  include(cmake/Python.cmake)
else()
  include(cmake/Install.cmake)
endif()
if(VARINV_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(VARINV_PETSC)
  add_subdirectory(petsc)
endif()
if(VARINV_BENCH)
  add_subdirectory(bench)
endif()
