/* The interface of a back end: memory, and the BLAS and LAPACK operations of the dense engines.
 *
 * A vi_matrix argument points into the back end's memory, unless its name starts with `host_`. Plain arrays
 * are in host memory. Operations take effect in the order of the calls, and may return before they finish, so
 * a failure may be reported by a later call. Several threads may use one back end at once. */
#ifndef VI_BACKEND_BACKEND_H
#define VI_BACKEND_BACKEND_H

#include "base/matrix.h"

typedef struct vi_backend {
  const char *name;
  bool uses_host_memory; /* host matrices are used in place; the first five operations are then nullptr */

  /* Fails if the device cannot be used from this process. */
  vi_status (*get_free_bytes)(vi_context *cx, double *byte_count);
  /* Rejects a matrix that is not in this back end's memory. */
  vi_status (*check_address)(vi_context *cx, vi_matrix a);
  vi_status (*allocate)(vi_context *cx, size_t byte_count, void **memory);
  void (*release)(void *memory, size_t byte_count);
  /* Both matrices are column-major. With `overlap`, the transfer need wait only for earlier uploads. The
   * first upload into an allocation must not overlap. */
  vi_status (*upload)(vi_context *cx, vi_matrix host_source, vi_matrix destination, bool overlap);

  /* The matrices of these are column-major. */
  vi_status (*download)(vi_context *cx, vi_matrix source, vi_matrix host_destination);
  vi_status (*copy)(vi_context *cx, vi_matrix source, vi_matrix destination);
  vi_status (*set_zero)(vi_context *cx, vi_matrix a);
  vi_status (*add_to_diagonal)(vi_context *cx, const double *increments, vi_matrix a);
  vi_status (*sum_column_squares)(vi_context *cx, vi_matrix a, double *sums);

  /* The column-major out = a diag(factors). `a` is row- or column-major; nullptr factors are all 1. */
  vi_status (*scale_columns)(vi_context *cx, vi_matrix a, const double *factors, vi_matrix out);

  /* As vi_gemm, vi_syrk and vi_solve_triangular. */
  vi_status (*gemm)(vi_context *cx, double alpha, vi_matrix a, vi_matrix b, double beta, vi_matrix c);
  vi_status (*syrk)(vi_context *cx, vi_matrix a, double beta, vi_matrix gram);
  vi_status (*trsm)(vi_context *cx, vi_matrix triangle, bool is_lower, vi_matrix b);

  /* As vi_factorise_cholesky and vi_tridiagonalise. */
  vi_status (*factor_cholesky)(vi_context *cx, vi_matrix a, bool *is_positive_definite);
  vi_status (*tridiagonalise)(vi_context *cx, vi_matrix a, double *diagonal, double *subdiagonal,
                              double *packed_reflectors);
} vi_backend;

extern const vi_backend vi_cpu_backend;

/* Loads nothing but the driver, and is quick where there is none. */
bool vi_has_cuda_driver();

/* Loads the CUDA module on first use. The error names the driver, library or module that is missing. */
vi_status vi_open_cuda_backend(vi_context *cx, const vi_backend **backend);

/* The CUDA module's only export. */
VI_API vi_status vi_module_open_backend(vi_context *cx, const vi_backend **backend);

#endif
