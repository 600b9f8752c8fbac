#include "backend/device.h"

vi_status vi_require_backend_memory(vi_context *cx, const vi_backend *backend, double double_count,
                                    const char *description) {
  if (backend->uses_host_memory)
    return vi_require_memory(cx, double_count, description);
  double free_bytes;
  VI_TRY(backend->get_free_bytes(cx, &free_bytes));
  const double required_bytes = double_count * sizeof(double);
  if (required_bytes <= free_bytes)
    return VI_OK;
  return VI_FAIL(cx, VI_ERROR_TOO_LARGE, "%s needs %.3g GB of GPU memory, and %.3g GB is free", description,
                 required_bytes / 1e9, free_bytes / 1e9);
}

vi_status vi_select_backend(vi_context *cx, vi_device device, double double_count, const char *description,
                            const vi_backend **backend) {
  *backend = vi_get_backend(device);
  if (!device.accelerator)
    return VI_OK;
  if (device.is_required)
    return vi_require_backend_memory(cx, device.accelerator, double_count, description);
  if (vi_require_backend_memory(&(vi_context){}, device.accelerator, double_count, description) != VI_OK)
    *backend = &vi_cpu_backend;
  return VI_OK;
}

typedef struct {
  const vi_backend *backend;
  void *memory;
  size_t byte_count;
} device_allocation;

static void release_allocation(void *record) {
  const device_allocation *allocation = record;
  if (allocation->memory)
    allocation->backend->release(allocation->memory, allocation->byte_count);
}

vi_status vi_allocate_on_backend(vi_context *cx, vi_pool *pool, const vi_backend *backend, size_t rows,
                                 size_t cols, vi_matrix *matrix) {
  if (backend->uses_host_memory) {
    *matrix = vi_allocate_matrix(pool, rows, cols);
    return vi_check_allocation(cx, pool);
  }
  device_allocation *allocation = vi_allocate_with_finaliser(pool, sizeof *allocation, release_allocation);
  VI_TRY(vi_check_allocation(cx, pool));
  allocation->backend = backend;
  allocation->byte_count = vi_max(rows * cols, 1) * sizeof(double);
  VI_TRY(backend->allocate(cx, allocation->byte_count, &allocation->memory));
  *matrix = vi_as_matrix(allocation->memory, rows, cols);
  return VI_OK;
}

/* An uninitialised matrix with the extents and the storage order of `pattern`. */
static vi_status allocate_like(vi_context *cx, vi_pool *pool, const vi_backend *backend, vi_matrix pattern,
                               vi_matrix *matrix) {
  if (vi_has_column_order(pattern))
    return vi_allocate_on_backend(cx, pool, backend, pattern.rows, pattern.cols, matrix);
  VI_TRY(vi_allocate_on_backend(cx, pool, backend, pattern.cols, pattern.rows, matrix));
  *matrix = vi_view_transpose(*matrix);
  return VI_OK;
}

vi_status vi_allocate_mirror(vi_context *cx, vi_pool *pool, const vi_backend *backend, vi_matrix host_matrix,
                             vi_matrix *mirror) {
  *mirror = host_matrix;
  return backend->uses_host_memory ? VI_OK : allocate_like(cx, pool, backend, host_matrix, mirror);
}

vi_status vi_create_mirror(vi_context *cx, vi_pool *pool, const vi_backend *backend, vi_matrix host_matrix,
                           vi_matrix *mirror) {
  VI_TRY(vi_allocate_mirror(cx, pool, backend, host_matrix, mirror));
  return vi_upload_matrix(cx, backend, host_matrix, *mirror, false);
}

/* Transposes both views unless both are column-major. A single row can have both storage orders. */
static void orient_by_columns(vi_matrix *first, vi_matrix *second) {
  if (vi_has_column_order(*first) && vi_has_column_order(*second))
    return;
  *first = vi_view_transpose(*first);
  *second = vi_view_transpose(*second);
}

vi_status vi_upload_matrix(vi_context *cx, const vi_backend *backend, vi_matrix host_source,
                           vi_matrix destination, bool overlap) {
  orient_by_columns(&host_source, &destination);
  if (backend->uses_host_memory)
    return backend->copy(cx, host_source, destination);
  return backend->upload(cx, host_source, destination, overlap);
}

vi_status vi_download_matrix(vi_context *cx, const vi_backend *backend, vi_matrix source,
                             vi_matrix host_destination) {
  orient_by_columns(&source, &host_destination);
  return backend->download(cx, source, host_destination);
}

vi_status vi_copy_to_host(vi_context *cx, vi_pool *pool, vi_resident_matrix source, vi_matrix *host_copy) {
  VI_TRY(allocate_like(cx, pool, &vi_cpu_backend, source.matrix, host_copy));
  return vi_download_matrix(cx, source.backend, source.matrix, *host_copy);
}

vi_status vi_multiply_resident(vi_context *cx, double alpha, vi_resident_matrix a, vi_matrix host_b,
                               double beta, vi_matrix host_c) {
  VI_SCRATCH(scratch);
  vi_matrix b, c;
  VI_TRY(vi_create_mirror(cx, &scratch, a.backend, host_b, &b));
  VI_TRY(vi_allocate_mirror(cx, &scratch, a.backend, host_c, &c));
  if (beta != 0)
    VI_TRY(vi_upload_matrix(cx, a.backend, host_c, c, false));
  VI_TRY(a.backend->gemm(cx, alpha, a.matrix, b, beta, c));
  return vi_download_matrix(cx, a.backend, c, host_c);
}

vi_status vi_multiply_by_resident(vi_context *cx, vi_matrix host_a, vi_resident_matrix b, vi_matrix host_c) {
  if (b.backend->uses_host_memory) /* Transposing would change which kernel runs for narrow operands. */
    return b.backend->gemm(cx, 1, host_a, b.matrix, 0, host_c);
  return vi_multiply_resident(cx, 1, vi_transpose_resident(b), vi_view_transpose(host_a), 0,
                              vi_view_transpose(host_c));
}
