/* A mock of the CUDA driver and of the runtime, cuBLAS and cuSOLVER calls that the CUDA module makes, for
 * LD_PRELOAD. It computes on the host. A device address is a host address with a tag bit, so host code that
 * dereferences one crashes, and a host address passed as a device address aborts.
 *
 *   MOCK_CUDA_BYTES    the device's memory
 *   MOCK_CUDA_FAIL     the number of the first BLAS or solver call that fails; all later ones fail too
 *   MOCK_CUDA_SIGNAL   the number of the call that raises SIGINT
 *   MOCK_CUDA_LOG      a file that receives the bytes transferred and still allocated, at exit */
#include <cblas.h>
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <cusolverDn.h>
#include <lapack.h>
#include <malloc.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static constexpr uintptr_t DEVICE_TAG = (uintptr_t)1 << 60;

static _Atomic size_t allocated_bytes, transferred_bytes, call_count;

static double read_setting(const char *name, double default_value) {
  const char *text = getenv(name);
  return text ? strtod(text, nullptr) : default_value;
}

[[gnu::destructor]] static void write_log() {
  const char *path = getenv("MOCK_CUDA_LOG");
  FILE *file = path ? fopen(path, "w") : nullptr;
  if (!file)
    return;
  fprintf(file, "{\"allocated\": %zu, \"transferred\": %zu, \"calls\": %zu}\n", allocated_bytes,
          transferred_bytes, call_count);
  fclose(file);
}

static void *to_host(const void *device_address) {
  if (!((uintptr_t)device_address & DEVICE_TAG))
    abort();
  return (void *)((uintptr_t)device_address & ~DEVICE_TAG); /* NOLINT(performance-no-int-to-ptr) */
}

/* Counts a call, and tells whether it is to fail. */
static bool inject_fault() {
  const double call_number = (double)++call_count;
  if (call_number == read_setting("MOCK_CUDA_SIGNAL", 0))
    raise(SIGINT);
  return call_number >= read_setting("MOCK_CUDA_FAIL", 1e18);
}

/* The definitions leave unused parameters unnamed, and use shorter names than NVIDIA's headers. */
/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-use-internal-linkage) */

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *total_bytes = (size_t)read_setting("MOCK_CUDA_BYTES", 8e9);
  *free_bytes = *total_bytes > allocated_bytes ? *total_bytes - allocated_bytes : 0;
  return cudaSuccess;
}

/* New memory holds NaN, so that a read of uninitialised values shows in the result. */
cudaError_t cudaMalloc(void **memory, size_t byte_count) {
  const bool fits = (double)(allocated_bytes + byte_count) <= read_setting("MOCK_CUDA_BYTES", 8e9);
  void *block = fits ? malloc(byte_count) : nullptr;
  if (!block)
    return cudaErrorMemoryAllocation;
  memset(block, 0xff, byte_count);
  allocated_bytes += malloc_usable_size(block);
  *memory = (void *)((uintptr_t)block | DEVICE_TAG); /* NOLINT(performance-no-int-to-ptr) */
  return cudaSuccess;                                /* NOLINT(clang-analyzer-unix.Malloc) */
}

cudaError_t cudaFree(void *memory) {
  allocated_bytes -= malloc_usable_size(to_host(memory));
  free(to_host(memory));
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void **memory, size_t byte_count, cudaMemPool_t, cudaStream_t) {
  return cudaMalloc(memory, byte_count);
}

cudaError_t cudaFreeAsync(void *memory, cudaStream_t) { return cudaFree(memory); }

