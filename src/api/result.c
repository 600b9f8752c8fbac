#include "api/result.h"

#include "api/compact_result.h"
#include "assess/discrepancy.h"
#include "assess/peaks.h"
#include "assess/predictive_checks.h"
#include "assess/pushforward.h"
#include "driver/map_estimate.h"
#include "infer/adaptive/adaptive.h"
#include "infer/method.h"
#include <math.h>
#include <string.h>

static constexpr size_t MAX_CORRELATION_SIZE = 200;

/* Under log-smooth the sds of empty cells fall by many decades, and are no unit for a comparison. */
static constexpr double MIN_RELATIVE_LOG_SMOOTH_SD = 0.1;

vi_status vi_create_result(vi_context *cx, const vi_setup *setup, const vi_options *options,
                           vi_result **result) {
  vi_pool *pool = vi_create_pool(nullptr);
  *result = VI_NEW(pool, vi_result, 1);
  if (!*result) {
    vi_release_pool(pool);
    return vi_check_allocation(cx, nullptr);
  }
  **result = (vi_result){.pool = pool, .solution.pool = pool, .setup = setup, .options = *options};
  (*result)->reports_mode = vi_reports_mode(&setup->model, &options->settings);
  if ((*result)->reports_mode)
    (*result)->options.settings.method = VI_REFINED;
  vi_retain_pool(pool, setup->model.pool);
  return vi_check_allocation(cx, pool);
}

void vi_result_free(vi_result *result) {
  if (result)
    vi_release_pool(result->pool);
}

static vi_status compute_prediction(vi_context *cx, vi_result *result) {
  const vi_nonlinear_model *nonlinear = result->solution.model->nonlinear;
  if (nonlinear->predicted.rows == 0)
    return VI_OK;
  vi_summary *values = VI_NEW(result->pool, vi_summary, 2 * nonlinear->predicted.rows);
  VI_TRY(vi_check_allocation(cx, result->pool));
  result->prediction = nonlinear->prediction;
  result->prediction.values = values;
  result->prediction.observations = values + nonlinear->predicted.rows;
  return vi_push_forward(cx, &result->solution, &result->options.settings, vi_result_mean(result),
                         &nonlinear->predicted, values, values + nonlinear->predicted.rows);
}

/* Only the parameters of a parametric model have one, because a field's would be large and of little use. */
static vi_status compute_parameter_correlation(vi_context *cx, vi_result *result) {
  VI_SCRATCH(scratch);
  const vi_model *model = result->solution.model;
  const size_t size = result->info.unknown_count;
  if (size > MAX_CORRELATION_SIZE || (model->prior.penalty.rank > 0 && !model->nonlinear->priors))
    return VI_OK;
  const vi_matrix matrix = vi_allocate_matrix(result->pool, size, size);
  double *sd = vi_allocate_doubles(&scratch, size);
  VI_TRY(vi_check_allocation(cx, result->pool));
  VI_TRY(vi_check_allocation(cx, &scratch));
  const vi_posterior_view view = vi_get_posterior(&result->solution);
  VI_TRY(view.ops->compute_covariance(cx, &view, matrix));
  for (size_t j = 0; j < size; j++)
    sd[j] = sqrt(VI_AT(matrix, j, j));
  for (size_t j = 0; j < size; j++)
    for (size_t i = 0; i < size; i++)
      VI_AT(matrix, i, j) = i == j ? 1 : VI_AT(matrix, i, j) / (sd[i] * sd[j]);
  result->parameter_correlation = matrix.values;
  return VI_OK;
}

const vi_prediction *vi_result_prediction(const vi_result *result) {
  return result->prediction.values ? &result->prediction : nullptr;
}

size_t vi_result_modes(const vi_result *result, const vi_mode **modes) {
  *modes = result->solution.modes;
  return result->solution.mode_count;
}

