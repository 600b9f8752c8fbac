/* Dense factorisations through LAPACK: Householder QR (A = Q R), the SVD (A = U S V'), Cholesky (A = L L'),
 * and Householder reductions to tridiagonal and bidiagonal form. LAPACK's integers have 32 bits, so each
 * workspace size is computed in floating point and checked first. */
#include "base/factorisation.h"

#include "base/simd.h"
#include <lapack.h>
#include <limits.h>
#include <math.h>
#include <string.h>

static constexpr int BLOCK_SIZE = 32;

typedef struct {
  double *values;
  int size;
} workspace;

static vi_status check_workspace_size(vi_context *cx, double size, const char *routine) {
  if (size <= INT_MAX)
    return VI_OK;
  return VI_FAIL(cx, VI_ERROR_TOO_LARGE,
                 "LAPACK's %s needs a workspace of %.0f doubles, and its 32-bit integers allow %d", routine,
                 size, INT_MAX);
}

/* Also reports any earlier failed allocation from `pool`. */
static vi_status allocate_workspace(vi_context *cx, vi_pool *pool, double size, const char *routine,
                                    workspace *work) {
  VI_TRY(check_workspace_size(cx, size, routine));
  *work = (workspace){.values = vi_allocate_doubles(pool, (size_t)size), .size = (int)size};
  return vi_check_allocation(cx, pool);
}

/* The workspace with which any routine here runs blocked, for panels of `extent` rows or columns. The
 * constant holds the triangular factor of a block reflector. */
static double get_blocked_size(size_t extent) { return ((double)extent + 1) * 2 * BLOCK_SIZE + 4160; }

static vi_status check_info(vi_context *cx, int info, const char *routine) {
  if (info == 0)
    return VI_OK;
  if (info < 0)
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "LAPACK's %s rejected its argument %d", routine, -info);
  return VI_FAIL(cx, VI_ERROR_NUMERIC, "LAPACK's %s did not converge (info = %d)", routine, info);
}

vi_status vi_factorise_qr(vi_context *cx, vi_householder_product q) {
  VI_SCRATCH(scratch);
  workspace work;
  VI_TRY(allocate_workspace(cx, &scratch, get_blocked_size(q.vectors.cols), "dgeqrf", &work));
  int rows = (int)q.vectors.rows, cols = (int)q.vectors.cols, ld = vi_get_leading_dimension(q.vectors), info;
  LAPACK_dgeqrf(&rows, &cols, q.vectors.values, &ld, q.tau, work.values, &work.size, &info);
  return check_info(cx, info, "dgeqrf");
}

vi_status vi_apply_householder(vi_context *cx, vi_householder_product q, bool transpose, vi_matrix b) {
  if (q.vectors.cols == 0)
    return VI_OK;
  VI_SCRATCH(scratch);
  workspace work;
  VI_TRY(allocate_workspace(cx, &scratch, get_blocked_size(b.cols), "dormqr", &work));
  /* dormqr modifies the reflectors temporarily, and other threads may be reading them. */
  const vi_matrix vectors = vi_clone_matrix(&scratch, q.vectors);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const bool left = b.row_stride == 1;
  const vi_matrix stored = left ? b : vi_view_transpose(b);
  int rows = (int)stored.rows, cols = (int)stored.cols, count = (int)vectors.cols, info;
  int ld = vi_get_leading_dimension(vectors), ld_b = vi_get_leading_dimension(stored);
  LAPACK_dormqr(left ? "L" : "R", transpose == left ? "T" : "N", &rows, &cols, &count, vectors.values, &ld,
                q.tau, b.values, &ld_b, work.values, &work.size, &info);
  return check_info(cx, info, "dormqr");
}

/* Overwrites the reflectors with Q's leading columns. */
static vi_status form_orthogonal_factor(vi_context *cx, vi_householder_product q) {
  VI_SCRATCH(scratch);
  workspace work;
  VI_TRY(allocate_workspace(cx, &scratch, get_blocked_size(q.vectors.cols), "dorgqr", &work));
  int rows = (int)q.vectors.rows, cols = (int)q.vectors.cols, ld = vi_get_leading_dimension(q.vectors), info;
  LAPACK_dorgqr(&rows, &cols, &cols, q.vectors.values, &ld, q.tau, work.values, &work.size, &info);
  return check_info(cx, info, "dorgqr");
}

