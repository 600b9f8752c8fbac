/* The CUDA module's process-wide state. Creating library handles and page-locked buffers takes far longer
 * than a solve, so they are created once. A mutex lets one operation use them at a time. */
#ifndef VI_BACKEND_CUDA_SESSION_H
#define VI_BACKEND_CUDA_SESSION_H

#include "backend/device.h"
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <cusolverDn.h>

constexpr size_t VI_STAGING_BUFFER_COUNT = 3;
constexpr size_t VI_STAGING_BUFFER_LENGTH = 2 << 20; /* in doubles */

/* Computation uses the legacy default stream, for which DLPack producers can synchronise. */
typedef struct {
  int device_index;
  cublasHandle_t blas;
  cusolverDnHandle_t solver;
  cusolverDnParams_t solver_parameters;
  cudaMemPool_t small_allocations;
  cudaStream_t upload_stream;
  double *staging_memory;                              /* page-locked */
  cudaEvent_t staging_events[VI_STAGING_BUFFER_COUNT]; /* each buffer's last transfer */
  size_t next_staging_buffer;
} vi_cuda_session;

extern vi_cuda_session vi_cuda;

/* Creates the session on the calling thread's current device, unless it exists. */
vi_status vi_open_cuda_session(vi_context *cx);

/* Holds the session's mutex, and selects its device, to the end of the enclosing block. It may be nested. */
#define VI_LOCK_CUDA_SESSION()                                                                               \
  [[gnu::cleanup(vi_unlock_cuda_session), maybe_unused]] const int caller_device_ = vi_lock_cuda_session()
int vi_lock_cuda_session();
void vi_unlock_cuda_session(const int *caller_device);

/* Each turns a library's failure into an error that names the call. */
vi_status vi_check_cuda(vi_context *cx, cudaError_t status, const char *function_name);
vi_status vi_check_cublas(vi_context *cx, cublasStatus_t status, const char *function_name);
vi_status vi_check_cusolver(vi_context *cx, cusolverStatus_t status, const char *function_name);

#define VI_TRY_CUDA(cx, function, ...) VI_TRY(vi_check_cuda(cx, function(__VA_ARGS__), #function))
#define VI_TRY_CUBLAS(cx, function, ...)                                                                     \
  VI_TRY(vi_check_cublas(cx, function(vi_cuda.blas, __VA_ARGS__), #function))
#define VI_TRY_CUSOLVER(cx, function, ...)                                                                   \
  VI_TRY(vi_check_cusolver(cx, function(vi_cuda.solver, __VA_ARGS__), #function))

/* The memory operations of vi_backend. */
vi_status vi_get_cuda_free_bytes(vi_context *cx, double *byte_count);
vi_status vi_check_cuda_address(vi_context *cx, vi_matrix a);
vi_status vi_allocate_cuda_memory(vi_context *cx, size_t byte_count, void **memory);
void vi_release_cuda_memory(void *memory, size_t byte_count);
vi_status vi_upload_to_cuda(vi_context *cx, vi_matrix host_source, vi_matrix destination, bool overlap);
vi_status vi_download_from_cuda(vi_context *cx, vi_matrix source, vi_matrix host_destination);

#endif