vi_status vi_finalise_result(vi_context *cx, vi_result *result) {
  const vi_solution *solution = &result->solution;
  const vi_fit *fit = &solution->fit;
  const vi_posterior_info posterior_info = vi_get_posterior_info(solution);
  result->info = (vi_info){.data_count = solution->model->matrix.rows,
                           .unknown_count = solution->model->matrix.cols,
                           .method = fit->chains ? "mcmc" : vi_get_method(&result->options.settings)->name,
                           .noise = vi_get_noise_name(solution->family),
                           .prior = solution->model->prior.name,
                           .engine = posterior_info.engine,
                           .correlated = solution->correlated,
                           .converged = fit->converged,
                           .iterations = fit->iterations,
                           .dof = fit->dof,
                           .log_evidence = fit->log_evidence,
                           .level = result->options.settings.level,
                           .names = solution->model->nonlinear ? solution->model->nonlinear->names : nullptr,
                           .forward_solves = solution->forward_solves,
                           .pareto_k = solution->pareto_k,
                           .axes = solution->model->grid.axis_count,
                           .extra_count = solution->model->extra.cols,
                           .sd_error = posterior_info.sd_error,
                           .device = vi_get_backend(solution->model->device)->name,
                           .scale_model = vi_get_scale_model_name(solution)};
  memcpy(result->info.shape, solution->model->grid.shape, sizeof result->info.shape);
  const size_t size = result->info.unknown_count;
  double *mean = vi_allocate_doubles(solution->pool, size);
  double *sd = posterior_info.defers_sd ? nullptr : vi_allocate_doubles(solution->pool, size);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  result->vectors[VI_MEAN] = mean;
  result->vectors[VI_SD] = sd;
  VI_TRY(vi_compute_unknown_moments(cx, solution, mean, sd));
  if (result->reports_mode) {
    VI_TRY(vi_compute_map_estimate(cx, solution, mean, sd, mean));
    result->map_estimate = mean;
    result->info.method = "map";
  }
  if (solution->model->nonlinear)
    VI_TRY(compute_prediction(cx, result));
  if (solution->model->nonlinear)
    VI_TRY(compute_parameter_correlation(cx, result));
  if (result->setup->distribution)
    vi_check_grid_edges(&result->solution, mean, result->setup->distribution);
  return vi_check_allocation(cx, solution->pool);
}

const vi_info *vi_result_info(const vi_result *result) { return &result->info; }

const double *vi_result_mean(const vi_result *result) { return result->vectors[VI_MEAN]; }

/* A deferred sd changes only the result's cache. */
const double *vi_result_sd(const vi_result *result) {
  const double *sd = result->vectors[VI_SD];
  if (!sd)
    vi_result_vector((vi_result *)result, VI_SD, &sd, nullptr);
  return sd;
}

static vi_status compute_deferred_sd(vi_context *cx, vi_result *result) {
  if (result->vectors[VI_SD])
    return VI_OK;
  const vi_matrix sd = vi_allocate_matrix(result->pool, result->info.unknown_count, 1);
  VI_TRY(vi_check_allocation(cx, result->pool));
  const vi_posterior_view view = vi_get_posterior(&result->solution);
  if (result->options.no_error_bars)
    vi_fill_matrix(sd, NAN);
  else
    VI_TRY(view.ops->compute_moments(cx, &view, nullptr, sd.values));
  result->vectors[VI_SD] = sd.values;
  return VI_OK;
}

static vi_status compute_map_estimate(vi_context *cx, vi_result *result) {
  VI_SCRATCH(scratch);
  vi_result *full = result;
  VI_TRY(vi_get_full_result(cx, &scratch, &full));
  VI_USE_RESULT_THREADS(full);
  double *mode = vi_allocate_doubles(result->pool, result->info.unknown_count);
  VI_TRY(vi_check_allocation(cx, result->pool));
  VI_TRY(vi_compute_map_estimate(cx, &full->solution, vi_result_mean(full), vi_result_sd(full), mode));
  result->map_estimate = mode;
  return VI_OK;
}

vi_status vi_result_map_estimate(vi_result *result, const double **values, vi_error *error) {
  if (!result->map_estimate)
    VI_TRY(compute_map_estimate(&(vi_context){.error = error}, result));
  *values = result->map_estimate;
  return VI_OK;
}

static vi_status prepare_quantiles(vi_context *cx, vi_result *result) {
  if (result->quantiles)
    return VI_OK;
  vi_quantile_table *quantiles = VI_NEW(result->solution.pool, vi_quantile_table, 1);
  VI_TRY(vi_check_allocation(cx, result->solution.pool));
  vi_init_quantile_table(&result->solution.fit.posterior, result->options.settings.level, quantiles);
  result->quantiles = quantiles;
  return VI_OK;
}