cudaError_t cudaMallocHost(void **memory, size_t byte_count) {
  *memory = malloc(byte_count);
  return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  *attributes = (struct cudaPointerAttributes){
      .type = (uintptr_t)address & DEVICE_TAG ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void *destination, size_t destination_pitch, const void *source,
                              size_t source_pitch, size_t width, size_t height, enum cudaMemcpyKind direction,
                              cudaStream_t) {
  if (width > source_pitch || width > destination_pitch)
    return cudaErrorInvalidPitchValue;
  char *to = direction == cudaMemcpyHostToDevice ? to_host(destination) : destination;
  const char *from = direction == cudaMemcpyDeviceToHost ? to_host(source) : source;
  for (size_t row = 0; row < height; row++)
    memcpy(to + row * destination_pitch, from + row * source_pitch, width);
  transferred_bytes += width * height;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *destination, const void *source, size_t count, enum cudaMemcpyKind direction) {
  return cudaMemcpy2DAsync(destination, count, source, count, count, 1, direction, nullptr);
}

cudaError_t cudaMemset2DAsync(void *memory, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t) {
  for (size_t row = 0; row < height; row++)
    memset((char *)to_host(memory) + row * pitch, value, width);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *index) {
  *index = 0;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *, unsigned) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaMemPoolCreate(cudaMemPool_t *, const struct cudaMemPoolProps *) { return cudaSuccess; }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, enum cudaMemPoolAttr, void *) { return cudaSuccess; }
cublasStatus_t cublasCreate(cublasHandle_t *) { return CUBLAS_STATUS_SUCCESS; }
cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t *) { return CUSOLVER_STATUS_SUCCESS; }
cusolverStatus_t cusolverDnCreateParams(cusolverDnParams_t *) { return CUSOLVER_STATUS_SUCCESS; }

