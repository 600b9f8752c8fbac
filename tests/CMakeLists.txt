pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
# Debian's packages of pytest, NumPy and SciPy belong to the system's Python.
find_program(TEST_PYTHON python3 HINTS /usr/bin REQUIRED)

add_library(test_support STATIC c/support.c)
target_link_libraries(test_support PUBLIC varinv_objects PkgConfig::CMOCKA)

file(GLOB C_TESTS CONFIGURE_DEPENDS c/test_*.c)
foreach(source ${C_TESTS})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  # Allocation failure injection takes minutes, and needs the sanitizers to detect leaks and invalid accesses.
  if(name STREQUAL test_failures AND NOT VARINV_SANITIZE)
    add_test(NAME ${name} COMMAND ${name} test_concurrent_*)
  else()
    add_test(NAME ${name} COMMAND ${name})
  endif()
endforeach()
target_link_options(test_failures PRIVATE LINKER:--wrap=malloc,--wrap=calloc)
add_subdirectory(gpu)

foreach(name first_solve file_to_report slides_table)
  add_executable(${name} ${PROJECT_SOURCE_DIR}/examples/${name}.c)
  target_link_libraries(${name} PRIVATE varinv m)
endforeach()

file(GLOB COMMAND_TESTS CONFIGURE_DEPENDS cli/test_*.py)
foreach(source ${COMMAND_TESTS})
  cmake_path(GET source STEM name)
  add_test(NAME ${name} COMMAND ${TEST_PYTHON} -B -m pytest -q -rxs -p no:cacheprovider ${source})
  set_tests_properties(${name} PROPERTIES
                       ENVIRONMENT "VARINV_BUILD=${PROJECT_BINARY_DIR};VARINV_SANITIZED=${VARINV_SANITIZE}")
  # The files run in parallel, and threads add up to 60% to the CPU time of small problems.
  if(NOT name STREQUAL test_images)
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT OMP_NUM_THREADS=1)
  endif()
  if(name MATCHES "(calibration|pairs)$")
    set_tests_properties(${name} PROPERTIES LABELS calibration)
  endif()
endforeach()

# CTest starts tests in order of decreasing COST, so the longest ones do not run alone at the end.
set_tests_properties(test_failures test_sampler_calibration test_calibration PROPERTIES COST 300)
set_tests_properties(test_engines test_pairs test_studies test_fit test_images PROPERTIES COST 100)
set_tests_properties(test_sampler test_instruments test_cases test_robust PROPERTIES COST 30)