static vi_status compute_intervals(vi_context *cx, vi_result *result, vi_matrix intervals) {
  const vi_posterior_view view = vi_get_posterior(&result->solution);
  VI_TRY(prepare_quantiles(cx, result));
  VI_TRY(compute_deferred_sd(cx, result));
  VI_TRY(view.ops->compute_intervals(cx, &view, result->quantiles, vi_result_sd(result), intervals));
  const double *limits = result->solution.profile_limits;
  for (size_t j = 0; limits && j < intervals.rows; j++) {
    VI_AT(intervals, j, 0) = fmin(VI_AT(intervals, j, 0), limits[j]);
    VI_AT(intervals, j, 1) = fmax(VI_AT(intervals, j, 1), limits[intervals.rows + j]);
  }
  return VI_OK;
}

static void fill_grid_vectors(const vi_grid *grid, vi_matrix positions_and_widths) {
  for (size_t j = 0; j < positions_and_widths.rows; j++) {
    VI_AT(positions_and_widths, j, 0) = vi_get_node_position(grid, j);
    VI_AT(positions_and_widths, j, 1) = vi_get_node_width(grid, j);
  }
}

static vi_status fill_axis_positions(vi_context *cx, vi_result *result, double *first_positions) {
  const vi_grid *axes = result->setup->axes;
  double *second_positions = vi_allocate_doubles(result->pool, result->info.unknown_count);
  VI_TRY(vi_check_allocation(cx, result->pool));
  for (size_t j = 0; j < result->info.unknown_count; j++) {
    first_positions[j] = axes[0].position[j / axes[1].size];
    second_positions[j] = axes[1].position[j % axes[1].size];
  }
  result->second_positions = second_positions;
  return VI_OK;
}

/* Computes the vectors `first_role` and `first_role + 1`, which share their work. */
static vi_status compute_vector_pair(vi_context *cx, vi_result *result, vi_result_role first_role) {
  const vi_solution *solution = &result->solution;
  const size_t size = first_role >= VI_FITTED ? result->info.data_count : result->info.unknown_count;
  const vi_matrix pair = vi_allocate_matrix(solution->pool, size, 2);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  if (first_role == VI_LOWER)
    VI_TRY(compute_intervals(cx, result, pair));
  else if (first_role == VI_FITTED)
    VI_TRY(vi_compute_fitted_moments(cx, solution, pair));
  else if (first_role == VI_PLACES)
    fill_grid_vectors(&solution->model->grid, pair);
  if (first_role == VI_PLACES && result->setup->axes[0].position)
    VI_TRY(fill_axis_positions(cx, result, pair.values));
  result->vectors[first_role] = vi_get_column(pair, 0);
  result->vectors[first_role + 1] = vi_get_column(pair, 1);
  return VI_OK;
}

static vi_status compute_row_report(vi_context *cx, vi_result *result) {
  if (result->vectors[VI_LOO_RESIDUAL])
    return VI_OK;
  VI_TRY(vi_assess_rows(cx, &result->solution, result->image_cache, &result->rows));
  const double gain = result->options.settings.gain;
  const vi_checked_data data = {.values = result->observed,
                                .positions = result->setup->positions,
                                .gain = isnan(gain) ? 1 : gain,
                                .is_rounding_dominated = result->omitted.runs.rounding_step > 0};
  if (data.values)
    VI_TRY(vi_run_predictive_checks(cx, &result->solution, data, &result->verdict));
  result->vectors[VI_LOO_RESIDUAL] = result->rows.loo_residual;
  result->vectors[VI_LATENT_W] = result->rows.latent_w;
  result->vectors[VI_LATENT_Z] = result->rows.latent_z;
  return VI_OK;
}

vi_status vi_result_outliers(vi_result *result, const size_t **rows, size_t *count, vi_error *error) {
  vi_context cx = {.error = error};
  VI_USE_RESULT_THREADS(result);
  VI_TRY(compute_row_report(&cx, result));
  *rows = result->rows.outliers;
  *count = result->rows.outlier_count;
  return VI_OK;
}

vi_status vi_result_vector(vi_result *result, vi_result_role role, const double **values, vi_error *error) {
  vi_context cx = {.error = error};
  VI_USE_RESULT_THREADS(result);
  if ((unsigned)role >= VI_RESULT_VECTORS)
    return VI_INPUT_ERROR(&cx, "there is no result vector %d", (int)role);
  if (role >= VI_LOO_RESIDUAL)
    VI_TRY(compute_row_report(&cx, result));
  else if (role == VI_SD)
    VI_TRY(compute_deferred_sd(&cx, result));
  else if (!result->vectors[role])
    VI_TRY(compute_vector_pair(&cx, result, role - role % 2));
  *values = result->vectors[role];
  return VI_OK;
}

