/* The driver for a nonlinear model d = K(x) + noise. It finds the penalised least-squares estimate, iterates
 * the linearisation to the fixed point
 *
 *   x0 = E[x | d, K linearised at x0],
 *
 * and then corrects that posterior for the remainder of the linearisation. */
#include "base/policy.h"
#include "driver/nonlinear/correction.h"
#include "driver/nonlinear/direct_sampling.h"
#include "driver/nonlinear/identifiability.h"
#include "driver/nonlinear/jumps.h"
#include "driver/nonlinear/matrix_free.h"
#include "driver/nonlinear/start_points.h"
#include "infer/method.h"
#include "model/nonlinear/jacobian_operator.h"

/* The relative error of a model's value, after a few hundred operations. */
static constexpr double RELATIVE_ROUNDING_ERROR = 1e-13;

/* Replaces the data by their logarithms, and the sigmas by relative ones. */
static vi_status apply_log_transform(vi_context *cx, vi_pool *pool, vi_nonlinear_data_set *set,
                                     double *data) {
  const size_t row_count = set->evaluator.rows;
  double *sigmas = set->sigmas ? vi_allocate_doubles(pool, row_count) : nullptr;
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < row_count; i++) {
    if (data[i] <= 0)
      return VI_INPUT_ERROR(cx, "--log-errors needs positive data, but row %zu holds %g",
                            vi_get_row_number(set->model, i), data[i]);
    if (sigmas)
      sigmas[i] = set->sigmas[i] / data[i];
    data[i] = log(data[i]);
  }
  set->sigmas = sigmas;
  return VI_OK;
}

static vi_status prepare_data_set(vi_context *cx, vi_pool *pool, vi_matrix data, vi_nonlinear_data_set *set) {
  const vi_model *model = set->model;
  const vi_matrix copy = vi_clone_matrix(pool, data);
  set->evaluator = (vi_evaluator){.forward = model->nonlinear->forward,
                                  .rows = data.rows,
                                  .is_logarithmic = set->settings->log_errors,
                                  .data = copy.values,
                                  .bounds = &model->bounds,
                                  .evaluation_count = VI_NEW(pool, atomic_size_t, 1)};
  set->sigmas = model->sigmas;
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; model->nonlinear->is_row_undefined && i < copy.rows; i++)
    if (model->nonlinear->is_row_undefined[i])
      copy.values[i] = NAN;
  if (set->evaluator.is_logarithmic)
    VI_TRY(apply_log_transform(cx, pool, set, copy.values));
  VI_TRY(vi_create_whitening(cx, pool, copy, set->sigmas, model->covariance, &set->whitening));
  const vi_matrix whitened = vi_allocate_matrix(pool, set->whitening.rows, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_whiten(&set->whitening, copy, 0, whitened);
  set->rounding_misfit = fmax(vi_square(RELATIVE_ROUNDING_ERROR) * vi_sum_squares(whitened), 1e-290);
  return VI_OK;
}

/* Records an error that names the first row or parameter that is not finite at the starting point. */
static vi_status report_invalid_start(vi_context *cx, const vi_nonlinear_data_set *set,
                                      const vi_tangent *tangent) {
  vi_evaluator evaluator = set->evaluator;
  evaluator.data = nullptr; /* Then a failure in one row does not overwrite the others. */
  const size_t size = tangent->jacobian.cols;
  VI_TRY(vi_evaluate_model(cx, &evaluator, vi_as_column(tangent->x, size),
                           vi_as_column(tangent->value, evaluator.rows)));
  for (size_t i = 0; i < evaluator.rows; i++)
    if (isnan(tangent->value[i]) && !isnan(set->evaluator.data[i]))
      return VI_INPUT_ERROR(cx,
                            "at the start, the model gives no finite%s value for row %zu; start elsewhere",
                            evaluator.is_logarithmic ? " positive" : "", vi_get_row_number(set->model, i));
  size_t j = 0;
  while (j + 1 < size && vi_compute_max_abs(vi_view_columns(tangent->jacobian, j, 1)) < VI_MAX_MODEL_VALUE)
    j++;
  return VI_INPUT_ERROR(cx, "at the start, the model has no finite slope in %s; start elsewhere",
                        set->model->nonlinear->names[j]);
}

