/* Products with a whitened matrix in factored form: (R H) x = R (H x), and (R H)' y = H' (R' y). */
#include "operator/whitened_matrix.h"

vi_whitened_matrix vi_wrap_unwhitened_matrix(vi_matrix matrix) {
  return (vi_whitened_matrix){.matrix = matrix,
                              .whitening = {.rows = matrix.rows, .source_rows = matrix.rows}};
}

vi_status vi_create_whitened_matrix(vi_context *cx, vi_pool *pool, vi_matrix matrix,
                                    const vi_whitening *whitening, vi_whitened_matrix *out) {
  *out = (vi_whitened_matrix){.matrix = matrix, .whitening = *whitening};
  if (!whitening->cholesky.values)
    return VI_OK;
  *out = vi_wrap_unwhitened_matrix(vi_allocate_matrix(pool, whitening->rows, matrix.cols));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_whiten(whitening, matrix, 0, out->matrix);
  return VI_OK;
}

vi_status vi_apply_whitened_matrix(vi_context *cx, const vi_whitened_matrix *op, vi_matrix x, vi_matrix out) {
  const size_t first_row = op->whitening.rows - out.rows;
  if (vi_is_identity_whitening(&op->whitening)) {
    vi_gemm(1, vi_view_rows(op->matrix, first_row, out.rows), x, 0, out);
    return VI_OK;
  }
  VI_SCRATCH(scratch);
  const vi_matrix product = vi_allocate_matrix(&scratch, op->matrix.rows, x.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const size_t first_source_row = vi_get_source_row(&op->whitening, first_row);
  const size_t row_count = product.rows - first_source_row;
  vi_gemm(1, vi_view_rows(op->matrix, first_source_row, row_count), x, 0,
          vi_view_rows(product, first_source_row, row_count));
  vi_whiten(&op->whitening, product, first_row, out);
  return VI_OK;
}

vi_status vi_apply_whitened_adjoint(vi_context *cx, const vi_whitened_matrix *op, vi_matrix y,
                                    vi_matrix out) {
  VI_SCRATCH(scratch);
  vi_matrix scattered = y; /* R' y */
  if (!vi_is_identity_whitening(&op->whitening)) {
    scattered = vi_allocate_matrix(&scratch, op->matrix.rows, y.cols);
    VI_TRY(vi_check_allocation(cx, &scratch));
    vi_whiten_adjoint(&op->whitening, y, scattered);
  }
  vi_gemm(1, vi_view_transpose(op->matrix), scattered, 0, out);
  return VI_OK;
}

void vi_copy_whitened_rows(const vi_whitened_matrix *op, size_t first_row, vi_matrix out) {
  vi_whiten(&op->whitening, op->matrix, first_row, out);
}
