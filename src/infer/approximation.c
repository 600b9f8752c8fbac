#include "infer/approximation.h"

#include "infer/site_updates.h"

void vi_set_noise(vi_site_model *model, vi_noise noise) {
  model->noise = noise;
  model->factors[VI_DATA_ROWS] = vi_make_likelihood_factor(&noise, &model->groups);
  vi_list_hyperparameters(&noise, &model->hyperparameters);
}

static bool have_equal_weights(const vi_hyperparameter_values *a, const vi_hyperparameter_values *b) {
  for (size_t k = 0; k < VI_MAX_PENALTIES; k++)
    if (a->weights[k] != b->weights[k])
      return false;
  return true;
}

vi_status vi_set_parameters(vi_context *cx, const vi_site_model *model, const vi_theta *theta,
                            vi_parameters *parameters) {
  const vi_prior *prior = model->noise.hyper.prior;
  const vi_hyperparameter_values values = vi_compute_values(&model->noise, &model->hyperparameters, theta);
  const bool is_cached = vi_has_several_weights(prior) && have_equal_weights(&values, &parameters->values);
  parameters->theta = *theta;
  vi_set_likelihood_values(&model->factors[VI_DATA_ROWS], &values, parameters);
  if (!prior || is_cached)
    return VI_OK;
  return prior->ops->compute_log_normaliser(cx, prior, &values, &parameters->prior_log_normaliser);
}

vi_status vi_set_theta(vi_context *cx, vi_approximation *q, const vi_theta *theta) {
  const vi_site_model *model = q->model;
  VI_TRY(vi_set_parameters(cx, model, theta, &q->parameters));
  q->problem->ridge = q->parameters.values.lambda;
  if (vi_has_row_whitening(&model->noise))
    q->problem->ops->set_whitening(q->problem,
                                   vi_get_row_whitening(&model->groups, &q->parameters.values, 0));
  return VI_OK;
}

static vi_status allocate_approximation(vi_context *cx, vi_pool *pool, const vi_site_model *model,
                                        vi_approximation **created) {
  vi_approximation *q = *created = VI_NEW(pool, vi_approximation, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  q->model = model;
  q->value = -INFINITY;
  return model->solver->create(cx, pool, model->operators, &q->problem);
}

vi_status vi_create_approximation(vi_context *cx, vi_pool *pool, const vi_site_model *model,
                                  const vi_theta *theta, vi_approximation **created) {
  VI_TRY(allocate_approximation(cx, pool, model, created));
  return vi_set_theta(cx, *created, theta);
}

static void rescale_data_sites(const vi_approximation *source, const vi_approximation *target) {
  const vi_site_arrays from = vi_get_data_block(source).sites;
  const vi_site_arrays to = vi_get_data_block(target).sites;
  const double old_mode = vi_get_mode(&source->model->factors[VI_DATA_ROWS], &source->parameters);
  const double new_mode = vi_get_mode(&target->model->factors[VI_DATA_ROWS], &target->parameters);
  for (size_t i = 0; i < vi_get_data_block(source).row_count; i++) {
    const double old_sigma = vi_get_row_sigma(source, i);
    const double new_sigma = vi_get_row_sigma(target, i);
    const double ratio = old_sigma / new_sigma;
    const double slope_at_mode = from.shift[i] - from.precision[i] * old_sigma * old_mode;
    to.precision[i] = from.precision[i] * ratio * ratio;
    to.shift[i] = slope_at_mode * ratio + to.precision[i] * new_sigma * new_mode;
    to.residual[i] = from.residual[i] - old_sigma * old_mode + new_sigma * new_mode;
    to.variance[i] = from.variance[i];
  }
}

vi_status vi_warm_start(vi_context *cx, vi_pool *pool, const vi_site_model *model,
                        const vi_approximation *source, const vi_theta *theta, vi_approximation **created) {
  const vi_theta start = theta ? *theta
                               : vi_convert_theta(&source->model->hyperparameters, &source->parameters.theta,
                                                  &model->hyperparameters);
  VI_TRY(allocate_approximation(cx, pool, model, created));
  vi_approximation *q = *created;
  q->is_truncated = source->is_truncated;
  q->parameters = source->parameters; /* for its caches */
  VI_TRY(vi_set_theta(cx, q, &start));
  const vi_site_block data = vi_get_data_block(q);
  if (vi_has_exact_sites(q, VI_DATA_ROWS)) { /* The two may then differ in their rows. */
    vi_fill_matrix(vi_as_column(data.sites.residual, data.row_count), 0);
    vi_fill_matrix(vi_as_column(data.sites.variance, data.row_count), 0);
  } else {
    rescale_data_sites(source, q);
  }
  for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
    if (block != VI_DATA_ROWS)
      vi_copy_sites(source->problem->blocks[block], q->problem->blocks[block].sites);
    if (vi_has_exact_sites(q, block))
      vi_reset_sites(q, block);
  }
  return VI_OK;
}