vi_status vi_orthonormalise(vi_context *cx, vi_matrix a, vi_matrix triangle) {
  if (a.cols == 0)
    return VI_OK;
  VI_SCRATCH(scratch);
  const vi_householder_product q = {a, vi_allocate_doubles(&scratch, a.cols)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_factorise_qr(cx, q));
  for (size_t j = 0; triangle.values && j < a.cols; j++)
    for (size_t i = 0; i < a.cols; i++)
      VI_AT(triangle, i, j) = i <= j ? VI_AT(a, i, j) : 0;
  return form_orthogonal_factor(cx, q);
}

vi_status vi_append_qr_rows(vi_context *cx, vi_matrix triangle, vi_matrix rows, vi_matrix top,
                            vi_matrix bottom) {
  if (rows.rows == 0 || rows.cols == 0)
    return VI_OK;
  VI_SCRATCH(scratch);
  const size_t block = vi_min(rows.cols, rows.cols > 256 ? BLOCK_SIZE : 8);
  double *factors = vi_allocate_doubles(&scratch, block * rows.cols);
  double *work = vi_allocate_doubles(&scratch, block * vi_max(rows.cols, top.cols));
  VI_TRY(vi_check_allocation(cx, &scratch));
  int count = (int)rows.rows, cols = (int)rows.cols, rhs_count = (int)top.cols, width = (int)block, zero = 0,
      info;
  int ld = vi_get_leading_dimension(triangle), ld_rows = vi_get_leading_dimension(rows);
  int ld_top = vi_get_leading_dimension(top), ld_bottom = vi_get_leading_dimension(bottom);
  LAPACK_dtpqrt(&count, &cols, &zero, &width, triangle.values, &ld, rows.values, &ld_rows, factors, &width,
                work, &info);
  VI_TRY(check_info(cx, info, "dtpqrt"));
  if (rhs_count > 0)
    LAPACK_dtpmqrt("L", "T", &count, &rhs_count, &cols, &zero, &width, rows.values, &ld_rows, factors, &width,
                   top.values, &ld_top, bottom.values, &ld_bottom, work, &info);
  return check_info(cx, info, "dtpmqrt");
}

vi_status vi_compute_qr_pivots(vi_context *cx, vi_matrix a, size_t *order) {
  VI_SCRATCH(scratch);
  int *pivots = VI_NEW(&scratch, int, a.cols);
  double *scales = vi_allocate_doubles(&scratch, a.cols);
  const double size = a.rows > BLOCK_SIZE ? get_blocked_size(a.cols) : 3 * (double)a.cols + 1;
  workspace work;
  VI_TRY(allocate_workspace(cx, &scratch, size, "dgeqp3", &work));
  int rows = (int)a.rows, cols = (int)a.cols, ld = vi_get_leading_dimension(a), info;
  LAPACK_dgeqp3(&rows, &cols, a.values, &ld, pivots, scales, work.values, &work.size, &info);
  VI_TRY(check_info(cx, info, "dgeqp3"));
  for (size_t j = 0; j < a.cols; j++)
    order[j] = (size_t)pivots[j] - 1;
  return VI_OK;
}

vi_status vi_compute_svd(vi_context *cx, vi_matrix a, double *values, vi_matrix right) {
  VI_SCRATCH(scratch);
  /* dgesdd's own workspace arithmetic reaches m n + 5 n^2, and would overflow even in the query. */
  const double max_size = ((double)a.rows + 5 * (double)a.cols + 7) * (double)a.cols;
  VI_TRY(check_workspace_size(cx, max_size, "dgesdd"));
  int rows = (int)a.rows, cols = (int)a.cols, ld = vi_get_leading_dimension(a),
      ld_right = vi_get_leading_dimension(right);
  int query = -1, info;
  int *integer_work = VI_NEW(&scratch, int, 8 * a.cols);
  double optimal_size = 0;
  LAPACK_dgesdd("O", &rows, &cols, a.values, &ld, values, nullptr, &ld, right.values, &ld_right,
                &optimal_size, &query, integer_work, &info);
  VI_TRY(check_info(cx, info, "dgesdd"));
  workspace work;
  VI_TRY(allocate_workspace(cx, &scratch, optimal_size, "dgesdd", &work));
  LAPACK_dgesdd("O", &rows, &cols, a.values, &ld, values, nullptr, &ld, right.values, &ld_right, work.values,
                &work.size, integer_work, &info);
  return check_info(cx, info, "dgesdd");
}

