/* The CUDA back end: the operations of vi_backend as calls of cuBLAS and cuSOLVER. */
#include "backend/cuda/session.h"

static const vi_backend CUDA_BACKEND;
static const double ONE = 1, ZERO = 0;

static cublasOperation_t get_operation(vi_matrix a) {
  return vi_has_column_order(a) ? CUBLAS_OP_N : CUBLAS_OP_T;
}

static int get_leading_dimension(vi_matrix a) {
  return vi_get_leading_dimension(vi_has_column_order(a) ? a : vi_view_transpose(a));
}

static vi_status allocate_doubles(vi_context *cx, vi_pool *pool, size_t count, double **values) {
  vi_matrix column;
  VI_TRY(vi_allocate_on_backend(cx, pool, &CUDA_BACKEND, count, 1, &column));
  *values = column.values;
  return VI_OK;
}

static vi_status download_doubles(vi_context *cx, const double *source, size_t count, double *host_values) {
  return vi_download_from_cuda(cx, vi_as_column(source, count), vi_as_column(host_values, count));
}

/* `source` may be row-major. */
static vi_status copy_matrix(vi_context *cx, vi_matrix source, vi_matrix destination) {
  VI_LOCK_CUDA_SESSION();
  VI_TRY_CUBLAS(cx, cublasDgeam, get_operation(source), CUBLAS_OP_N, (int)source.rows, (int)source.cols, &ONE,
                source.values, get_leading_dimension(source), &ZERO, destination.values,
                vi_get_leading_dimension(destination), destination.values,
                vi_get_leading_dimension(destination));
  return VI_OK;
}

static vi_status set_zero(vi_context *cx, vi_matrix a) {
  VI_LOCK_CUDA_SESSION();
  VI_TRY_CUDA(cx, cudaMemset2DAsync, a.values, (size_t)vi_get_leading_dimension(a) * sizeof(double), 0,
              a.rows * sizeof(double), a.cols, nullptr);
  return VI_OK;
}

static vi_status add_to_diagonal(vi_context *cx, const double *increments, vi_matrix a) {
  VI_LOCK_CUDA_SESSION();
  VI_SCRATCH(scratch);
  vi_matrix column;
  VI_TRY(vi_create_mirror(cx, &scratch, &CUDA_BACKEND, vi_as_column(increments, vi_min(a.rows, a.cols)),
                          &column));
  VI_TRY_CUBLAS(cx, cublasDaxpy, (int)column.rows, &ONE, column.values, 1, a.values,
                vi_get_leading_dimension(a) + 1);
  return VI_OK;
}

/* A batch of dot products, each as the product of a one-row matrix and a vector. */
static vi_status sum_column_squares(vi_context *cx, vi_matrix a, double *sums) {
  VI_LOCK_CUDA_SESSION();
  VI_SCRATCH(scratch);
  double *device_sums;
  const int stride = vi_get_leading_dimension(a);
  VI_TRY(allocate_doubles(cx, &scratch, a.cols, &device_sums));
  VI_TRY_CUBLAS(cx, cublasDgemvStridedBatched, CUBLAS_OP_T, (int)a.rows, 1, &ONE, a.values, stride, stride,
                a.values, 1, stride, &ZERO, device_sums, 1, 1, (int)a.cols);
  return download_doubles(cx, device_sums, a.cols, sums);
}

static vi_status scale_columns(vi_context *cx, vi_matrix a, const double *factors, vi_matrix out) {
  VI_LOCK_CUDA_SESSION();
  VI_SCRATCH(scratch);
  VI_TRY(copy_matrix(cx, a, out));
  if (!factors)
    return VI_OK;
  vi_matrix column;
  VI_TRY(vi_create_mirror(cx, &scratch, &CUDA_BACKEND, vi_as_column(factors, a.cols), &column));
  VI_TRY_CUBLAS(cx, cublasDdgmm, CUBLAS_SIDE_RIGHT, (int)out.rows, (int)out.cols, out.values,
                vi_get_leading_dimension(out), column.values, 1, out.values, vi_get_leading_dimension(out));
  return VI_OK;
}

