/* Matrices in a back end's memory, and the choice of a back end by size. On the CPU nothing is copied. */
#ifndef VI_BACKEND_DEVICE_H
#define VI_BACKEND_DEVICE_H

#include "backend/backend.h"

/* Where a problem's dense linear algebra may run. All zeros means the CPU. */
typedef struct {
  const vi_backend *accelerator; /* or nullptr */
  bool is_required;              /* work that does not fit on it is rejected, and not moved to the CPU */
} vi_device;

/* A matrix in a back end's memory. */
typedef struct {
  const vi_backend *backend;
  vi_matrix matrix;
} vi_resident_matrix;

static inline const vi_backend *vi_get_backend(vi_device device) {
  return device.accelerator ? device.accelerator : &vi_cpu_backend;
}

/* Gives VI_ERROR_TOO_LARGE, with both sizes, unless `double_count` doubles fit in the free memory. */
vi_status vi_require_backend_memory(vi_context *cx, const vi_backend *backend, double double_count,
                                    const char *description);

/* The accelerator if `double_count` doubles fit on it; otherwise the CPU, or an error if it is required. */
vi_status vi_select_backend(vi_context *cx, vi_device device, double double_count, const char *description,
                            const vi_backend **backend);

/* An uninitialised column-major matrix, which `pool` releases. */
vi_status vi_allocate_on_backend(vi_context *cx, vi_pool *pool, const vi_backend *backend, size_t rows,
                                 size_t cols, vi_matrix *matrix);

/* An uninitialised matrix with the extents and the storage order of `host_matrix`; on the CPU, that itself.
 */
vi_status vi_allocate_mirror(vi_context *cx, vi_pool *pool, const vi_backend *backend, vi_matrix host_matrix,
                             vi_matrix *mirror);

/* As vi_allocate_mirror, and with the values of `host_matrix`. */
vi_status vi_create_mirror(vi_context *cx, vi_pool *pool, const vi_backend *backend, vi_matrix host_matrix,
                           vi_matrix *mirror);

/* Transfers between matrices of one storage order. `overlap` is as in vi_backend. */
vi_status vi_upload_matrix(vi_context *cx, const vi_backend *backend, vi_matrix host_source,
                           vi_matrix destination, bool overlap);
vi_status vi_download_matrix(vi_context *cx, const vi_backend *backend, vi_matrix source,
                             vi_matrix host_destination);

/* A copy of a resident matrix in host memory, in the same storage order. */
vi_status vi_copy_to_host(vi_context *cx, vi_pool *pool, vi_resident_matrix source, vi_matrix *host_copy);

/* host_c = alpha a host_b + beta host_c. */
vi_status vi_multiply_resident(vi_context *cx, double alpha, vi_resident_matrix a, vi_matrix host_b,
                               double beta, vi_matrix host_c);

/* host_c = host_a b. */
vi_status vi_multiply_by_resident(vi_context *cx, vi_matrix host_a, vi_resident_matrix b, vi_matrix host_c);

static inline vi_resident_matrix vi_transpose_resident(vi_resident_matrix a) {
  return (vi_resident_matrix){.backend = a.backend, .matrix = vi_view_transpose(a.matrix)};
}

/* The test by which BLAS calls choose between a view and its transpose. */
static inline bool vi_has_column_order(vi_matrix a) {
  return a.row_stride == 1 && (a.cols <= 1 || a.col_stride >= a.rows);
}

#endif
