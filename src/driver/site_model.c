/* The parts of a site model that do not depend on the engine. */
#include "driver/steps.h"

#include "stats/random.h"
#include "stats/sample_statistics.h"

/* Gaussian noise without constraints cannot collapse onto a subset of the rows, and takes a lower floor. */
static constexpr double GAUSSIAN_FLOOR_FRACTION = 1e-4;

static vi_status set_sigma_floor(vi_context *cx, const double *data, size_t row_count, vi_site_model *model) {
  vi_data_scales scales;
  VI_TRY(vi_measure_data_scales(cx, data, row_count, &scales));
  model->data_magnitude = scales.magnitude;
  model->min_sigma = scales.min_sigma;
  return VI_OK;
}

/* Sets each group's data variation. A group of constant data takes that of the whole. */
static vi_status measure_group_variations(vi_context *cx, vi_pool *pool, const double *data, size_t row_count,
                                          vi_noise_groups *groups) {
  VI_SCRATCH(scratch);
  double *values = vi_allocate_doubles(&scratch, row_count);
  double *variations = vi_allocate_doubles(pool, groups->count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_data_scales whole, part;
  VI_TRY(vi_measure_data_scales(cx, data, row_count, &whole));
  for (size_t group = 0; group < groups->count; group++) {
    size_t count = 0;
    for (size_t i = 0; i < row_count; i++)
      if (groups->group_of_row[i] == group)
        values[count++] = data[i];
    VI_TRY(vi_measure_data_scales(cx, values, count, &part));
    variations[group] = part.variation > 0 ? part.variation : whole.variation;
  }
  groups->variations = whole.variation > 0 ? variations : nullptr;
  return VI_OK;
}

static vi_status select_group_rows(vi_context *cx, vi_pool *pool, const vi_whitening *whitening,
                                   vi_noise_groups *groups) {
  if (!groups->group_of_row)
    return VI_OK;
  unsigned char *of_row = vi_allocate(pool, whitening->rows, 1);
  size_t sizes[VI_MAX_GROUPS] = {};
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < whitening->rows; i++) {
    of_row[i] = groups->group_of_row[vi_get_source_row(whitening, i)];
    sizes[of_row[i]]++;
  }
  groups->group_of_row = of_row;
  for (size_t group = 0; group < groups->count; group++)
    if (sizes[group] < 3)
      return VI_INPUT_ERROR(cx, "noise group %s has %zu data, but a scale needs at least 3",
                            groups->names[group], sizes[group]);
  return VI_OK;
}

static vi_status select_covariate_rows(vi_context *cx, vi_pool *pool, const vi_whitening *whitening,
                                       vi_noise_groups *groups) {
  if (!groups->covariate)
    return VI_OK;
  double *covariate = vi_allocate_doubles(pool, whitening->rows);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < whitening->rows; i++) {
    covariate[i] = groups->covariate[vi_get_source_row(whitening, i)];
    if (!isfinite(covariate[i]))
      return VI_INPUT_ERROR(
          cx, "--scale-model has no value in row %zu: its variable must be finite, and for a power positive",
          vi_get_source_row(whitening, i) + 1);
  }
  vi_compute_mean_and_sd(covariate, whitening->rows, &(double){}, &groups->covariate_sd);
  vi_subtract_mean(covariate, whitening->rows);
  groups->covariate = covariate;
  return groups->covariate_sd > 0 ? VI_OK : VI_INPUT_ERROR(cx, "--scale-model needs a variable that varies");
}

/* Below the lower limit, a penalty's sd is far above the size of the solution. Above the upper one, it is far
 * below what the data resolve. Both sizes come from the conjugate fit, which the solution must still hold. */
vi_status vi_limit_weights(vi_context *cx, const vi_site_fit *fit, vi_hyperpriors *hyper) {
  VI_SCRATCH(scratch);
  if (!vi_has_several_weights(hyper->prior))
    return VI_OK;
  const vi_model *model = fit->solution->model;
  const vi_matrix moments = vi_allocate_matrix(&scratch, model->matrix.cols, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_unknown_moments(cx, fit->solution, vi_get_column(moments, 0), vi_get_column(moments, 1)));
  if (model->prior_mean)
    vi_axpy(-1, vi_as_column(model->prior_mean, moments.rows), vi_view_columns(moments, 0, 1));
  const double mean_square = vi_sum_squares(moments) / (double)moments.rows;
  const double signal_to_noise = fit->conjugate->squared_data_norm / vi_square(fit->solution->fit.sigma);
  hyper->precision_limits = (vi_interval){
      .low = 1 / (VI_WEIGHT_LIMIT_MARGIN * mean_square),
      .high = VI_WEIGHT_LIMIT_MARGIN * fmax(signal_to_noise / (double)moments.rows, 1) / mean_square};
  return VI_OK;
}