static vi_status run_gemm(vi_context *cx, double alpha, vi_matrix a, vi_matrix b, double beta, vi_matrix c) {
  if (c.rows == 0 || c.cols == 0)
    return VI_OK;
  if (!vi_has_column_order(c))
    return run_gemm(cx, alpha, vi_view_transpose(b), vi_view_transpose(a), beta, vi_view_transpose(c));
  VI_LOCK_CUDA_SESSION();
  VI_TRY_CUBLAS(cx, cublasDgemm, get_operation(a), get_operation(b), (int)c.rows, (int)c.cols, (int)a.cols,
                &alpha, a.values, get_leading_dimension(a), b.values, get_leading_dimension(b), &beta,
                c.values, vi_get_leading_dimension(c));
  return VI_OK;
}

static vi_status run_syrk(vi_context *cx, vi_matrix a, double beta, vi_matrix gram) {
  VI_LOCK_CUDA_SESSION();
  VI_TRY_CUBLAS(cx, cublasDsyrk, CUBLAS_FILL_MODE_LOWER, vi_has_column_order(a) ? CUBLAS_OP_T : CUBLAS_OP_N,
                (int)a.cols, (int)a.rows, &ONE, a.values, get_leading_dimension(a), &beta, gram.values,
                vi_get_leading_dimension(gram));
  return VI_OK;
}

static vi_status run_trsm(vi_context *cx, vi_matrix triangle, bool is_lower, vi_matrix b) {
  VI_LOCK_CUDA_SESSION();
  const cublasFillMode_t stored_part =
      is_lower == vi_has_column_order(triangle) ? CUBLAS_FILL_MODE_LOWER : CUBLAS_FILL_MODE_UPPER;
  if (b.cols == 1)
    VI_TRY_CUBLAS(cx, cublasDtrsv, stored_part, get_operation(triangle), CUBLAS_DIAG_NON_UNIT, (int)b.rows,
                  triangle.values, get_leading_dimension(triangle), b.values, 1);
  else
    VI_TRY_CUBLAS(cx, cublasDtrsm, CUBLAS_SIDE_LEFT, stored_part, get_operation(triangle),
                  CUBLAS_DIAG_NON_UNIT, (int)b.rows, (int)b.cols, &ONE, triangle.values,
                  get_leading_dimension(triangle), b.values, vi_get_leading_dimension(b));
  return VI_OK;
}

/* LAPACK's `info`, which cuSOLVER leaves in device memory. */
static vi_status read_info(vi_context *cx, const void *device_info, int *info) {
  VI_TRY_CUDA(cx, cudaMemcpy, info, device_info, sizeof *info, cudaMemcpyDeviceToHost);
  return *info < 0 ? VI_FAIL(cx, VI_ERROR_SYSTEM, "cuSOLVER rejected its argument %d", -*info) : VI_OK;
}

static vi_status factor_cholesky(vi_context *cx, vi_matrix a, bool *is_positive_definite) {
  VI_LOCK_CUDA_SESSION();
  VI_SCRATCH(scratch);
  const int64_t size = (int64_t)a.rows;
  size_t device_bytes, host_bytes;
  VI_TRY_CUSOLVER(cx, cusolverDnXpotrf_bufferSize, vi_cuda.solver_parameters, CUBLAS_FILL_MODE_LOWER, size,
                  CUDA_R_64F, a.values, vi_get_leading_dimension(a), CUDA_R_64F, &device_bytes, &host_bytes);
  void *host_workspace = vi_allocate(&scratch, host_bytes, 1);
  double *workspace, *device_info;
  VI_TRY(allocate_doubles(cx, &scratch, device_bytes / sizeof(double) + 1, &workspace));
  VI_TRY(allocate_doubles(cx, &scratch, 1, &device_info));
  VI_TRY_CUSOLVER(cx, cusolverDnXpotrf, vi_cuda.solver_parameters, CUBLAS_FILL_MODE_LOWER, size, CUDA_R_64F,
                  a.values, vi_get_leading_dimension(a), CUDA_R_64F, workspace, device_bytes, host_workspace,
                  host_bytes, (void *)device_info);
  int info;
  VI_TRY(read_info(cx, device_info, &info));
  *is_positive_definite = info == 0;
  return VI_OK;
}

