/* The variants are a constant background, a longer grid, and negative values. Bounded least squares screens
 * each, so that data that do not need it cost little more than one fit. */
#include "api/kernel_selection.h"

#include "api/fit_results.h"
#include "api/grid_range.h"
#include "api/two_axes.h"
#include "base/policy.h"

/* The cost of the screen for a background is cubic in the number of unknowns. */
static constexpr size_t MAX_SCREENED_SIZE = 400;

static constexpr double GRID_EXTENSION_FACTOR = 1.5;

typedef struct {
  vi_kernel_model *models; /* of each data set */
  vi_result **results;     /* nullptr for a set that is not fitted yet */
} selection_batch;

static bool has_default_grid(const vi_problem *problem) {
  return !problem->options.grid && !problem->arrays[VI_GRID].values;
}

/* Replaces `*result` by `*candidate` if that has the higher evidence, which includes `log_prior`.
 * `description` names the candidate. */
static vi_status select_result(vi_context *cx, const char *description, double log_prior,
                               vi_result **candidate, vi_result **result) {
  const double log_odds =
      (*candidate)->solution.fit.log_evidence + log_prior - (*result)->solution.fit.log_evidence;
  if (log_odds > 0)
    vi_swap_results(candidate, result);
  vi_solution *solution = &(*result)->solution;
  vi_append_warning(solution->pool, &solution->reasons, "%s is %s: its log odds are %.1f", description,
                    log_odds > 0 ? "included" : "left out", log_odds);
  return vi_check_allocation(cx, solution->pool);
}

