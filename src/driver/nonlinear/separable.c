#include "driver/nonlinear/separable.h"

#include "base/factorisation.h"
#include "base/simd.h"
#include "model/nonlinear/formula_model.h"

/* The factorisation is unblocked, so more linear unknowns than this are left to the optimiser. */
static constexpr size_t MAX_LINEAR_COUNT = 100;

/* A column depends on the earlier ones if orthogonalisation leaves less than this fraction of its norm. */
static constexpr double RANK_TOLERANCE = 1e-14;

vi_status vi_create_projector(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                              const double *sqrt_weights, vi_projector *projector) {
  const vi_model_structure *structure = set->model->nonlinear->structure;
  const size_t size = set->evaluator.forward.unknown_count;
  const bool is_separable =
      structure && !set->evaluator.is_logarithmic && structure->linear_count <= MAX_LINEAR_COUNT;
  const size_t count = is_separable ? structure->linear_count : 0;
  size_t *unknowns = VI_NEW(pool, size_t, size);
  *projector = (vi_projector){.set = set,
                              .sqrt_weights = sqrt_weights,
                              .unknowns = unknowns,
                              .linear_count = count,
                              .basis = vi_allocate_matrix(pool, set->evaluator.rows, 1 + count),
                              .whitened = vi_allocate_matrix(pool, set->whitening.rows, 1 + count),
                              .orthogonal = vi_allocate_matrix(pool, set->whitening.rows, 1 + count),
                              .triangle = vi_allocate_zero_matrix(pool, count, count),
                              .coefficients = vi_allocate_doubles(pool, count),
                              .residual = vi_allocate_doubles(pool, set->whitening.rows),
                              .point = vi_allocate_doubles(pool, size)};
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t j = 0, linear_index = 0, nonlinear_index = count; j < size; j++)
    unknowns[is_separable && structure->is_linear[j] ? linear_index++ : nonlinear_index++] = j;
  if (vi_is_identity_whitening(&set->whitening))
    projector->whitened = projector->basis;
  return VI_OK;
}

/* The vectors are often too short to amortise a call of BLAS. */
VI_INLINE double compute_dot(const double *a, const double *b, size_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < count; i++)
    sum += a[i] * b[i];
  return sum;
}

VI_INLINE void subtract_multiple(double factor, const double *a, size_t count, double *b) {
#pragma omp simd
  for (size_t i = 0; i < count; i++)
    b[i] -= factor * a[i];
}

/* Modified Gram-Schmidt on [A, d - K0], which is stable for least squares (Bjorck, 1967). Returns false if an
 * entry is too large or not finite. */
VI_VECTORISED static bool solve_least_squares(const vi_projector *projector) {
  const size_t rows = projector->whitened.rows;
  const size_t count = projector->linear_count;
  for (size_t k = 0; k <= count; k++) {
    const double *source = vi_get_column(projector->whitened, k < count ? k + 1 : 0);
    double *column = vi_get_column(projector->orthogonal, k);
    double *projections = k < count ? vi_get_column(projector->triangle, k) : projector->coefficients;
    for (size_t i = 0; i < rows; i++)
      column[i] = projector->sqrt_weights ? projector->sqrt_weights[i] * source[i] : source[i];
    const double squared_norm = compute_dot(column, column, rows);
    if (!(squared_norm < 1e300))
      return false;
    for (size_t n = 0; n < k; n++) {
      const double *previous = vi_get_column(projector->orthogonal, n);
      const double diagonal = VI_AT(projector->triangle, n, n);
      projections[n] = diagonal > 0 ? compute_dot(previous, column, rows) / diagonal : 0;
      subtract_multiple(diagonal > 0 ? projections[n] / diagonal : 0, previous, rows, column);
    }
    const double remaining = compute_dot(column, column, rows);
    if (k < count)
      projections[k] =
          remaining > fmax(vi_square(RANK_TOLERANCE) * squared_norm, 1e-290) ? sqrt(remaining) : 0;
  }
  for (size_t k = count; k-- > 0;) {
    const double diagonal = VI_AT(projector->triangle, k, k);
    projector->coefficients[k] = diagonal > 0 ? projector->coefficients[k] / diagonal : 0;
    subtract_multiple(projector->coefficients[k], vi_get_column(projector->triangle, k), k,
                      projector->coefficients);
  }
  return true;
}

vi_status vi_factorise_linear_part(vi_context *cx, const vi_projector *projector, const double *x,
                                   bool *is_finite) {
  const vi_nonlinear_data_set *set = projector->set;
  const size_t size = set->evaluator.forward.unknown_count;
  if (projector->linear_count > 0) {
    for (size_t k = 0; k < size; k++)
      projector->point[projector->unknowns[k]] = k < projector->linear_count ? 0 : x[projector->unknowns[k]];
    vi_evaluate_linear_basis(set->model->nonlinear->structure, projector->point, projector->basis);
    atomic_fetch_add_explicit(set->evaluator.evaluation_count, 1, memory_order_relaxed);
  } else {
    VI_TRY(vi_evaluate_model(cx, &set->evaluator, vi_as_column(x, size), projector->basis));
  }
  for (size_t i = 0; i < projector->basis.rows; i++)
    projector->basis.values[i] = set->evaluator.data[i] - projector->basis.values[i];
  if (projector->whitened.values != projector->basis.values)
    vi_whiten(&set->whitening, projector->basis, 0, projector->whitened);
  *is_finite = solve_least_squares(projector);
  return VI_OK;
}