vi_status vi_compute_bidiagonal_svd(vi_context *cx, const double *diagonal, const double *off_diagonal,
                                    double *values, vi_matrix right) {
  VI_SCRATCH(scratch);
  const size_t size = right.rows;
  workspace work;
  VI_TRY(allocate_workspace(cx, &scratch, (double)size * (3 * (double)size + 4), "dbdsdc", &work));
  const vi_matrix left = vi_allocate_matrix(&scratch, size, size);
  const vi_matrix right_transposed = vi_allocate_matrix(&scratch, size, size);
  double *off_diagonal_copy = vi_clone_matrix(&scratch, vi_as_column(off_diagonal, size)).values;
  int *integer_work = VI_NEW(&scratch, int, 8 * size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  int order = (int)size, ld = vi_get_leading_dimension(left), info;
  vi_copy_matrix(vi_as_column(diagonal, size), vi_as_column(values, size));
  LAPACK_dbdsdc("U", "I", &order, values, off_diagonal_copy, left.values, &ld, right_transposed.values, &ld,
                nullptr, nullptr, work.values, integer_work, &info);
  VI_TRY(check_info(cx, info, "dbdsdc"));
  vi_copy_matrix(vi_view_transpose(right_transposed), right);
  return VI_OK;
}

vi_status vi_apply_bidiagonal_svd(vi_context *cx, double *diagonal, const double *off_diagonal, vi_matrix b) {
  VI_SCRATCH(scratch);
  double *off_diagonal_copy = vi_clone_matrix(&scratch, vi_as_column(off_diagonal, b.rows)).values;
  workspace work;
  VI_TRY(allocate_workspace(cx, &scratch, 4 * (double)b.rows, "dbdsqr", &work));
  int order = (int)b.rows, cols = (int)b.cols, ld = vi_get_leading_dimension(b), zero = 0, one = 1, info;
  LAPACK_dbdsqr("U", &order, &zero, &zero, &cols, diagonal, off_diagonal_copy, nullptr, &one, nullptr, &one,
                b.values, &ld, work.values, &info);
  return check_info(cx, info, "dbdsqr");
}

size_t vi_factorise_cholesky(vi_matrix a) {
  int size = (int)a.rows, ld = vi_get_leading_dimension(a), info;
  LAPACK_dpotrf("L", &size, a.values, &ld, &info);
  /* Unlike the reference LAPACK, OpenBLAS accepts a pivot that is NaN. */
  for (size_t j = 0; info == 0 && j < a.rows; j++)
    if (isnan(VI_AT(a, j, j)))
      return j + 1;
  return info < 0 ? 1 : (size_t)info;
}

bool vi_invert_triangular(vi_matrix a, bool lower) {
  int size = (int)a.rows, ld = vi_get_leading_dimension(a), info;
  LAPACK_dtrtri(lower ? "L" : "U", "N", &size, a.values, &ld, &info);
  return info == 0;
}

static vi_status call_dsytrd(vi_context *cx, vi_pool *pool, vi_matrix a, double *diagonal,
                             double *off_diagonal, double *scales, workspace *work) {
  VI_TRY(allocate_workspace(cx, pool, get_blocked_size(a.rows), "dsytrd", work));
  int size = (int)a.rows, ld = vi_get_leading_dimension(a), info;
  LAPACK_dsytrd("L", &size, a.values, &ld, diagonal, off_diagonal, scales, work->values, &work->size, &info);
  return check_info(cx, info, "dsytrd");
}

vi_status vi_reduce_to_tridiagonal(vi_context *cx, vi_matrix a, double *diagonal, double *off_diagonal) {
  VI_SCRATCH(scratch);
  return call_dsytrd(cx, &scratch, a, diagonal, off_diagonal, vi_allocate_doubles(&scratch, a.rows),
                     &(workspace){});
}

vi_status vi_tridiagonalise(vi_context *cx, vi_matrix a, double *diagonal, double *off_diagonal,
                            double *packed) {
  VI_SCRATCH(scratch);
  /* dtrttp indexes the packed triangle with an integer. */
  if (packed)
    VI_TRY(check_workspace_size(cx, (double)a.rows * ((double)a.rows + 1) / 2, "dtrttp"));
  double *scales = packed ? packed : vi_allocate_doubles(&scratch, a.rows);
  workspace work;
  VI_TRY(call_dsytrd(cx, &scratch, a, diagonal, off_diagonal, scales, &work));
  int size = (int)a.rows, ld = vi_get_leading_dimension(a), info = 0;
  if (packed)
    LAPACK_dtrttp("L", &size, a.values, &ld, packed + size, &info);
  VI_TRY(check_info(cx, info, "dtrttp"));
  LAPACK_dorgtr("L", &size, a.values, &ld, scales, work.values, &work.size, &info);
  return check_info(cx, info, "dorgtr");
}

/* x -= scale v v'x, where v is 1 followed by `tail`. */
VI_VECTORISED static void apply_reflector(const double *tail, size_t count, double scale, double *x) {
  const double coefficient = scale * (x[0] + vi_dot(tail, x + 1, count));
  x[0] -= coefficient;
#pragma omp simd
  for (size_t i = 0; i < count; i++)
    x[i + 1] -= coefficient * tail[i];
}

/* LAPACK's dopmtr would write to the reflectors, which results on other threads share. */
void vi_apply_packed_householder(const double *packed, bool transpose, vi_matrix b) {
  constexpr int COLUMNS_PER_TASK = 16;
  const size_t size = b.rows;
#pragma omp parallel for if (b.cols > COLUMNS_PER_TASK)
  for (size_t first = 0; first < b.cols; first += COLUMNS_PER_TASK)
    for (size_t step = 0; step + 1 < size; step++) {
      const size_t j = transpose ? step : size - 2 - step;
      const double *column = packed + size + j * (2 * size - j + 1) / 2;
      for (size_t c = first; c < vi_min(first + COLUMNS_PER_TASK, b.cols); c++)
        apply_reflector(column + 2, size - j - 2, packed[j], vi_get_column(b, c) + j + 1);
    }
}

static void transpose_square(vi_matrix a) {
  for (size_t j = 0; j < a.cols; j++)
    for (size_t i = 0; i < j; i++) {
      const double upper = VI_AT(a, i, j);
      VI_AT(a, i, j) = VI_AT(a, j, i);
      VI_AT(a, j, i) = upper;
    }
}

vi_status vi_bidiagonalise(vi_context *cx, vi_matrix a, vi_singular_vector_side keep, double *diagonal,
                           double *off_diagonal, vi_matrix rhs) {
  VI_SCRATCH(scratch);
  double *left = vi_allocate_doubles(&scratch, a.cols), *right = vi_allocate_doubles(&scratch, a.cols);
  workspace work;
  VI_TRY(allocate_workspace(cx, &scratch, get_blocked_size(a.rows + a.cols + rhs.cols), "dgebrd", &work));
  int rows = (int)a.rows, cols = (int)a.cols, rhs_count = (int)rhs.cols, info;
  int ld = vi_get_leading_dimension(a), ld_rhs = vi_get_leading_dimension(rhs);
  const bool keep_left = keep == VI_KEEP_LEFT;
  LAPACK_dgebrd(&rows, &cols, a.values, &ld, diagonal, off_diagonal, left, right, work.values, &work.size,
                &info);
  VI_TRY(check_info(cx, info, "dgebrd"));
  LAPACK_dormbr(keep_left ? "P" : "Q", "L", "T", &cols, &rhs_count, &rows, a.values, &ld,
                keep_left ? right : left, rhs.values, &ld_rhs, work.values, &work.size, &info);
  VI_TRY(check_info(cx, info, "dormbr"));
  LAPACK_dorgbr(keep_left ? "Q" : "P", &rows, &cols, &cols, a.values, &ld, keep_left ? left : right,
                work.values, &work.size, &info);
  if (!keep_left)
    transpose_square(a);
  return check_info(cx, info, "dorgbr");
}
