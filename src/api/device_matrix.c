/* An H in GPU memory. The problem holds it as an operator, so no host code dereferences its address. */
#include "api/device.h"

static int multiply_vectors(vi_resident_matrix a, size_t count, const double *x, double *product) {
  return (int)vi_multiply_resident(&(vi_context){}, 1, a, vi_as_matrix(x, a.matrix.cols, count), 0,
                                   vi_as_matrix(product, a.matrix.rows, count));
}

static int apply_matrix(void *user, size_t count, const double *x, double *y) {
  return multiply_vectors(*(const vi_resident_matrix *)user, count, x, y);
}

static int apply_adjoint(void *user, size_t count, const double *y, double *x) {
  return multiply_vectors(vi_transpose_resident(*(const vi_resident_matrix *)user), count, y, x);
}

const vi_resident_matrix *vi_get_device_matrix(const vi_problem *problem) {
  const vi_linear_operator *callbacks = &problem->callbacks[0];
  return callbacks->apply == apply_matrix ? callbacks->user : nullptr;
}

vi_status vi_set_device_matrix(vi_problem *problem, vi_array array, vi_error *error) {
  vi_context cx = {.error = error};
  if (!array.values)
    return vi_set_operator(problem, VI_MATRIX, (vi_linear_operator){}, error);
  VI_TRY(vi_check_extent(&cx, array, "H"));
  const vi_matrix view = {.values = (double *)array.values,
                          .rows = array.rows,
                          .cols = array.cols,
                          .row_stride = array.row_stride,
                          .col_stride = array.col_stride};
  if (!vi_has_column_order(view) && !vi_has_column_order(vi_view_transpose(view)))
    return VI_INPUT_ERROR(&cx,
                          "an H in GPU memory must be row- or column-major, but its strides are %zu and %zu",
                          array.row_stride, array.col_stride);
  const vi_backend *backend;
  VI_TRY(vi_prefix_error(&cx, vi_open_cuda_backend(&cx, &backend), "H is in GPU memory"));
  VI_TRY(vi_prefix_error(&cx, backend->check_address(&cx, view), "H"));
  vi_resident_matrix *matrix = VI_NEW(problem->pool, vi_resident_matrix, 1);
  VI_TRY(vi_check_allocation(&cx, problem->pool));
  *matrix = (vi_resident_matrix){.backend = backend, .matrix = view};
  const vi_linear_operator callbacks = {.rows = array.rows,
                                        .cols = array.cols,
                                        .apply = apply_matrix,
                                        .adjoint = apply_adjoint,
                                        .user = matrix};
  return vi_set_operator(problem, VI_MATRIX, callbacks, error);
}