static cublasStatus_t get_blas_status() {
  return inject_fault() ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

static cusolverStatus_t get_solver_status() {
  return inject_fault() ? CUSOLVER_STATUS_EXECUTION_FAILED : CUSOLVER_STATUS_SUCCESS;
}

static CBLAS_TRANSPOSE to_transpose(cublasOperation_t operation) {
  return operation == CUBLAS_OP_N ? CblasNoTrans : CblasTrans;
}

static CBLAS_UPLO to_triangle(cublasFillMode_t mode) {
  return mode == CUBLAS_FILL_MODE_LOWER ? CblasLower : CblasUpper;
}

cublasStatus_t cublasDgeam(cublasHandle_t, cublasOperation_t operation, cublasOperation_t, int rows, int cols,
                           const double *alpha, const double *a, int lda, const double *, const double *, int,
                           double *c, int ldc) {
  const bool is_plain = operation == CUBLAS_OP_N;
  cblas_domatcopy(CblasColMajor, to_transpose(operation), is_plain ? rows : cols, is_plain ? cols : rows,
                  *alpha, to_host(a), lda, to_host(c), ldc);
  return get_blas_status();
}

cublasStatus_t cublasDaxpy(cublasHandle_t, int count, const double *alpha, const double *x, int x_stride,
                           double *y, int y_stride) {
  cblas_daxpy(count, *alpha, to_host(x), x_stride, to_host(y), y_stride);
  return get_blas_status();
}

cublasStatus_t cublasDgemvStridedBatched(cublasHandle_t, cublasOperation_t operation, int rows, int cols,
                                         const double *alpha, const double *a, int lda, long long a_step,
                                         const double *x, int x_stride, long long x_step, const double *beta,
                                         double *y, int y_stride, long long y_step, int batch_count) {
  for (int k = 0; k < batch_count; k++)
    cblas_dgemv(CblasColMajor, to_transpose(operation), rows, cols, *alpha, to_host(a + k * a_step), lda,
                to_host(x + k * x_step), x_stride, *beta, to_host(y + k * y_step), y_stride);
  return get_blas_status();
}

cublasStatus_t cublasDdgmm(cublasHandle_t, cublasSideMode_t side, int rows, int cols, const double *a, int,
                           const double *factors, int, double *c, int ldc) {
  if (side != CUBLAS_SIDE_RIGHT || a != c)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  for (ptrdiff_t j = 0; j < cols; j++)
    cblas_dscal(rows, *(const double *)to_host(factors + j), to_host(c + j * ldc), 1);
  return get_blas_status();
}

cublasStatus_t cublasDgemm(cublasHandle_t, cublasOperation_t a_operation, cublasOperation_t b_operation,
                           int rows, int cols, int inner, const double *alpha, const double *a, int lda,
                           const double *b, int ldb, const double *beta, double *c, int ldc) {
  cblas_dgemm(CblasColMajor, to_transpose(a_operation), to_transpose(b_operation), rows, cols, inner, *alpha,
              to_host(a), lda, to_host(b), ldb, *beta, to_host(c), ldc);
  return get_blas_status();
}

cublasStatus_t cublasDsyrk(cublasHandle_t, cublasFillMode_t mode, cublasOperation_t operation, int size,
                           int inner, const double *alpha, const double *a, int lda, const double *beta,
                           double *c, int ldc) {
  cblas_dsyrk(CblasColMajor, to_triangle(mode), to_transpose(operation), size, inner, *alpha, to_host(a), lda,
              *beta, to_host(c), ldc);
  return get_blas_status();
}

cublasStatus_t cublasDtrsv(cublasHandle_t, cublasFillMode_t mode, cublasOperation_t operation,
                           cublasDiagType_t, int size, const double *a, int lda, double *x, int x_stride) {
  cblas_dtrsv(CblasColMajor, to_triangle(mode), to_transpose(operation), CblasNonUnit, size, to_host(a), lda,
              to_host(x), x_stride);
  return get_blas_status();
}

cublasStatus_t cublasDtrsm(cublasHandle_t, cublasSideMode_t side, cublasFillMode_t mode,
                           cublasOperation_t operation, cublasDiagType_t, int rows, int cols,
                           const double *alpha, const double *a, int lda, double *b, int ldb) {
  cblas_dtrsm(CblasColMajor, side == CUBLAS_SIDE_LEFT ? CblasLeft : CblasRight, to_triangle(mode),
              to_transpose(operation), CblasNonUnit, rows, cols, *alpha, to_host(a), lda, to_host(b), ldb);
  return get_blas_status();
}

cublasStatus_t cublasDtrttp(cublasHandle_t, cublasFillMode_t, int size, const double *a, int lda,
                            double *packed) {
  int info;
  LAPACK_dtrttp("L", &size, to_host(a), &lda, to_host(packed), &info);
  return get_blas_status();
}

cusolverStatus_t cusolverDnXpotrf_bufferSize(cusolverDnHandle_t, cusolverDnParams_t, cublasFillMode_t,
                                             int64_t, cudaDataType, const void *, int64_t, cudaDataType,
                                             size_t *device_bytes, size_t *host_bytes) {
  *device_bytes = *host_bytes = 0;
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnXpotrf(cusolverDnHandle_t, cusolverDnParams_t, cublasFillMode_t, int64_t size,
                                  cudaDataType, void *a, int64_t lda, cudaDataType, void *, size_t, void *,
                                  size_t, int *info) {
  LAPACK_dpotrf("L", &(int){(int)size}, to_host(a), &(int){(int)lda}, to_host(info));
  return get_solver_status();
}

cusolverStatus_t cusolverDnDsytrd_bufferSize(cusolverDnHandle_t, cublasFillMode_t, int size, const double *,
                                             int, const double *, const double *, const double *,
                                             int *length) {
  *length = 32 * size;
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnDorgtr_bufferSize(cusolverDnHandle_t, cublasFillMode_t, int size, const double *,
                                             int, const double *, int *length) {
  *length = size * size;
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnDsytrd(cusolverDnHandle_t, cublasFillMode_t, int size, double *a, int lda,
                                  double *diagonal, double *subdiagonal, double *scales, double *workspace,
                                  int length, int *info) {
  LAPACK_dsytrd("L", &size, to_host(a), &lda, to_host(diagonal), to_host(subdiagonal), to_host(scales),
                to_host(workspace), &length, to_host(info));
  return get_solver_status();
}

cusolverStatus_t cusolverDnDorgtr(cusolverDnHandle_t, cublasFillMode_t, int size, double *a, int lda,
                                  const double *scales, double *workspace, int length, int *info) {
  LAPACK_dorgtr("L", &size, to_host(a), &lda, to_host(scales), to_host(workspace), &length, to_host(info));
  return get_solver_status();
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-use-internal-linkage) */
