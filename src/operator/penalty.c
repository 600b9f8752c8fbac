/* The basic-solution generalised inverse of a penalty matrix L. One column of L is removed for each null
 * vector. The remaining columns, selected by P, have full rank and a banded QR factorisation:
 *
 *   L P = Q R,   T = P R^-1.
 *
 * If the null space is not given, block inverse iteration finds it. */
#include "operator/penalty.h"

#include "base/factorisation.h"
#include "base/simd.h"
#include "stats/random.h"
#include <float.h>
#include <math.h>

vi_penalty vi_make_identity_penalty(size_t size) { return (vi_penalty){.size = size, .rank = size}; }

vi_penalty vi_make_zero_penalty(size_t size) { return (vi_penalty){.size = size, .nullity = size}; }

/* Selects the columns to remove by column-pivoted QR of N', so that their rows of N are well conditioned. The
 * determinant of those rows converts det(R'R) to the pseudo-determinant of L'L. */
static vi_status select_removed_columns(vi_context *cx, vi_penalty *penalty, bool *is_removed) {
  if (penalty->nullity == 0)
    return VI_OK;
  VI_SCRATCH(scratch);
  const vi_matrix transposed_basis = vi_clone_matrix(&scratch, vi_view_transpose(penalty->null_basis));
  size_t *pivots = VI_NEW(&scratch, size_t, penalty->size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_qr_pivots(cx, transposed_basis, pivots));
  for (size_t k = 0; k < penalty->nullity; k++) {
    is_removed[pivots[k]] = true;
    penalty->log_det -= log(fabs(VI_AT(transposed_basis, k, k)));
  }
  return VI_OK;
}