/* The layout of vi_tridiagonalise: the reflectors' scales, and then the packed lower triangle. */
static vi_status download_reflectors(vi_context *cx, vi_matrix a, const double *scales, double *packed) {
  VI_SCRATCH(scratch);
  const size_t size = a.rows, packed_length = size * (size + 1) / 2;
  double *triangle;
  VI_TRY(allocate_doubles(cx, &scratch, packed_length, &triangle));
  VI_TRY_CUBLAS(cx, cublasDtrttp, CUBLAS_FILL_MODE_LOWER, (int)size, a.values, vi_get_leading_dimension(a),
                triangle);
  VI_TRY(download_doubles(cx, scales, size - 1, packed));
  return download_doubles(cx, triangle, packed_length, packed + size);
}

static vi_status tridiagonalise(vi_context *cx, vi_matrix a, double *diagonal, double *subdiagonal,
                                double *packed_reflectors) {
  VI_LOCK_CUDA_SESSION();
  VI_SCRATCH(scratch);
  const int size = (int)a.rows, stride = vi_get_leading_dimension(a);
  vi_matrix vectors;
  VI_TRY(vi_allocate_on_backend(cx, &scratch, &CUDA_BACKEND, a.rows, 4, &vectors));
  double *device_diagonal = vi_get_column(vectors, 0), *device_subdiagonal = vi_get_column(vectors, 1);
  double *scales = vi_get_column(vectors, 2), *workspace;
  void *device_info = vi_get_column(vectors, 3);
  int reduction_length, expansion_length, info;
  VI_TRY_CUSOLVER(cx, cusolverDnDsytrd_bufferSize, CUBLAS_FILL_MODE_LOWER, size, a.values, stride,
                  device_diagonal, device_subdiagonal, scales, &reduction_length);
  VI_TRY_CUSOLVER(cx, cusolverDnDorgtr_bufferSize, CUBLAS_FILL_MODE_LOWER, size, a.values, stride, scales,
                  &expansion_length);
  VI_TRY(
      allocate_doubles(cx, &scratch, vi_max((size_t)reduction_length, (size_t)expansion_length), &workspace));
  VI_TRY_CUSOLVER(cx, cusolverDnDsytrd, CUBLAS_FILL_MODE_LOWER, size, a.values, stride, device_diagonal,
                  device_subdiagonal, scales, workspace, reduction_length, device_info);
  VI_TRY(read_info(cx, device_info, &info));
  VI_TRY(download_doubles(cx, device_diagonal, a.rows, diagonal));
  VI_TRY(download_doubles(cx, device_subdiagonal, a.rows - 1, subdiagonal));
  if (packed_reflectors)
    VI_TRY(download_reflectors(cx, a, scales, packed_reflectors));
  VI_TRY_CUSOLVER(cx, cusolverDnDorgtr, CUBLAS_FILL_MODE_LOWER, size, a.values, stride, scales, workspace,
                  expansion_length, device_info);
  return read_info(cx, device_info, &info);
}

static const vi_backend CUDA_BACKEND = {.name = "cuda",
                                        .get_free_bytes = vi_get_cuda_free_bytes,
                                        .check_address = vi_check_cuda_address,
                                        .allocate = vi_allocate_cuda_memory,
                                        .release = vi_release_cuda_memory,
                                        .upload = vi_upload_to_cuda,
                                        .download = vi_download_from_cuda,
                                        .copy = copy_matrix,
                                        .set_zero = set_zero,
                                        .add_to_diagonal = add_to_diagonal,
                                        .sum_column_squares = sum_column_squares,
                                        .scale_columns = scale_columns,
                                        .gemm = run_gemm,
                                        .syrk = run_syrk,
                                        .trsm = run_trsm,
                                        .factor_cholesky = factor_cholesky,
                                        .tridiagonalise = tridiagonalise};

vi_status vi_module_open_backend(vi_context *cx, const vi_backend **backend) {
  VI_TRY(vi_open_cuda_session(cx));
  *backend = &CUDA_BACKEND;
  return VI_OK;
}
