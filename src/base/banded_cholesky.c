/* Left-looking square-root-free Cholesky factorisation of a banded matrix:
 *
 *   A = L D L',   with L unit lower triangular.
 *
 * LAPACK factorises a narrow band one short row at a time, which doubles the run time of a PDE simulator. */
#include "base/banded_cholesky.h"

#include "base/simd.h"
#include <lapack.h>
#include <math.h>

/* Each column is padded with zeros, so that whole SIMD vectors can be read past its end. */
vi_matrix vi_create_banded_matrix(vi_pool *pool, size_t size, size_t bandwidth) {
  const size_t padded_rows = (bandwidth / VI_LANES + 2) * VI_LANES;
  return vi_view_rows(vi_allocate_zero_matrix(pool, padded_rows, size), 0, bandwidth + 1);
}

/* Overwrites the band with L D below the diagonal and D^-1 on it. `multipliers` is workspace for one row of
 * L. Returns 0, or the 1-based index of the first pivot that is not positive. */
VI_VECTORISED static size_t factorise_ldl(vi_matrix band, double *multipliers) {
  const size_t bandwidth = band.rows - 1;
  const size_t row_step = band.col_stride - 1; /* from a(i, j - 1) to a(i, j) */
  for (size_t j = 0; j < band.cols; j++) {
    double *column = vi_get_column(band, j);
    const size_t update_count = vi_min(j, bandwidth);
    for (size_t s = 1; s <= update_count; s++)
      multipliers[s] = *(column - s * row_step) * *(column - s * band.col_stride);
    for (size_t i = 0; i <= bandwidth; i += VI_LANES) {
      double *block = column + i;
      /* Two accumulators hide the latency of the fused multiply-add. */
      vi_lanes first_sum, second_sum = {};
      VI_EACH_LANE(k)
        first_sum[k] = block[k];
      size_t s = vi_min(update_count, bandwidth - i);
      for (; s > 1; s -= 2) {
        const double *earlier = block - s * row_step;
        const double *later = earlier + row_step;
        VI_EACH_LANE(k) {
          second_sum[k] -= multipliers[s] * earlier[k];
          first_sum[k] -= multipliers[s - 1] * later[k];
        }
      }
      if (s == 1)
        VI_EACH_LANE(k)
          second_sum[k] -= multipliers[1] * (block - row_step)[k];
      VI_EACH_LANE(k)
        block[k] = first_sum[k] + second_sum[k];
    }
    if (!(column[0] > 0))
      return j + 1;
    column[0] = 1 / column[0];
  }
  return 0;
}

/* b = A^-1 b by forward and back substitution with the output of factorise_ldl. */
VI_VECTORISED static void solve_ldl(vi_matrix band, double *b) {
  for (size_t j = 0; j < band.cols; j++) {
    const double *column = vi_get_column(band, j);
    const double multiplier = b[j] * column[0];
#pragma omp simd
    for (size_t i = 1; i < vi_min(band.rows, band.cols - j); i++)
      b[j + i] -= multiplier * column[i];
  }
  for (size_t j = band.cols; j-- > 0;) {
    const double *column = vi_get_column(band, j);
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 1; i < vi_min(band.rows, band.cols - j); i++)
      sum += column[i] * b[j + i];
    b[j] = (b[j] - sum) * column[0];
  }
}

vi_status vi_solve_banded(vi_context *cx, vi_matrix band, vi_matrix b) {
  VI_SCRATCH(scratch);
  double *multipliers = vi_allocate_doubles(&scratch, band.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const size_t failed_pivot = factorise_ldl(band, multipliers);
  if (failed_pivot != 0)
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "a banded matrix is not positive definite: pivot %zu of %zu is %g",
                   failed_pivot, band.cols, VI_AT(band, 0, failed_pivot - 1));
  for (size_t k = 0; k < b.cols; k++)
    solve_ldl(band, vi_get_column(b, k));
  return VI_OK;
}

vi_status vi_compute_banded_eigenvalues(vi_context *cx, vi_matrix band, double *eigenvalues) {
  VI_SCRATCH(scratch);
  double *workspace = vi_allocate_doubles(&scratch, 3 * band.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const int size = (int)band.cols;
  const int bandwidth = (int)band.rows - 1;
  const int leading_dimension = (int)band.col_stride;
  const int one = 1;
  int info;
  LAPACK_dsbev("N", "L", &size, &bandwidth, band.values, &leading_dimension, eigenvalues, nullptr, &one,
               workspace, &info);
  if (info != 0)
    return VI_FAIL(cx, VI_ERROR_NUMERIC,
                   "the eigenvalues of a banded matrix of size %d did not converge (LAPACK status %d)", size,
                   info);
  return VI_OK;
}