vi_status vi_create_penalty(vi_context *cx, vi_pool *pool, const vi_csr_matrix *matrix, const size_t *order,
                            size_t free_count, vi_matrix null_vectors, vi_penalty *penalty) {
  VI_SCRATCH(scratch);
  bool *is_removed = VI_NEW(&scratch, bool, matrix->cols);
  bool *is_fixed = VI_NEW(pool, bool, matrix->cols);
  size_t *column_map = VI_NEW(&scratch, size_t, matrix->cols);
  size_t *unknown_index = VI_NEW(pool, size_t, free_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  *penalty = (vi_penalty){.size = matrix->cols,
                          .nullity = null_vectors.cols,
                          .null_basis = null_vectors,
                          .unknown_index = unknown_index,
                          .is_fixed = is_fixed};
  VI_TRY(vi_orthonormalise(cx, null_vectors, (vi_matrix){}));
  VI_TRY(select_removed_columns(cx, penalty, is_removed));
  for (size_t j = 0; j < matrix->cols; j++)
    column_map[j] = VI_OMITTED_COLUMN;
  for (size_t k = 0; k < free_count; k++)
    if (!is_removed[order[k]]) {
      column_map[order[k]] = penalty->rank;
      unknown_index[penalty->rank++] = order[k];
    }
  for (size_t j = 0; j < matrix->cols; j++)
    is_fixed[j] = column_map[j] == VI_OMITTED_COLUMN && !is_removed[j];
  /* Remove the rounding errors that orthonormalisation leaves in the rows of fixed unknowns. */
  for (size_t k = 0; k < null_vectors.cols; k++)
    vi_zero_fixed_unknowns(penalty, vi_get_column(null_vectors, k));
  VI_TRY(vi_factorise_banded_qr(cx, pool, matrix, column_map, penalty->rank, 0, &penalty->factor));
  for (size_t k = 0; k < penalty->rank; k++)
    penalty->log_det += log(fabs(VI_AT(penalty->factor.entries, k, k)));
  if (!isfinite(penalty->log_det))
    return VI_FAIL(cx, VI_ERROR_NUMERIC,
                   "the prior matrix L could not be factorised: its log determinant at rank %zu is %g",
                   penalty->rank, penalty->log_det);
  return VI_OK;
}

/* Runs two steps of inverse iteration with the factor of [L; ridge I], and a Rayleigh-Ritz step. `block`
 * receives approximate right singular vectors of L for its smallest singular values, in descending order.
 * `nullity` is the number of those values that are at most `tolerance`. */
static vi_status find_null_vectors(vi_context *cx, const vi_csr_matrix *matrix,
                                   const vi_banded_qr *ridge_factor, double tolerance, vi_matrix block,
                                   size_t *nullity) {
  VI_SCRATCH(scratch);
  const vi_matrix basis = vi_allocate_matrix(&scratch, block.rows, block.cols);
  const vi_matrix product = vi_allocate_zero_matrix(&scratch, vi_max(matrix->rows, block.cols), block.cols);
  const vi_matrix right_vectors = vi_allocate_matrix(&scratch, block.cols, block.cols);
  double *singular_values = vi_allocate_doubles(&scratch, block.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_draw_probe_vectors(VI_STREAM_NULL_SPACE, 0, basis);
  for (int half_step = 0; half_step < 4; half_step++) {
    vi_solve_banded_triangular(ridge_factor, half_step % 2 == 0, basis);
    VI_TRY(vi_orthonormalise(cx, basis, (vi_matrix){}));
  }
  vi_apply_csr(matrix, basis, vi_view_rows(product, 0, matrix->rows));
  VI_TRY(vi_compute_svd(cx, product, singular_values, right_vectors));
  vi_gemm(1, basis, vi_view_transpose(right_vectors), 0, block);
  *nullity = 0;
  for (size_t k = 0; k < block.cols; k++)
    *nullity += singular_values[k] <= tolerance;
  return VI_OK;
}

static double compute_max_row_norm(const vi_csr_matrix *matrix) {
  double max_square = 0;
  for (size_t i = 0; i < matrix->rows; i++) {
    const double *row = matrix->value + matrix->row_start[i];
    max_square = fmax(max_square, vi_dot(row, row, matrix->row_start[i + 1] - matrix->row_start[i]));
  }
  return sqrt(max_square);
}

/* The block is enlarged until at least two of its vectors lie outside the null space. */
vi_status vi_create_penalty_of_unknown_rank(vi_context *cx, vi_pool *pool, const vi_csr_matrix *matrix,
                                            vi_penalty *penalty) {
  const size_t size = matrix->cols;
  const double norm = compute_max_row_norm(matrix);
  const double tolerance = DBL_EPSILON * (double)(size + 100) * norm;
  *penalty = vi_make_zero_penalty(size);
  if (norm == 0)
    return VI_OK;
  VI_SCRATCH(scratch);
  size_t *order = VI_NEW(&scratch, size_t, size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t j = 0; j < size; j++)
    order[j] = j;
  vi_banded_qr ridge_factor;
  VI_TRY(vi_factorise_banded_qr(cx, &scratch, matrix, order, size, tolerance / 10, &ridge_factor));
  vi_matrix block;
  size_t nullity = size - vi_min(size, matrix->rows);
  do {
    block = vi_allocate_matrix(&scratch, size, vi_min(2 * nullity + 6, size));
    VI_TRY(vi_check_allocation(cx, &scratch));
    VI_TRY(find_null_vectors(cx, matrix, &ridge_factor, tolerance, block, &nullity));
  } while (nullity + 2 > block.cols && block.cols < size);
  const vi_matrix null_vectors = vi_clone_matrix(pool, vi_view_columns(block, block.cols - nullity, nullity));
  VI_TRY(vi_check_allocation(cx, pool));
  return vi_create_penalty(cx, pool, matrix, order, size, null_vectors, penalty);
}

/* x = P y. */
static void scatter_unknowns(const vi_penalty *penalty, const double *y, double *x) {
  vi_fill_matrix(vi_as_column(x, penalty->size), 0);
  for (size_t k = 0; k < penalty->rank; k++)
    x[penalty->unknown_index[k]] = y[k];
}

/* y = P' x. */
static void gather_unknowns(const vi_penalty *penalty, const double *x, double *y) {
  for (size_t k = 0; k < penalty->rank; k++)
    y[k] = x[penalty->unknown_index[k]];
}

void vi_apply_penalty_inverse(const vi_penalty *penalty, vi_matrix y, vi_matrix x) {
  if (penalty->root) {
    penalty->root->apply(penalty->root, false, y, x);
  } else if (penalty->unknown_index) {
    vi_solve_banded_triangular(&penalty->factor, false, y);
    VI_PARALLEL_FOR(y.rows * y.cols, j, y.cols, 1,
                    scatter_unknowns(penalty, vi_get_column(y, j), vi_get_column(x, j)));
  } else if (penalty->rank > 0) {
    vi_copy_matrix(y, x);
  } else {
    vi_fill_matrix(x, 0);
  }
}

void vi_apply_penalty_inverse_adjoint(const vi_penalty *penalty, vi_matrix x, vi_matrix y) {
  if (penalty->root) {
    penalty->root->apply(penalty->root, true, vi_view_rows(x, 0, y.rows), y);
    return;
  }
  if (!penalty->unknown_index) {
    vi_copy_matrix(vi_view_rows(x, 0, y.rows), y);
    return;
  }
  VI_PARALLEL_FOR(y.rows * y.cols, j, y.cols, 1,
                  gather_unknowns(penalty, vi_get_column(x, j), vi_get_column(y, j)));
  vi_solve_banded_triangular(&penalty->factor, true, y);
}

void vi_zero_fixed_unknowns(const vi_penalty *penalty, double *x) {
  if (!penalty->is_fixed)
    return;
  for (size_t j = 0; j < penalty->size; j++)
    x[j] = penalty->is_fixed[j] ? 0 : x[j];
}

vi_status vi_compute_penalty_variances(vi_context *cx, const vi_penalty *penalty, double *variances) {
  if (penalty->root) {
    vi_copy_matrix(vi_as_column(penalty->root->variances, penalty->size),
                   vi_as_column(variances, penalty->size));
    return VI_OK;
  }
  if (!penalty->unknown_index) {
    vi_fill_matrix(vi_as_column(variances, penalty->size), penalty->rank > 0 ? 1 : 0);
    return VI_OK;
  }
  VI_SCRATCH(scratch);
  double *diagonal = vi_allocate_doubles(&scratch, penalty->rank);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_banded_inverse_diagonal(cx, &penalty->factor, diagonal));
  scatter_unknowns(penalty, diagonal, variances);
  return VI_OK;
}