/* The positions are grid coordinates (logarithms on a log grid), in which a density is interpolated. */
static vi_status get_marginal_table(vi_context *cx, vi_result *result, vi_marginal_table *table) {
  VI_TRY(compute_deferred_sd(cx, result));
  *table = (vi_marginal_table){.count = result->info.unknown_count,
                               .position = result->solution.model->grid.coordinate,
                               .mean = vi_result_mean(result),
                               .sd = vi_result_sd(result)};
  if (result->solution.model->prior_choice == VI_PRIOR_LOG_SMOOTH)
    table->min_sd = MIN_RELATIVE_LOG_SMOOTH_SD * vi_compute_max_abs(vi_as_column(table->sd, table->count));
  if (!table->position)
    VI_TRY(vi_result_vector(result, VI_PLACES, &table->position, cx->error));
  VI_TRY(vi_result_vector(result, VI_LOWER, &table->lower, cx->error));
  return vi_result_vector(result, VI_UPPER, &table->upper, cx->error);
}

vi_status vi_compare_results(vi_context *cx, vi_result *reference, vi_result *other, vi_gaps *gaps) {
  vi_marginal_table reference_table, other_table;
  VI_TRY(get_marginal_table(cx, reference, &reference_table));
  VI_TRY(get_marginal_table(cx, other, &other_table));
  *gaps = vi_measure_discrepancy(reference_table, other_table);
  return VI_OK;
}

vi_status vi_result_hypers(vi_result *result, const vi_summary **list, size_t *count, vi_error *error) {
  vi_context cx = {.error = error};
  vi_fit *fit = &result->solution.fit;
  if (fit->summarise_hyperparameters && !result->has_hyperparameter_summaries)
    VI_TRY(fit->summarise_hyperparameters(&cx, fit, result->options.settings.level));
  result->has_hyperparameter_summaries = true;
  *list = fit->hypers;
  *count = fit->hyper_count;
  return VI_OK;
}

static vi_status summarise_formulas(vi_context *cx, vi_result *result, vi_summary *derived) {
  vi_solution *solution = &result->solution;
  const vi_nonlinear_model *nonlinear = solution->model->nonlinear;
  for (size_t k = 0; k < nonlinear->derived.rows; k++)
    derived[k].name = nonlinear->derived_names[k];
  VI_TRY(vi_push_forward(cx, solution, &result->options.settings, vi_result_mean(result), &nonlinear->derived,
                         derived, nullptr));
  for (size_t k = 0; k < nonlinear->derived.rows; k++)
    if (isnan(derived[k].mean))
      vi_append_warning(solution->pool, &solution->fit.warnings,
                        "%s is not a finite number in all of the posterior", derived[k].name);
  return vi_check_allocation(cx, solution->pool);
}

/* The list holds the setup's quantities, the formulas and the offsets of skewed noise, in that order. */
static vi_status compute_derived(vi_context *cx, vi_result *result) {
  const vi_nonlinear_model *nonlinear = result->solution.model->nonlinear;
  const size_t sum_count = result->setup->quantities.count;
  const size_t formula_count = nonlinear ? nonlinear->derived.rows : 0;
  const size_t offset_count =
      nonlinear && !result->solution.model->system && vi_get_likelihood(result->solution.family)->is_skewed
          ? 2
          : 0;
  const size_t count = sum_count + formula_count + offset_count;
  vi_summary *derived = VI_NEW(result->solution.pool, vi_summary, count);
  VI_TRY(vi_check_allocation(cx, result->solution.pool));
  if (sum_count > 0)
    VI_TRY(prepare_quantiles(cx, result));
  VI_TRY(vi_summarise_declared_quantities(cx, result, derived));
  if (formula_count > 0)
    VI_TRY(summarise_formulas(cx, result, derived + sum_count));
  if (offset_count > 0)
    VI_TRY(vi_summarise_noise_offsets(cx, &result->solution, &result->options.settings,
                                      derived + sum_count + formula_count));
  result->derived = derived;
  result->derived_count = count;
  return nonlinear ? VI_OK : vi_append_linear_summaries(cx, result);
}