static vi_status evaluate_start(vi_context *cx, vi_nonlinear_data_set *set, const vi_tangent *tangent) {
  const size_t size = tangent->jacobian.cols;
  vi_copy_matrix(vi_as_column(set->model->nonlinear->start, size), vi_as_column(tangent->x, size));
  const bool is_point_method = !vi_get_method(set->settings)->sites;
  set->difference_scheme = vi_is_model_cheap(set) || is_point_method ? VI_CENTRAL : VI_ONE_SIDED;
  bool is_finite;
  VI_TRY(vi_update_tangent(cx, set, tangent, &is_finite));
  if (!is_finite)
    return report_invalid_start(cx, set, tangent);
  const bool is_supplied = vi_has_jacobian(&set->evaluator.forward) && !set->model->nonlinear->structure;
  return is_supplied ? vi_verify_jacobian(cx, &set->evaluator, tangent) : VI_OK;
}

/* Outliers can bias least squares, and a robust fit from a distant start can converge to a subset of the
 * data. For a cheap model both are run, and the robust one is taken if its Cauchy likelihood is decisively
 * higher. */
static vi_status find_initial_estimate(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                                       const vi_tangent *tangent, vi_least_squares_result *result,
                                       vi_search_findings *findings) {
  VI_SCRATCH(scratch);
  const bool is_point_method = !vi_get_method(set->settings)->sites;
  const bool is_cheap = vi_is_model_cheap(set);
  const vi_noise_choice family = vi_get_noise_family(set->settings);
  vi_least_squares_options options = {.bounds = &set->model->bounds,
                                      .tolerance = is_cheap ? 1e-3 : 1,
                                      .max_steps =
                                          (size_t)fmin(set->settings->max_iter, is_cheap ? 2000 : 200)};
  if (is_point_method)
    options.tolerance = 1e-14;
  vi_tangent robust_tangent;
  VI_TRY(vi_create_tangent(cx, &scratch, &set->evaluator, &robust_tangent));
  VI_TRY(vi_run_levenberg_marquardt(cx, set, options, tangent, result));
  if (vi_is_parametric(set) && !set->settings->is_trial) /* A trial starts at an earlier fit's estimate. */
    VI_TRY(vi_search_globally(cx, pool, set, options, tangent, result, findings));
  if (is_point_method || !is_cheap || family == VI_NOISE_GAUSSIAN || family == VI_NOISE_SKEW_NORMAL)
    return VI_OK;
  bool is_finite;
  vi_copy_matrix(vi_as_column(vi_get_user_start(set), tangent->jacobian.cols),
                 vi_as_column(robust_tangent.x, tangent->jacobian.cols));
  VI_TRY(vi_update_tangent(cx, set, &robust_tangent, &is_finite));
  if (!is_finite)
    return VI_OK;
  vi_least_squares_result robust_result;
  options.is_robust = true;
  options.tolerance = 0.1;
  VI_TRY(vi_run_levenberg_marquardt(cx, set, options, &robust_tangent, &robust_result));
  if (robust_result.cauchy_log_likelihood > result->cauchy_log_likelihood + VI_DECISIVE_LOG_EVIDENCE) {
    vi_copy_tangent(&robust_tangent, tangent);
    *result = robust_result;
    *findings = (vi_search_findings){.is_robust = true};
  }
  return VI_OK;
}

/* Moves `tangent` towards `mean` by backtracking, until K is finite and the remainder of the linearisation is
 * at most half the change in K, apart from noise. */
