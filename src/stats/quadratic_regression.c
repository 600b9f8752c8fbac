/* Weighted least-squares regression on quadratic monomials, by the normal equations:
 *
 *   y = sum_(j <= i) c_ij z_i z_j,   z = (1, whitening_matrix (x - centre)).
 *
 * The monomials are stored as a lower triangle packed by rows. */
#include "stats/quadratic_regression.h"

#include "base/factorisation.h"
#include "stats/sample_statistics.h"
#include <math.h>

/* Relative to the sum of the weights. It only keeps the normal equations nonsingular. */
static constexpr double RIDGE = 1e-7;

static size_t get_monomial_index(size_t i, size_t j) {
  return vi_max(i, j) * (vi_max(i, j) + 1) / 2 + vi_min(i, j);
}

static void whiten_input(const vi_quadratic_model *model, const double *x, double *z) {
  z[0] = 1;
  for (size_t i = 0; i < model->whitening_matrix.rows; i++) {
    z[1 + i] = 0;
    for (size_t j = 0; j <= i; j++)
      z[1 + i] += VI_AT(model->whitening_matrix, i, j) * (x[j] - model->centre[j]);
  }
}

static void compute_monomials(const vi_quadratic_model *model, const double *x, double *z,
                              double *monomials) {
  whiten_input(model, x, z);
  for (size_t i = 0; i <= model->whitening_matrix.rows; i++)
    for (size_t j = 0; j <= i; j++)
      *monomials++ = z[i] * z[j];
}

void vi_evaluate_quadratic(const vi_quadratic_model *model, const double *x, double *workspace,
                           double *outputs) {
  const vi_matrix monomials = vi_as_column(workspace, model->coefficients.cols);
  compute_monomials(model, x, workspace + monomials.rows, monomials.values);
  vi_gemm(1, model->coefficients, monomials, 0, vi_as_column(outputs, model->coefficients.rows));
}

void vi_add_quadratic_gradient(const vi_quadratic_model *model, const double *x, const double *weights,
                               double *workspace, double *gradient) {
  const size_t input_count = model->whitening_matrix.rows;
  const size_t term_count = model->coefficients.cols;
  double *combined = workspace; /* the coefficients of dot(weights, outputs) */
  double *z = workspace + term_count;
  whiten_input(model, x, z);
  vi_gemm(1, vi_view_transpose(model->coefficients), vi_as_column(weights, model->coefficients.rows), 0,
          vi_as_column(combined, term_count));
  for (size_t i = 1; i <= input_count; i++) {
    double derivative = combined[get_monomial_index(i, i)] * z[i]; /* the square counts twice */
    for (size_t j = 0; j <= input_count; j++)
      derivative += combined[get_monomial_index(i, j)] * z[j];
    for (size_t j = 0; j < i; j++)
      gradient[j] += derivative * VI_AT(model->whitening_matrix, i - 1, j);
  }
}

/* Uses QR instead of the Cholesky factor of the covariance, which may be very ill-conditioned. */
static vi_status fit_whitening_matrix(vi_context *cx, vi_matrix x, const vi_quadratic_model *model) {
  VI_SCRATCH(scratch);
  const vi_matrix centred = vi_clone_matrix(&scratch, vi_view_transpose(x));
  const vi_matrix triangle = vi_allocate_matrix(&scratch, x.rows, x.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t j = 0; j < x.rows; j++) {
    model->centre[j] = vi_subtract_mean(vi_get_column(centred, j), x.cols);
    const bool is_constant = vi_compute_max_abs(vi_view_columns(centred, j, 1)) == 0;
    if (is_constant) /* A fixed unknown would make the triangle singular. */
      VI_AT(centred, j, j) = 1;
  }
  VI_TRY(vi_orthonormalise(cx, centred, triangle));
  if (!vi_invert_triangular(triangle, false))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the covariance of %zu posterior draws of %zu unknowns is singular",
                   x.cols, x.rows);
  vi_copy_matrix(vi_view_transpose(triangle), model->whitening_matrix);
  vi_scale_matrix(model->whitening_matrix, sqrt((double)x.cols));
  return VI_OK;
}

static void scale_columns_by_root_weights(vi_matrix design, const double *weights) {
  for (size_t k = 0; k < design.cols; k++)
    vi_scale_matrix(vi_view_columns(design, k, 1), sqrt(weights[k]));
}

vi_status vi_fit_quadratic(vi_context *cx, vi_pool *pool, vi_matrix x, vi_matrix y, const double *weights,
                           vi_quadratic_model *model) {
  VI_SCRATCH(scratch);
  const size_t term_count = vi_count_quadratic_terms(x.rows);
  const vi_matrix design = vi_allocate_matrix(&scratch, term_count, x.cols);
  const vi_matrix gram = vi_allocate_matrix(&scratch, term_count, term_count);
  const vi_matrix solution = vi_allocate_matrix(&scratch, term_count, y.rows);
  double *z = vi_allocate_doubles(&scratch, x.rows + 1);
  *model = (vi_quadratic_model){.centre = vi_allocate_doubles(pool, x.rows),
                                .whitening_matrix = vi_allocate_matrix(pool, x.rows, x.rows),
                                .coefficients = vi_allocate_matrix(pool, y.rows, term_count)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(fit_whitening_matrix(cx, x, model));
  for (size_t k = 0; k < x.cols; k++)
    compute_monomials(model, vi_get_column(x, k), z, vi_get_column(design, k));
  scale_columns_by_root_weights(design, weights);
  vi_syrk(1, vi_view_transpose(design), 0, gram);
  for (size_t term = term_count; term-- > 0;) /* gram(0, 0), the sum of the weights, changes last */
    VI_AT(gram, term, term) += RIDGE * VI_AT(gram, 0, 0);
  scale_columns_by_root_weights(design, weights); /* The right-hand side needs the full weights. */
  vi_gemm(1, design, vi_view_transpose(y), 0, solution);
  const size_t failed_row = vi_factorise_cholesky(gram);
  if (failed_row != 0)
    return VI_FAIL(
        cx, VI_ERROR_NUMERIC,
        "the quadratic fit to the model failed: its normal equations are singular at term %zu of %zu",
        failed_row, term_count);
  vi_solve_triangular(gram, true, solution);
  vi_solve_triangular(vi_view_transpose(gram), false, solution);
  vi_copy_matrix(vi_view_transpose(solution), model->coefficients);
  return VI_OK;
}
