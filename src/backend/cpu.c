/* The CPU back end: OpenBLAS and LAPACK on host memory. */
#include "backend/backend.h"

#include "base/factorisation.h"
#include "base/simd.h"

static vi_status copy_matrix(vi_context *, vi_matrix source, vi_matrix destination) {
  vi_copy_matrix(source, destination);
  return VI_OK;
}

static vi_status set_zero(vi_context *, vi_matrix a) {
  vi_fill_matrix(a, 0);
  return VI_OK;
}

static vi_status add_to_diagonal(vi_context *, const double *increments, vi_matrix a) {
  for (size_t j = 0; j < vi_min(a.rows, a.cols); j++)
    VI_AT(a, j, j) += increments[j];
  return VI_OK;
}

static vi_status sum_column_squares(vi_context *, vi_matrix a, double *sums) {
  VI_PARALLEL_FOR(a.rows * a.cols, j, a.cols, 1, sums[j] = vi_sum_squares(vi_view_columns(a, j, 1)));
  return VI_OK;
}

static vi_status scale_columns(vi_context *, vi_matrix a, const double *factors, vi_matrix out) {
  vi_copy_matrix(a, out);
  if (factors)
    VI_PARALLEL_FOR(out.rows * out.cols, j, out.cols, 1,
                    vi_scale_matrix(vi_view_columns(out, j, 1), factors[j]));
  return VI_OK;
}

static vi_status run_gemm(vi_context *, double alpha, vi_matrix a, vi_matrix b, double beta, vi_matrix c) {
  vi_gemm(alpha, a, b, beta, c);
  return VI_OK;
}

static vi_status run_syrk(vi_context *, vi_matrix a, double beta, vi_matrix gram) {
  vi_syrk(1, a, beta, gram);
  return VI_OK;
}

static vi_status run_trsm(vi_context *, vi_matrix triangle, bool is_lower, vi_matrix b) {
  vi_solve_triangular(triangle, is_lower, b);
  return VI_OK;
}

static vi_status factor_cholesky(vi_context *, vi_matrix a, bool *is_positive_definite) {
  *is_positive_definite = vi_factorise_cholesky(a) == 0;
  return VI_OK;
}

const vi_backend vi_cpu_backend = {.name = "cpu",
                                   .uses_host_memory = true,
                                   .download = copy_matrix,
                                   .copy = copy_matrix,
                                   .set_zero = set_zero,
                                   .add_to_diagonal = add_to_diagonal,
                                   .sum_column_squares = sum_column_squares,
                                   .scale_columns = scale_columns,
                                   .gemm = run_gemm,
                                   .syrk = run_syrk,
                                   .trsm = run_trsm,
                                   .factor_cholesky = factor_cholesky,
                                   .tridiagonalise = vi_tridiagonalise};
