#include "backend/cuda/session.h"

#include <pthread.h>
#include <stdint.h>
#include <unistd.h>

/* Freed small allocations stay reserved up to this total, so that short operations avoid the driver. */
static constexpr uint64_t MAX_RETAINED_BYTES = 256 << 20;

vi_cuda_session vi_cuda;

static pthread_mutex_t session_mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static _Atomic pid_t owner_process; /* 0 until the session exists */

vi_status vi_check_cuda(vi_context *cx, cudaError_t status, const char *function_name) {
  if (status == cudaSuccess)
    return VI_OK;
  cudaGetLastError(); /* Other users of the runtime must not see this error. */
  return VI_FAIL(cx, status == cudaErrorMemoryAllocation ? VI_ERROR_MEMORY : VI_ERROR_SYSTEM,
                 "the CUDA call %s failed: %s", function_name, cudaGetErrorString(status));
}

vi_status vi_check_cublas(vi_context *cx, cublasStatus_t status, const char *function_name) {
  if (status == CUBLAS_STATUS_SUCCESS)
    return VI_OK;
  return VI_FAIL(cx, status == CUBLAS_STATUS_ALLOC_FAILED ? VI_ERROR_MEMORY : VI_ERROR_SYSTEM,
                 "the CUDA call %s failed: %s", function_name, cublasGetStatusString(status));
}

vi_status vi_check_cusolver(vi_context *cx, cusolverStatus_t status, const char *function_name) {
  if (status == CUSOLVER_STATUS_SUCCESS)
    return VI_OK;
  return VI_FAIL(cx, status == CUSOLVER_STATUS_ALLOC_FAILED ? VI_ERROR_MEMORY : VI_ERROR_SYSTEM,
                 "the CUDA call %s failed with cuSOLVER status %d", function_name, (int)status);
}

/* A forked child skips the mutex, which another thread may have held at the fork. Its CUDA calls fail. */
int vi_lock_cuda_session() {
  if (owner_process == getpid())
    pthread_mutex_lock(&session_mutex);
  int caller_device = vi_cuda.device_index;
  cudaGetDevice(&caller_device);
  if (caller_device != vi_cuda.device_index)
    cudaSetDevice(vi_cuda.device_index); /* If this fails, so does the operation. */
  return caller_device;
}

void vi_unlock_cuda_session(const int *caller_device) {
  if (*caller_device != vi_cuda.device_index)
    cudaSetDevice(*caller_device);
  if (owner_process == getpid())
    pthread_mutex_unlock(&session_mutex);
}

/* These two skip what exists, so a call after a failure continues where that one stopped. */
static vi_status create_transfer_resources(vi_context *cx) {
  if (!vi_cuda.upload_stream)
    VI_TRY_CUDA(cx, cudaStreamCreateWithFlags, &vi_cuda.upload_stream, cudaStreamNonBlocking);
  for (size_t k = 0; k < VI_STAGING_BUFFER_COUNT; k++)
    if (!vi_cuda.staging_events[k])
      VI_TRY_CUDA(cx, cudaEventCreateWithFlags, &vi_cuda.staging_events[k], cudaEventDisableTiming);
  if (!vi_cuda.staging_memory)
    VI_TRY_CUDA(cx, cudaMallocHost, (void **)&vi_cuda.staging_memory,
                VI_STAGING_BUFFER_COUNT * VI_STAGING_BUFFER_LENGTH * sizeof(double));
  return VI_OK;
}

static vi_status create_compute_resources(vi_context *cx) {
  const struct cudaMemPoolProps properties = {
      .allocType = cudaMemAllocationTypePinned,
      .location = {.type = cudaMemLocationTypeDevice, .id = vi_cuda.device_index}};
  if (!vi_cuda.small_allocations)
    VI_TRY_CUDA(cx, cudaMemPoolCreate, &vi_cuda.small_allocations, &properties);
  VI_TRY_CUDA(cx, cudaMemPoolSetAttribute, vi_cuda.small_allocations, cudaMemPoolAttrReleaseThreshold,
              &(uint64_t){MAX_RETAINED_BYTES});
  if (!vi_cuda.blas)
    VI_TRY(vi_check_cublas(cx, cublasCreate(&vi_cuda.blas), "cublasCreate"));
  if (!vi_cuda.solver)
    VI_TRY(vi_check_cusolver(cx, cusolverDnCreate(&vi_cuda.solver), "cusolverDnCreate"));
  return vi_check_cusolver(cx, cusolverDnCreateParams(&vi_cuda.solver_parameters), "cusolverDnCreateParams");
}

static vi_status create_session(vi_context *cx) {
  VI_TRY_CUDA(cx, cudaGetDevice, &vi_cuda.device_index);
  VI_TRY(create_transfer_resources(cx));
  VI_TRY(create_compute_resources(cx));
  owner_process = getpid();
  return VI_OK;
}

vi_status vi_open_cuda_session(vi_context *cx) {
  if (owner_process != 0 && owner_process != getpid())
    return VI_FAIL(cx, VI_ERROR_SYSTEM,
                   "CUDA cannot be used in a process that was forked after its first use");
  pthread_mutex_lock(&session_mutex);
  const vi_status status = owner_process != 0 ? VI_OK : create_session(cx);
  pthread_mutex_unlock(&session_mutex);
  return status;
}