static vi_status backtrack_towards_mean(vi_context *cx, const vi_nonlinear_data_set *set,
                                        const vi_linearised_problem *linear, const double *mean,
                                        double step_length, double sigma, const vi_tangent *tangent) {
  VI_SCRATCH(scratch);
  enum { REMAINDER, CHANGE };
  const vi_tangent *origin = &linear->linearisation.tangent;
  const vi_matrix x = vi_as_column(tangent->x, tangent->jacobian.cols);
  const vi_matrix differences = vi_allocate_matrix(&scratch, set->evaluator.rows, 2);
  const vi_matrix whitened = vi_allocate_matrix(&scratch, set->whitening.rows, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (int halving = 0; halving < 20; halving++, step_length /= 2) {
    for (size_t j = 0; j < x.rows; j++)
      tangent->x[j] =
          vi_clip_to_bounds(set->evaluator.bounds, j, origin->x[j] + step_length * (mean[j] - origin->x[j]));
    VI_TRY(vi_evaluate_model(cx, &set->evaluator, x, vi_as_column(tangent->value, differences.rows)));
    for (size_t i = 0; i < differences.rows; i++) {
      VI_AT(differences, i, REMAINDER) = tangent->value[i];
      VI_AT(differences, i, CHANGE) = tangent->value[i] - origin->value[i];
    }
    vi_add_linearised_values(&linear->linearisation, -1, x, vi_view_columns(differences, REMAINDER, 1));
    vi_whiten(&set->whitening, differences, 0, whitened);
    const double squared_remainder = vi_sum_squares(vi_view_columns(whitened, REMAINDER, 1));
    const double squared_change = vi_sum_squares(vi_view_columns(whitened, CHANGE, 1));
    bool is_acceptable = squared_remainder <= squared_change / 4 + sigma * sigma &&
                         isfinite(vi_compute_log_prior_remainder(&linear->linearisation.prior_approximation,
                                                                 tangent->x, nullptr));
    if (is_acceptable)
      VI_TRY(vi_update_jacobian(cx, set, tangent, &is_acceptable));
    if (is_acceptable)
      return VI_OK;
  }
  vi_copy_tangent(origin, tangent);
  return VI_OK;
}

/* Returns the maximum norm of the step from the tangent's point to `mean`, in sds, and stores the step in
 * `previous_step`. The step length is halved if the iteration oscillates, and increased otherwise. */
static double measure_step(const vi_tangent *tangent, const double *mean, const double *sd,
                           double *previous_step, double *step_length) {
  double max_step = 0, inner_product = 0, previous_squared_norm = 0;
  for (size_t j = 0; j < tangent->jacobian.cols; j++) {
    const double step = sd[j] > 0 ? (mean[j] - tangent->x[j]) / fmax(sd[j], 1e-9 * fabs(mean[j])) : 0;
    max_step = fmax(max_step, fabs(step));
    inner_product += step * previous_step[j];
    previous_squared_norm += previous_step[j] * previous_step[j];
    previous_step[j] = step;
  }
  const bool is_oscillating = inner_product < -0.3 * previous_squared_norm;
  *step_length = is_oscillating ? *step_length / 2 : fmin(1, 1.3 * *step_length);
  return max_step;
}

/* Returns the last linearised problem and its solution, whose pool `owner` retains. */
static vi_status iterate_linearisation(vi_context *cx, vi_pool *owner, const vi_nonlinear_data_set *set,
                                       const vi_tangent *tangent, const vi_search_findings *findings,
                                       vi_linearised_problem **linear, vi_solution *solution,
                                       bool *converged) {
  VI_SCRATCH(scratch);
  const size_t size = tangent->jacobian.cols;
  double *mean = vi_allocate_doubles(&scratch, size);
  double *sd = vi_allocate_doubles(&scratch, size);
  double *previous_step = VI_NEW(&scratch, double, size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_settings settings = *set->settings;
  if (settings.method == VI_MCMC)
    settings.method = VI_REFINED;
  settings.finish_seconds = 0;
  /* The refined method is corrected afterwards, so its linearisation point need not be accurate. */
  const bool is_corrected = settings.method == VI_REFINED;
  const double corrected_tolerance = vi_is_model_cheap(set) ? 0.2 : 0.4;
  const double tolerance = is_corrected ? corrected_tolerance : 0.01;
  const int max_iterations =
      is_corrected && !vi_is_model_cheap(set) ? VI_MAX_EXPENSIVE_LINEARISATIONS : VI_MAX_LINEARISATIONS;
  double step_length = 1;
  for (int iteration = 1;; iteration++) {
    VI_SCRATCH(iteration_pool);
    VI_TRY(vi_check_identifiability(cx, set, tangent));
    VI_TRY(vi_linearise(cx, &iteration_pool, set, tangent, linear));
    VI_TRY(vi_solve_linearised(cx, &iteration_pool, *linear, &(*linear)->model, &settings, solution));
    VI_TRY(vi_compute_unknown_moments(cx, solution, mean, sd));
    const bool is_sampled_from_mode =
        is_corrected && !findings->is_robust && vi_can_sample_directly(set) && vi_has_plain_noise(solution);
    /* A provisional fit is Gaussian, so its mean would lead back to the outliers that a robust loss avoided.
     */
    const bool keeps_robust_point = solution->is_provisional && findings->is_robust;
    *converged = !vi_get_method(&settings)->sites || keeps_robust_point || findings->has_jumps ||
                 is_sampled_from_mode ||
                 measure_step(tangent, mean, sd, previous_step, &step_length) < tolerance;
    if (*converged || iteration >= fmin(max_iterations, settings.max_iter)) {
      vi_retain_pool(owner, solution->pool);
      return vi_check_allocation(cx, owner);
    }
    if (iteration == VI_NOISE_SELECTION_LINEARISATIONS)
      vi_fix_noise_model(solution, &settings);
    VI_TRY(backtrack_towards_mean(cx, set, *linear, mean, step_length, solution->fit.sigma, tangent));
  }
}

/* Corrects the evidence for non-Gaussian parameter priors, and for the Jacobian of the log transform. */
static void finalise_solution(const vi_nonlinear_data_set *set, const vi_linearised_problem *linear,
                              vi_solution *solution) {
  solution->forward_solves = atomic_load(set->evaluator.evaluation_count);
  solution->fit.log_evidence += vi_compute_log_prior_remainder(&linear->linearisation.prior_approximation,
                                                               linear->linearisation.tangent.x, nullptr);
  if (!set->evaluator.is_logarithmic)
    return;
  for (size_t i = 0; i < set->evaluator.rows; i++)
    if (!isnan(set->evaluator.data[i]))
      solution->fit.log_evidence -= set->evaluator.data[i];
  solution->log_data = set->evaluator.data;
}

/* A callback that is not thread-safe also keeps the library's own loops around it on one thread. */
static vi_status fit_with_dense_jacobian(const vi_context *outer, vi_pool *owner, vi_nonlinear_data_set *set,
                                         vi_linearised_problem **linear, vi_solution *solution,
                                         bool *converged) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(1);
  const vi_settings *settings = set->settings;
  vi_context local_context = *outer;
  vi_context *cx = &local_context;
  if (!set->evaluator.forward.thread_safe)
    cx->max_threads = 1;
  vi_tangent tangent;
  vi_least_squares_result least_squares;
  vi_search_findings findings = {};
  VI_TRY(vi_create_tangent(cx, &scratch, &set->evaluator, &tangent));
  VI_TRY(evaluate_start(cx, set, &tangent));
  VI_TRY(find_initial_estimate(cx, &scratch, set, &tangent, &least_squares, &findings));
  if (vi_is_parametric(set) && vi_is_model_cheap(set) && vi_get_method(settings)->sites)
    VI_TRY(vi_return_from_plateaus(cx, set, &tangent));
  VI_TRY(vi_replace_jump_columns(cx, set, &tangent, &findings.has_jumps));
  VI_TRY(iterate_linearisation(cx, owner, set, &tangent, &findings, linear, solution, converged));
  if (!vi_get_method(settings)->sites) {
    *converged = least_squares.converged;
    if (!solution->fit.history)
      solution->fit.iterations = least_squares.step_count;
  }
  if (settings->is_trial || solution->is_provisional)
    return VI_OK;
  if (settings->method == VI_REFINED || settings->method == VI_MCMC)
    return vi_correct_linearisation(cx, owner, set, *linear, &findings, solution);
  return vi_report_modes(cx, set, &tangent, &findings, nullptr, solution);
}

vi_status vi_fit_nonlinear_set(vi_context *outer, const vi_model *model, const vi_settings *settings,
                               vi_matrix data, vi_solution *solution) {
  VI_USE_C_LOCALE();
  vi_pool *owner = solution->pool;
  vi_nonlinear_data_set set = {.model = model, .settings = settings};
  vi_linearised_problem *linear;
  bool converged;
  VI_TRY(prepare_data_set(outer, owner, data, &set));
  if (vi_is_matrix_free(&set))
    VI_TRY(vi_fit_matrix_free(outer, owner, &set, &linear, solution, &converged));
  else
    VI_TRY(fit_with_dense_jacobian(outer, owner, &set, &linear, solution, &converged));
  if (!solution->fit.sample && !converged) {
    solution->fit.converged = false;
    vi_append_warning(
        solution->pool, &solution->fit.warnings,
        "not converged: the search for the model's parameters stopped early; start elsewhere, or raise "
        "--max-iter");
  }
  finalise_solution(&set, linear, solution);
  return vi_check_allocation(outer, solution->pool);
}
