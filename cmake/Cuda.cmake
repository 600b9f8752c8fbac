# The CUDA back end is a module, built where the toolkit is found. It is plain C on the toolkit's libraries, so
# nvcc is not run. -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON leaves it out.
find_package(CUDAToolkit 13 QUIET)
if(NOT TARGET CUDA::cusolver)
  return()
endif()
file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS src/backend/cuda/*.c)
add_library(backend_cuda MODULE ${CUDA_SOURCES})
target_link_libraries(backend_cuda PRIVATE varinv_parts CUDA::cusolver CUDA::cublas CUDA::cudart)
target_link_options(backend_cuda PRIVATE LINKER:--as-needed,--exclude-libs,ALL,--no-undefined)
set_target_properties(backend_cuda PROPERTIES OUTPUT_NAME varinv-cuda-${PROJECT_VERSION} C_VISIBILITY_PRESET hidden)
find_libraries_in(backend_cuda)
list(APPEND MODULES backend_cuda)