/* Compares a fit that has a constant with one that has neither it nor the columns that resemble it. */
static vi_status screen_background(vi_context *cx, const vi_kernel_model *model, const vi_solution *solution,
                                   bool *is_suspected) {
  VI_SCRATCH(scratch);
  const vi_matrix ones = vi_allocate_matrix(&scratch, model->data.rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_fill_matrix(ones, 1);
  vi_bounded_pilot pilot;
  double misfit, restricted_misfit;
  VI_TRY(vi_create_bounded_pilot(cx, &scratch, model, solution->model, ones.values, &pilot));
  VI_TRY(vi_solve_bounded_pilot(cx, &pilot, &misfit));
  const vi_matrix triangle = pilot.problem.triangle;
  const size_t last = triangle.cols - 2;
  const double *constant = vi_get_column(triangle, last);
  const double limit = vi_square(VI_MAX_BACKGROUND_COSINE) * vi_dot(constant, constant, triangle.rows);
  pilot.lower[last] = pilot.upper[last] = 0;
  for (size_t j = 0; j < solution->model->matrix.cols; j++) {
    const double *column = vi_get_column(triangle, j);
    if (vi_square(vi_dot(column, constant, triangle.rows)) > limit * vi_dot(column, column, triangle.rows))
      pilot.upper[j] = 0;
  }
  VI_TRY(vi_solve_bounded_pilot(cx, &pilot, &restricted_misfit));
  *is_suspected = vi_compute_misfit_gain(&pilot, restricted_misfit, misfit) > VI_MIN_BACKGROUND_GAIN;
  return VI_OK;
}

/* The background is the first extra column. `log_prior` is that of `*result`, and is updated with it. */
static vi_status try_background(vi_context *cx, vi_kernel_model model, vi_result **result,
                                double *log_prior) {
  VI_SCOPED_RESULT(candidate);
  model.estimate.has_background = true;
  VI_TRY(vi_fit_linearised_kernel(cx, model, &candidate));
  double background;
  VI_TRY(
      vi_compute_coefficient_mean(cx, &candidate->solution, candidate->setup->model.grid.size, &background));
  const double background_log_prior = vi_compute_background_log_prior(model.data, background);
  const vi_result *original = *result;
  VI_TRY(select_result(cx, "a constant background", background_log_prior, &candidate, result));
  *log_prior = *result == original ? 0 : background_log_prior;
  return VI_OK;
}

static vi_status try_longer_grid(vi_context *cx, vi_kernel_model model, double current_log_prior,
                                 vi_result **result) {
  VI_SCOPED_RESULT(candidate);
  const vi_grid *grid = &(*result)->setup->model.grid;
  model.estimate.first = grid->position[0];
  model.estimate.last = GRID_EXTENSION_FACTOR * grid->position[grid->size - 1];
  model.estimate.size = (size_t)(GRID_EXTENSION_FACTOR * (double)grid->size);
  VI_TRY(vi_fit_linearised_kernel(cx, model, &candidate));
  return select_result(cx, "an object beyond the data's range", -VI_DECISIVE_LOG_EVIDENCE - current_log_prior,
                       &candidate, result);
}

static vi_status select_background(vi_context *cx, const vi_kernel_model *model, vi_result **result) {
  const vi_kernel *kernel = model->spec.kernel;
  const vi_solution *solution = &(*result)->solution;
  bool is_suspected = false;
  if (kernel->test_truncation)
    VI_TRY(kernel->test_truncation(cx, (*result)->setup->spec,
                                   vi_scan_coordinates((*result)->setup->positions, model->data.rows),
                                   model->data.values, &is_suspected));
  else if (solution->model->bounds.low && solution->model->matrix.cols <= MAX_SCREENED_SIZE)
    VI_TRY(screen_background(cx, model, solution, &is_suspected));
  if (!is_suspected || solution->noise_free)
    return VI_OK;
  double log_prior;
  VI_TRY(try_background(cx, *model, result, &log_prior));
  return kernel->test_truncation && has_default_grid(&model->problem)
             ? try_longer_grid(cx, *model, log_prior, result)
             : VI_OK;
}

/* The screen compares the least misfit of any non-negative x with the noise of a signed fit. */
static vi_status select_sign(vi_context *cx, vi_kernel_model model, vi_result **result) {
  VI_SCRATCH(scratch);
  VI_SCOPED_RESULT(candidate);
  vi_bounded_pilot pilot;
  double misfit;
  VI_TRY(vi_create_bounded_pilot(cx, &scratch, &model, &(*result)->setup->model, nullptr, &pilot));
  VI_TRY(vi_solve_bounded_pilot(cx, &pilot, &misfit));
  model.problem.options.no_nonneg = true;
  model.estimate = (vi_pilot_estimate){};
  const vi_kernel_model conjugate = vi_make_conjugate_variant(model);
  VI_TRY(vi_fit_kernel_model(cx, &conjugate, &candidate));
  const double signed_misfit = pilot.row_count * vi_square(candidate->solution.fit.sigma);
  const double log_odds =
      candidate->solution.fit.log_evidence + VI_SIGNED_LOG_PRIOR - (*result)->solution.fit.log_evidence;
  if (!(vi_compute_misfit_gain(&pilot, misfit, signed_misfit) > VI_MIN_SIGNED_GAIN && log_odds > 0))
    return VI_OK;
  double series_resistance;
  VI_TRY(vi_compute_coefficient_mean(cx, &candidate->solution, candidate->setup->model.grid.size,
                                     &series_resistance));
  if (series_resistance < 0)
    return VI_OK;
  VI_TRY(vi_fit_kernel_model(cx, &model, result));
  vi_solution *solution = &(*result)->solution;
  vi_append_warning(solution->pool, &solution->reasons,
                    "negative peaks are allowed, as with --no-nonneg: their log odds are %.1f", log_odds);
  return vi_check_allocation(cx, solution->pool);
}

/* A default grid's tail points are for the flank of a peak that the data resolve. A separate peak there is
 * confounded with the extra columns, so the model is then fitted on the grid without them. */
static vi_status remove_unresolved_peak(vi_context *cx, vi_kernel_model model, vi_result **result) {
  VI_SCRATCH(scratch);
  const vi_grid *grid = &(*result)->setup->model.grid;
  const size_t tail_count = model.spec.kernel->tail_point_count;
  double first, last;
  size_t size;
  VI_TRY(model.spec.kernel->choose_default_grid(
      cx, &model.spec, vi_scan_coordinates((*result)->setup->positions, model.data.rows), &first, &last,
      &size));
  if (grid->size != size + tail_count)
    return VI_OK;
  double *mean = vi_allocate_doubles(&scratch, grid->size), *sd = vi_allocate_doubles(&scratch, grid->size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_unknown_moments(cx, &(*result)->solution, mean, sd));
  const double tail_area = vi_dot(grid->width, mean, tail_count);
  const double adjacent_area = vi_dot(grid->width + tail_count, mean + tail_count, tail_count);
  if (tail_area < adjacent_area ||
      tail_area < VI_MIN_UNRESOLVED_FRACTION * vi_dot(grid->width, mean, grid->size))
    return VI_OK;
  VI_TRY(vi_fit_kernel_model(cx, &model, result));
  vi_solution *solution = &(*result)->solution;
  vi_append_warning(solution->pool, &solution->reasons,
                    "the grid starts at %g: a wider one has a peak below that, which the data do not resolve",
                    first);
  return vi_check_allocation(cx, solution->pool);
}

/* Takes the alternative of the lowest misfit, if it is decisively better than the spec. */
static vi_status select_alternative(vi_context *cx, vi_data_coordinates points, vi_kernel_model *model) {
  vi_kernel_spec specs[1 + VI_MAX_KERNEL_ALTERNATIVES];
  for (size_t k = 0; k < VI_COUNT(specs); k++)
    specs[k] = model->spec;
  const size_t count = model->spec.kernel->list_alternatives(points, model->data.values, specs + 1);
  vi_kernel_model trial = *model;
  double min_misfit = INFINITY;
  for (size_t k = 0; count > 0 && k <= count; k++) {
    VI_SCRATCH(scratch);
    const vi_setup *setup;
    vi_bounded_pilot pilot;
    double misfit;
    trial.spec = specs[k];
    VI_TRY(vi_create_kernel_setup(cx, &scratch, &trial, &setup));
    VI_TRY(vi_create_bounded_pilot(cx, &scratch, &trial, &setup->model, nullptr, &pilot));
    VI_TRY(vi_solve_bounded_pilot(cx, &pilot, &misfit));
    if (k == 0)
      misfit *= exp(-2 * VI_DECISIVE_LOG_EVIDENCE / pilot.row_count);
    if (misfit < min_misfit)
      model->spec = specs[k];
    min_misfit = fmin(min_misfit, misfit);
  }
  return VI_OK;
}

static vi_status fit_own_model(vi_context *cx, vi_kernel_model *model, vi_result **result) {
  if (model->spec.formula)
    return vi_integrate_formula_parameters(cx, *model, result);
  if (model->spec.kernel->compute_min_extent)
    return vi_fit_with_inferred_extent(cx, *model, result);
  VI_TRY(vi_fit_linearised_kernel(cx, *model, result));
  vi_solution *solution = &(*result)->solution;
  if (model->spec.null_time > 0)
    vi_append_warning(solution->pool, &solution->reasons,
                      "the data are magnitudes: the sign of the signal changes near t = %g",
                      model->spec.null_time);
  return vi_check_allocation(cx, solution->pool);
}

static vi_status select_variant(vi_context *cx, vi_kernel_model *model, vi_result **result) {
  const vi_kernel *kernel = model->spec.kernel;
  if (!*result)
    VI_TRY(fit_own_model(cx, model, result));
  if (vi_selects_background(model) && !kernel->compute_min_extent)
    VI_TRY(select_background(cx, model, result));
  if (kernel->tail_point_count > 0 && has_default_grid(&model->problem))
    VI_TRY(remove_unresolved_peak(cx, *model, result));
  if (kernel->may_have_negative_peaks && vi_selects_sign(model))
    VI_TRY(select_sign(cx, *model, result));
  return VI_OK;
}

static vi_status run_selection_task(vi_context *cx, void *state, size_t set) {
  const selection_batch *batch = state;
  return select_variant(cx, &batch->models[set], &batch->results[set]);
}

/* `needs_own_setup` is set if the model differs from the problem's. */
static vi_status create_model(vi_context *cx, vi_pool *pool, const vi_problem *problem, vi_matrix data,
                              vi_kernel_model *model, bool *needs_own_setup) {
  const vi_setup *setup = problem->setup;
  const vi_kernel *kernel = setup->kernel;
  const vi_data_coordinates points = vi_scan_coordinates(setup->positions, data.rows);
  *model = (vi_kernel_model){.problem = *problem, .data = vi_clone_matrix(pool, data), .spec = *setup->spec};
  model->problem.setup = nullptr;
  VI_TRY(vi_check_allocation(cx, pool));
  if (kernel->initialise)
    VI_TRY(kernel->initialise(cx, points, model->data.values, &model->spec));
  if (kernel->list_alternatives)
    VI_TRY(select_alternative(cx, points, model));
  const bool infers_extent =
      kernel->compute_min_extent &&
      (has_default_grid(problem) || vi_selects_background(model) || vi_selects_sign(model));
  if (infers_extent || model->spec.parameters[0].name || kernel->rescale)
    *needs_own_setup = true;
  return VI_OK;
}

static vi_status fit_shared_model(vi_context *cx, vi_problem *problem, vi_matrix data, vi_result **results) {
  for (size_t set = 0; set < data.cols; set++)
    VI_TRY(vi_create_result(cx, problem->setup, &problem->options, &results[set]));
  return vi_fit_results(cx, problem, data, results);
}

vi_status vi_fit_models(vi_context *cx, vi_problem *problem, vi_matrix data, vi_result **results) {
  VI_SCRATCH(scratch);
  if (!problem->setup->kernel)
    return fit_shared_model(cx, problem, data, results);
  for (size_t set = 0; problem->setup->factors && set < data.cols; set++)
    VI_TRY(vi_fit_two_axes(cx, problem, vi_view_columns(data, set, 1), &results[set]));
  if (problem->setup->factors)
    return VI_OK;
  selection_batch batch = {.models = VI_NEW(&scratch, vi_kernel_model, data.cols), .results = results};
  VI_TRY(vi_check_allocation(cx, &scratch));
  bool needs_own_setup = false;
  for (size_t set = 0; set < data.cols; set++)
    VI_TRY(create_model(cx, &scratch, problem, vi_view_columns(data, set, 1), &batch.models[set],
                        &needs_own_setup));
  if (!needs_own_setup)
    VI_TRY(fit_shared_model(cx, problem, data, results));
  return vi_run_parallel_tasks(cx, data.cols, run_selection_task, &batch);
}