vi_status vi_result_derived(vi_result *result, const vi_summary **list, size_t *count, vi_error *error) {
  vi_context cx = {.error = error};
  VI_USE_RESULT_THREADS(result);
  if (!result->derived)
    VI_TRY(compute_derived(&cx, result));
  *list = result->derived;
  *count = result->derived_count;
  return VI_OK;
}

vi_status vi_result_summary(vi_result *result, const char *name, vi_summary *summary, vi_error *error) {
  vi_context cx = {.error = error};
  for (int is_derived = 0; is_derived <= 1; is_derived++) {
    const vi_summary *list;
    size_t count;
    VI_TRY(is_derived ? vi_result_derived(result, &list, &count, error)
                      : vi_result_hypers(result, &list, &count, error));
    for (size_t k = 0; k < count; k++)
      if (strcmp(list[k].name, name) == 0) {
        *summary = list[k];
        return VI_OK;
      }
  }
  return VI_INPUT_ERROR(&cx, "the result has no hyperparameter or derived quantity '%s'", name);
}

vi_status vi_result_verdict(vi_result *result, const vi_verdict **verdict, vi_error *error) {
  const size_t *outliers;
  const vi_summary *derived;
  size_t count;
  VI_TRY(vi_result_outliers(result, &outliers, &count, error));
  VI_TRY(vi_result_derived(result, &derived, &count, error));
  vi_update_verdict(&result->solution, &result->options.settings, result->has_missing_rows, &result->verdict);
  *verdict = &result->verdict;
  return VI_OK;
}

static const char *get_message(const vi_warning_list *messages, size_t index) {
  return index < messages->count ? messages->items[index] : nullptr;
}

const char *vi_result_warning(const vi_result *result, size_t index) {
  return get_message(&result->solution.fit.warnings, index);
}

const char *vi_result_reason(const vi_result *result, size_t index) {
  return get_message(&result->solution.reasons, index);
}

size_t vi_result_profile(const vi_result *result, const vi_profile_point **points) {
  *points = result->solution.fit.profile;
  return result->solution.fit.profile_count;
}

size_t vi_result_history(const vi_result *result, const vi_sweep **sweeps) {
  *sweeps = result->solution.fit.history;
  return *sweeps ? result->solution.fit.iterations : 0;
}

static vi_status compute_covariance(vi_result *result, size_t size, double *covariance, vi_error *error) {
  vi_context cx = {.error = error};
  VI_SCRATCH(scratch);
  VI_TRY(vi_get_full_result(&cx, &scratch, &result));
  VI_USE_RESULT_THREADS(result);
  const vi_posterior_view view = vi_get_posterior(&result->solution);
  return view.ops->compute_covariance(&cx, &view, vi_as_matrix(covariance, size, size));
}

vi_status vi_result_covariance(vi_result *result, double *covariance, vi_error *error) {
  return compute_covariance(result, result->info.unknown_count, covariance, error);
}

vi_status vi_result_full_covariance(vi_result *result, double *covariance, vi_error *error) {
  return compute_covariance(result, result->info.unknown_count + result->info.extra_count, covariance, error);
}

vi_status vi_result_resolution(vi_result *result, double *resolution, vi_error *error) {
  vi_context cx = {.error = error};
  VI_SCRATCH(scratch);
  VI_TRY(vi_get_full_result(&cx, &scratch, &result));
  VI_USE_RESULT_THREADS(result);
  const size_t size = result->info.unknown_count;
  const vi_matrix row_major = vi_view_transpose(vi_as_matrix(resolution, size, size));
  if (result->solution.compression)
    return vi_compute_adaptive_resolution(&cx, result->solution.compression, row_major);
  const vi_posterior_view view = vi_get_posterior(&result->solution);
  return view.ops->compute_resolution(&cx, view.posterior, row_major);
}

vi_status vi_result_draws(vi_result *result, size_t count, unsigned long long seed, double *draws,
                          vi_error *error) {
  vi_context cx = {.error = error};
  VI_SCRATCH(scratch);
  VI_TRY(vi_get_full_result(&cx, &scratch, &result));
  VI_USE_THREADS(vi_get_thread_count(&result->options, 1e3 * (double)(count * result->info.unknown_count)));
  const vi_posterior_view view = vi_get_posterior(&result->solution);
  /* The caller's row-major array, with a draw in each row, is column-major with a draw in each column. */
  return view.ops->draw(&cx, &view, seed, vi_as_matrix(draws, result->info.unknown_count, count));
}
