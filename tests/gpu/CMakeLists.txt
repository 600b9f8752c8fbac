# test_backend runs on every back end that it can open. It looks for the CUDA module beside itself.
set_target_properties(test_backend PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT TARGET backend_cuda)
  return()
endif()

# The mock lets the tests run the CUDA module without a GPU.
add_library(mock_cuda SHARED mock_cuda.c)
set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_include_directories(mock_cuda SYSTEM PRIVATE ${LAPACK_HEADER_DIR})
target_link_libraries(mock_cuda PRIVATE CUDA::toolkit PkgConfig::LIBRARIES)
target_link_options(mock_cuda PRIVATE LINKER:--as-needed)
add_test(NAME test_backend_on_mock COMMAND test_backend cuda)
set_tests_properties(test_backend_on_mock PROPERTIES
                     ENVIRONMENT "LD_PRELOAD=$<TARGET_FILE:mock_cuda>;ASAN_OPTIONS=verify_asan_link_order=0")