VI_VECTORISED void vi_update_projected_residual(const vi_projector *projector, const double *x) {
  const size_t rows = projector->whitened.rows;
  for (size_t i = 0; i < rows; i++)
    projector->residual[i] = projector->whitened.values[i];
  for (size_t k = 0; k < projector->linear_count; k++)
    subtract_multiple(x[projector->unknowns[k]], vi_get_column(projector->whitened, 1 + k), rows,
                      projector->residual);
}

vi_status vi_project_linear_unknowns(vi_context *cx, const vi_projector *projector, double *x,
                                     double *misfit) {
  bool is_finite;
  VI_TRY(vi_factorise_linear_part(cx, projector, x, &is_finite));
  *misfit = INFINITY;
  if (!is_finite)
    return VI_OK;
  for (size_t k = 0; k < projector->linear_count; k++) {
    const size_t j = projector->unknowns[k];
    x[j] = vi_clip_to_bounds(projector->set->evaluator.bounds, j, projector->coefficients[k]);
  }
  vi_update_projected_residual(projector, x);
  *misfit = fmin(compute_dot(projector->residual, projector->residual, projector->whitened.rows), INFINITY);
  return VI_OK;
}

vi_status vi_project_jacobian(vi_context *cx, const vi_projector *projector, const double *x,
                              vi_matrix jacobian) {
  const size_t rows = projector->whitened.rows;
  bool is_finite;
  VI_TRY(vi_factorise_linear_part(cx, projector, x, &is_finite));
  for (size_t k = 0; is_finite && k < projector->linear_count; k++) {
    const double *direction = vi_get_column(projector->orthogonal, k);
    const double squared_norm = vi_square(VI_AT(projector->triangle, k, k));
    vi_fill_matrix(vi_view_columns(jacobian, projector->unknowns[k], 1), 0);
    for (size_t n = projector->linear_count; squared_norm > 0 && n < jacobian.cols; n++) {
      double *column = vi_get_column(jacobian, projector->unknowns[n]);
      subtract_multiple(compute_dot(direction, column, rows) / squared_norm, direction, rows, column);
    }
  }
  return VI_OK;
}

double vi_estimate_projection_seconds(const vi_projector *projector) {
  const vi_matrix whitened = projector->whitened;
  const double covariance_rows = (double)projector->set->whitening.cholesky.rows;
  const double operations =
      (double)(whitened.rows * whitened.cols) * ((double)whitened.cols + 4 + covariance_rows);
  return projector->set->evaluator.forward.seconds + 2e-7 + 4e-10 * operations;
}

vi_status vi_compute_local_gaussian(vi_context *cx, vi_pool *pool, const vi_projector *projector,
                                    const vi_tangent *tangent, double sigma, const double *max_sd,
                                    vi_local_gaussian *gaussian) {
  VI_SCRATCH(scratch);
  const vi_nonlinear_data_set *set = projector->set;
  const vi_parameter_prior *priors = set->model->nonlinear->priors;
  const size_t size = tangent->jacobian.cols;
  const vi_matrix design = vi_allocate_matrix(&scratch, set->whitening.rows, size);
  *gaussian = (vi_local_gaussian){.precision_root = vi_allocate_zero_matrix(pool, size, size),
                                  .covariance_root = vi_allocate_matrix(pool, size, size),
                                  .sd = vi_allocate_doubles(pool, size)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0; k < size; k++) {
    const size_t j = projector->unknowns[k];
    vi_whiten(&set->whitening, vi_view_columns(tangent->jacobian, j, 1), 0, vi_view_columns(design, k, 1));
    for (size_t i = 0; i < design.rows; i++)
      VI_AT(design, i, k) *= (projector->sqrt_weights ? projector->sqrt_weights[i] : 1) / sigma;
    const double prior_precision = priors ? vi_compute_prior_precision(priors[j], tangent->x[j]) : 0;
    VI_AT(gaussian->precision_root, k, k) = hypot(sqrt(prior_precision), max_sd ? 1 / max_sd[j] : 0);
  }
  VI_TRY(vi_append_qr_rows(cx, gaussian->precision_root, design, (vi_matrix){}, (vi_matrix){}));
  vi_copy_matrix(gaussian->precision_root, gaussian->covariance_root);
  if (!vi_invert_triangular(gaussian->covariance_root, false))
    vi_fill_matrix(gaussian->covariance_root, NAN);
  for (size_t k = 0; k < size; k++)
    gaussian->sd[projector->unknowns[k]] =
        sqrt(vi_sum_squares(vi_view_rows(gaussian->covariance_root, k, 1)));
  return VI_OK;
}
