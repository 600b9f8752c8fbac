/* Cholesky whitening, where S selects the rows that are not missing and C C' is their covariance:
 *
 *   R = C^-1 diag(1 / sigma) S. */
#include "operator/whitening.h"

#include "base/factorisation.h"
#include "base/simd.h"
#include <math.h>

static vi_status select_observed_rows(vi_context *cx, vi_pool *pool, vi_matrix data,
                                      vi_whitening *whitening) {
  for (size_t i = 0; i < data.rows; i++)
    whitening->rows += isnan(VI_AT(data, i, 0)) ? 0 : 1;
  if (vi_allreduce_max(cx, (double)whitening->rows) == 0)
    return VI_INPUT_ERROR(cx, "all the data are missing");
  if (whitening->rows == data.rows)
    return VI_OK;
  size_t *source_row = VI_NEW(pool, size_t, whitening->rows);
  VI_TRY(vi_check_allocation(cx, pool));
  size_t observed_count = 0;
  for (size_t i = 0; i < data.rows; i++)
    if (!isnan(VI_AT(data, i, 0)))
      source_row[observed_count++] = i;
  whitening->source_row = source_row;
  return VI_OK;
}

static vi_status set_row_scales(vi_context *cx, vi_pool *pool, const double *sigmas,
                                vi_whitening *whitening) {
  double *scale = vi_allocate_doubles(pool, whitening->rows);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < whitening->rows; i++) {
    const size_t row = vi_get_source_row(whitening, i);
    if (!(sigmas[row] >= 1e-70 && sigmas[row] <= 1e70))
      return VI_INPUT_ERROR(cx, "the sigma of row %zu is %g; it must be positive, from 1e-70 to 1e70",
                            cx->first_row + row + 1, sigmas[row]);
    scale[i] = 1 / sigmas[row];
    whitening->log_det += log(scale[i]);
  }
  whitening->scale = scale;
  return VI_OK;
}

static vi_status factorise_covariance(vi_context *cx, vi_pool *pool, vi_matrix covariance,
                                      vi_whitening *whitening) {
  const vi_matrix factor = vi_allocate_matrix(pool, whitening->rows, whitening->rows);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t j = 0; j < factor.cols; j++)
    for (size_t i = j; i < factor.rows; i++) {
      const size_t row = vi_get_source_row(whitening, i);
      const size_t col = vi_get_source_row(whitening, j);
      const double lower = VI_AT(covariance, row, col);
      const double upper = VI_AT(covariance, col, row);
      const double variance_product = fabs(VI_AT(covariance, row, row) * VI_AT(covariance, col, col));
      if (vi_square(lower - upper) > 1e-10 * variance_product)
        return VI_INPUT_ERROR(
            cx,
            "the covariance is not symmetric: row %zu, column %zu holds %g, but row %zu, column %zu holds %g",
            row + 1, col + 1, lower, col + 1, row + 1, upper);
      VI_AT(factor, i, j) = (lower + upper) / 2;
    }
  const size_t failed_row = vi_factorise_cholesky(factor);
  if (failed_row != 0)
    return VI_INPUT_ERROR(
        cx, "the covariance is not positive definite: its Cholesky factorisation fails at row %zu",
        vi_get_source_row(whitening, failed_row - 1) + 1);
  for (size_t i = 0; i < factor.rows; i++)
    whitening->log_det -= log(VI_AT(factor, i, i));
  whitening->cholesky = factor;
  return VI_OK;
}

vi_status vi_create_whitening(vi_context *cx, vi_pool *pool, vi_matrix data, const double *sigmas,
                              vi_matrix covariance, vi_whitening *whitening) {
  *whitening = (vi_whitening){.source_rows = data.rows};
  VI_TRY(select_observed_rows(cx, pool, data, whitening));
  if (sigmas)
    VI_TRY(set_row_scales(cx, pool, sigmas, whitening));
  vi_allreduce_sum(cx, &whitening->log_det, 1);
  return covariance.values ? factorise_covariance(cx, pool, covariance, whitening) : VI_OK;
}

bool vi_has_same_missing_rows(const vi_whitening *whitening, vi_matrix data) {
  size_t observed_count = 0;
  for (size_t i = 0; i < data.rows; i++) {
    if (isnan(VI_AT(data, i, 0)))
      continue;
    if (observed_count == whitening->rows || vi_get_source_row(whitening, observed_count) != i)
      return false;
    observed_count++;
  }
  return observed_count == whitening->rows;
}

static void gather_scaled_rows(const vi_whitening *whitening, vi_matrix a, size_t first_row, vi_matrix out) {
  const size_t block_rows = a.row_stride == 1 && out.row_stride == 1 ? 512 : 8;
#pragma omp parallel for if (out.rows * out.cols > VI_MIN_PARALLEL_WORK)
  for (size_t block_start = 0; block_start < out.rows; block_start += block_rows)
    for (size_t j = 0; j < out.cols; j++)
      for (size_t i = block_start; i < vi_min(block_start + block_rows, out.rows); i++)
        VI_AT(out, i, j) = vi_get_whitening_scale(whitening, first_row + i) *
                           VI_AT(a, vi_get_source_row(whitening, first_row + i), j);
}

void vi_whiten(const vi_whitening *whitening, vi_matrix a, size_t first_row, vi_matrix out) {
  if (whitening->source_row || whitening->scale)
    gather_scaled_rows(whitening, a, first_row, out);
  else
    vi_copy_matrix(vi_view_rows(a, first_row, out.rows), out);
  if (whitening->cholesky.values)
    vi_solve_triangular(whitening->cholesky, true, out);
}

void vi_whiten_adjoint(const vi_whitening *whitening, vi_matrix a, vi_matrix out) {
  if (whitening->source_row)
    vi_fill_matrix(out, 0);
#pragma omp parallel for if (a.rows * a.cols > VI_MIN_PARALLEL_WORK)
  for (size_t j = 0; j < a.cols; j++)
    for (size_t i = 0; i < a.rows; i++)
      VI_AT(out, vi_get_source_row(whitening, i), j) = vi_get_whitening_scale(whitening, i) * VI_AT(a, i, j);
}

double vi_compute_whitening_log_diagonal(const vi_whitening *whitening, size_t row) {
  const double log_scale = whitening->scale ? log(whitening->scale[row]) : 0;
  const double log_pivot = whitening->cholesky.values ? log(VI_AT(whitening->cholesky, row, row)) : 0;
  return log_scale - log_pivot;
}
