#include "driver/nonlinear/joint_density.h"

vi_status vi_create_joint_density(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                                  const vi_fit *fit, const double *sqrt_weights, const vi_prior_taper *taper,
                                  vi_joint_density **density) {
  vi_joint_density *created = *density = VI_NEW(pool, vi_joint_density, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  created->fit = fit;
  created->taper = taper;
  created->factor = vi_make_likelihood_factor(&fit->noise, &fit->groups);
  created->innovations = vi_allocate_doubles(pool, set->whitening.rows);
  vi_list_hyperparameters(&fit->noise, &created->hyperparameters);
  created->dimension = set->evaluator.forward.unknown_count + created->hyperparameters.free_count;
  return vi_create_projector(cx, pool, set, sqrt_weights, &created->projector);
}

static size_t get_unknown_count(const vi_joint_density *density) {
  return density->dimension - density->hyperparameters.free_count;
}

vi_hyperparameter_values vi_decode_hyperparameters(const vi_joint_density *density, const double *u) {
  vi_theta theta;
  for (size_t k = 0; k < density->hyperparameters.free_count; k++)
    theta.at[k] = u[get_unknown_count(density) + k];
  return vi_compute_values(&density->fit->noise, &density->hyperparameters, &theta);
}

static double compute_taper(const vi_prior_taper *taper, const double *x) {
  const size_t size = taper->centres.rows;
  for (size_t j = 0; taper->sides && j < size; j++)
    if (x[j] < taper->sides[2 * j].barrier || x[j] > taper->sides[2 * j + 1].barrier)
      return 0;
  double min_divisor = INFINITY;
  for (size_t mode = 0; mode < taper->centres.cols; mode++) {
    double divisor = 1;
    for (size_t j = 0; j < size; j++) {
      const double distance = x[j] - VI_AT(taper->centres, j, mode);
      divisor *= 1 + vi_square(vi_square(distance / VI_AT(taper->scales, 2 * j + (distance > 0), mode)));
    }
    min_divisor = divisor < min_divisor ? divisor : min_divisor;
  }
  return 1 / min_divisor;
}

static double compute_log_likelihood(const vi_joint_density *density) {
  const size_t row_count = density->projector.whitened.rows;
  const double *residual = density->projector.residual;
  double sum = 0;
  if (vi_has_row_whitening(&density->fit->noise)) {
    const vi_hyperparameter_values *values = &density->parameters.values;
    vi_decorrelate_rows(&density->fit->groups, values, 0, row_count, residual, density->innovations);
    residual = density->innovations;
    sum = vi_compute_ar1_log_det(vi_get_row_whitening(&density->fit->groups, values, 0), row_count);
  }
  double terms[VI_ROW_BATCH];
  for (size_t first = 0; first < row_count; first += VI_ROW_BATCH) {
    const vi_factor_rows rows = vi_select_batch(&density->factor, &density->parameters, first, row_count);
    density->factor.ops->compute_log_density(rows, residual + first, nullptr, terms);
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < rows.count; i++)
      sum += terms[i];
  }
  return sum;
}

/* Sets the linear unknowns of x, and returns the log of the Jacobian determinant of z -> c. It is not finite
 * if R is singular. */
static double decode_linear_unknowns(const vi_projector *projector, const double *z, double sigma,
                                     double *x) {
  double *deviation = projector->point;
  double log_determinant = 0;
  for (size_t k = projector->linear_count; k-- > 0;) {
    double sum = sigma * z[k];
    for (size_t n = k + 1; n < projector->linear_count; n++)
      sum -= VI_AT(projector->triangle, k, n) * deviation[n];
    deviation[k] = sum / VI_AT(projector->triangle, k, k);
    x[projector->unknowns[k]] = projector->coefficients[k] + deviation[k];
    log_determinant += log(sigma / VI_AT(projector->triangle, k, k));
  }
  return log_determinant;
}

/* Tests the unknowns at positions `first` to `end` - 1 of the projector's order. */
static bool are_within_bounds(const vi_projector *projector, const double *x, size_t first, size_t end) {
  for (const size_t *j = projector->unknowns + first; j < projector->unknowns + end; j++)
    if (vi_clip_to_bounds(projector->set->evaluator.bounds, *j, x[*j]) != x[*j])
      return false;
  return true;
}

vi_status vi_evaluate_joint_density(vi_context *cx, vi_joint_density *density, const double *u, double *x,
                                    double *log_density) {
  const vi_projector *projector = &density->projector;
  const vi_parameter_prior *priors = projector->set->model->nonlinear->priors;
  const size_t size = get_unknown_count(density);
  *log_density = -INFINITY;
  for (size_t k = 0; k < size; k++)
    x[projector->unknowns[k]] = u[k];
  bool is_valid = are_within_bounds(projector, x, projector->linear_count, size);
  for (size_t k = 0; k < density->hyperparameters.free_count; k++) {
    const vi_hyperparameter *item = vi_get_free(&density->hyperparameters, k);
    is_valid = is_valid && u[size + k] >= item->low && u[size + k] <= item->high;
  }
  if (is_valid)
    VI_TRY(vi_factorise_linear_part(cx, projector, x, &is_valid));
  if (!is_valid)
    return VI_OK;
  const vi_hyperparameter_values values = vi_decode_hyperparameters(density, u);
  double sum = decode_linear_unknowns(projector, u, values.typical_sigma, x);
  if (!isfinite(sum) || !are_within_bounds(projector, x, 0, projector->linear_count))
    return VI_OK;
  vi_set_likelihood_values(&density->factor, &values, &density->parameters);
  vi_update_projected_residual(projector, x);
  sum += compute_log_likelihood(density) + vi_compute_log_hyperprior(&density->hyperparameters, &values);
  sum += log(compute_taper(density->taper, x)) + (priors ? vi_compute_log_prior(priors, x, size) : 0);
  *log_density = isfinite(sum) ? sum : -INFINITY;
  return VI_OK;
}

vi_status vi_encode_unknowns(vi_context *cx, const vi_joint_density *density, const double *x, double *u) {
  const vi_projector *projector = &density->projector;
  const double sigma = vi_decode_hyperparameters(density, u).typical_sigma;
  bool is_finite;
  VI_TRY(vi_factorise_linear_part(cx, projector, x, &is_finite));
  for (size_t k = 0; k < get_unknown_count(density); k++) {
    u[k] = k < projector->linear_count ? 0 : x[projector->unknowns[k]];
    for (size_t n = k; is_finite && n < projector->linear_count; n++)
      u[k] +=
          VI_AT(projector->triangle, k, n) * (x[projector->unknowns[n]] - projector->coefficients[n]) / sigma;
  }
  return VI_OK;
}