vi_status vi_solve_approximation(vi_context *cx, vi_approximation *q, bool needs_variances,
                                 bool *is_positive_definite) {
  VI_TRY(q->problem->ops->solve(cx, q->problem, is_positive_definite));
  if (!*is_positive_definite || !needs_variances)
    return VI_OK;
  return q->problem->ops->compute_variances(cx, q->problem);
}

vi_status vi_uncompress(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                        const vi_approximation **uncompressed) {
  *uncompressed = q;
  if (!q->model->uncompressed)
    return VI_OK;
  vi_approximation *copy;
  bool is_positive_definite;
  VI_TRY(vi_warm_start(cx, pool, q->model->uncompressed, q, nullptr, &copy));
  VI_TRY(vi_solve_approximation(cx, copy, true, &is_positive_definite));
  *uncompressed = copy;
  if (!is_positive_definite)
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the precision matrix is singular at sigma = %.3g, lambda = %.3g",
                   q->parameters.values.typical_sigma, q->parameters.values.lambda);
  return VI_OK;
}

/* Where the variance follows the data, the precisions span decades, and the largest one counts. */
static double compute_data_precision(const vi_approximation *q) {
  const vi_site_block data = vi_get_data_block(q);
  if (!vi_has_free_scale(vi_get_likelihood(q->model->noise.family)))
    return vi_compute_max_abs(vi_as_column(data.sites.precision, data.row_count));
  double sum = 0;
  for (size_t i = 0; i < data.row_count; i++)
    sum += fabs(data.sites.precision[i]);
  return sum / (double)data.row_count;
}

double vi_compute_required_eta(const vi_approximation *q) {
  const vi_noise *noise = &q->model->noise;
  const vi_prior *prior = noise->hyper.prior;
  const vi_hyperparameter_values *values = &q->parameters.values;
  if (!noise->hyper.has_weight)
    return INFINITY;
  const double whitening_gain =
      exp(3 * fabs(values->trend) * noise->covariate_sd) * (1 + fabs(values->rho)) / (1 - fabs(values->rho));
  const double prior_precision = prior ? prior->ops->get_min_precision(prior, values) : values->lambda;
  return prior_precision / (compute_data_precision(q) * whitening_gain);
}

double vi_sum_leverages(const vi_approximation *q, size_t block) {
  const vi_site_block rows = q->problem->blocks[block];
  return vi_dot(rows.sites.precision, rows.sites.variance, rows.row_count);
}

void vi_get_theta_limits(const vi_site_model *model, const vi_hyperparameter_values *values, vi_theta *low,
                         vi_theta *high) {
  const vi_hyperpriors *hyper = &model->noise.hyper;
  double min_sigma = model->min_sigma;
  if (hyper->has_weight && isnan(hyper->eta)) /* below which the data are fitted exactly */
    min_sigma = fmax(min_sigma, sqrt(model->min_eta / vi_convert_to_precision(hyper, values->lambda)));
  for (size_t k = 0; k < model->hyperparameters.free_count; k++) {
    const vi_hyperparameter *parameter = vi_get_free(&model->hyperparameters, k);
    low->at[k] = parameter->effect == VI_NOISE_SCALE ? log(min_sigma) : parameter->low;
    high->at[k] = parameter->high;
    if (parameter->slot == VI_SLOT(lambda))
      high->at[k] = log(vi_convert_to_lambda(hyper, model->max_eta / vi_square(values->typical_sigma)));
  }
}

bool vi_is_theta_allowed(const vi_site_model *model, const vi_theta *theta) {
  const vi_hyperparameter_values values = vi_compute_values(&model->noise, &model->hyperparameters, theta);
  vi_theta low, high;
  vi_get_theta_limits(model, &values, &low, &high);
  for (size_t k = 0; k < model->hyperparameters.free_count; k++)
    if (!(theta->at[k] >= low.at[k] && theta->at[k] <= high.at[k]))
      return false;
  return true;
}