vi_status vi_prepare_stage(vi_context *cx, vi_site_fit *fit) {
  const vi_solution *solution = fit->solution;
  const vi_conjugate_model *conjugate = fit->conjugate;
  const vi_whitening *whitening = solution->whitening;
  vi_site_model *shared = &fit->shared;
  *shared = (vi_site_model){.solver = fit->batch->steps->solver,
                            .groups = solution->model->groups,
                            .bounds = &solution->model->bounds,
                            .log_scale = conjugate->log_scale,
                            .max_eta = INFINITY,
                            .power = 1,
                            .max_sweeps = (size_t)fit->batch->settings->max_iter};
  if (!conjugate->interpolant) { /* The ends of a sampled range are no limits. */
    VI_TRY(vi_find_conjugate_mode(cx, conjugate, &fit->conjugate_mode));
    shared->min_eta = conjugate->is_exact_fit_at_min_eta ? exp(conjugate->min_log_eta) : 0;
    shared->max_eta = exp(conjugate->max_log_eta);
  }
  if (fit->is_constrained) {
    shared->nonlinearity = solution->model->nonlinearity;
    shared->nonlinearity.whitening = whitening;
  }
  shared->groups.source = whitening->source_row;
  VI_TRY(select_group_rows(cx, solution->pool, whitening, &shared->groups));
  if (shared->groups.group_of_row)
    VI_TRY(measure_group_variations(cx, solution->pool, solution->data, whitening->rows, &shared->groups));
  VI_TRY(select_covariate_rows(cx, solution->pool, whitening, &shared->groups));
  return set_sigma_floor(cx, solution->data, whitening->rows, shared);
}

vi_status vi_compute_random_image(vi_context *cx, const vi_model *model, vi_matrix image) {
  VI_SCRATCH(scratch);
  const vi_matrix unknowns = vi_allocate_matrix(&scratch, model->matrix.cols + model->extra.cols, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_draw_normals(&(vi_random){.family = VI_STREAM_SKETCH}, unknowns.values, unknowns.rows);
  const vi_matrix x = vi_view_rows(unknowns, 0, model->matrix.cols);
  if (model->system)
    VI_TRY(vi_apply_operator(cx, &model->system->operators[VI_DATA_ROWS], x, image));
  else
    vi_gemm(1, model->matrix, x, 0, image);
  if (model->extra.cols > 0)
    vi_gemm(1, model->extra, vi_view_rows(unknowns, x.rows, model->extra.cols), 1, image);
  return VI_OK;
}

static vi_status bind_likelihood(vi_context *cx, const vi_site_fit *fit, vi_noise *noise,
                                 double *typical_sd) {
  VI_SCRATCH(scratch);
  const vi_solution *solution = fit->solution;
  const vi_model *model = solution->model;
  const vi_matrix image = vi_allocate_matrix(&scratch, model->matrix.rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_random_image(cx, model, image));
  const vi_observations observations = {.settings = fit->batch->settings,
                                        .values = fit->observed,
                                        .whitening = solution->whitening,
                                        .row_number = model->row_number,
                                        .first_row = model->first_row,
                                        .random_image = image.values,
                                        .has_nonneg_image = model->has_nonneg_image && fit->is_constrained};
  return vi_get_likelihood(noise->family)
      ->bind_data(cx, solution->pool, &observations, &noise->constants, typical_sd);
}

/* A likelihood without a free scale has its typical sd as a fixed sigma, which sets the units of eta. */
vi_status vi_make_site_model(vi_context *cx, const vi_site_fit *fit, vi_noise_choice family, bool correlated,
                             vi_site_model *model) {
  const vi_settings *settings = fit->batch->settings;
  const vi_solution *solution = fit->solution;
  const vi_likelihood *likelihood = vi_get_likelihood(family);
  *model = fit->shared;
  vi_noise noise = vi_make_noise_model(settings, &fit->hyper, solution->model->prior.penalty.rank,
                                       &model->groups, family, correlated);
  if (likelihood->bind_data) {
    VI_TRY(bind_likelihood(cx, fit, &noise, &model->min_sigma));
    noise.hyper = vi_fix_sigma(&noise.hyper, model->min_sigma);
    model->min_eta = 0;
  }
  if (family == VI_NOISE_GAUSSIAN && !fit->is_constrained && !fit->conjugate->interpolant)
    model->min_sigma *= GAUSSIAN_FLOOR_FRACTION;
  vi_set_noise(model, noise);
  const vi_prior *prior = noise.hyper.prior;
  if (prior)
    model->factors[VI_PRIOR_ROWS] = (vi_factor){.ops = prior->ops->factor, .constants = prior->constants};
  return VI_OK;
}
