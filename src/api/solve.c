/* The public functions that solve a problem. */
#include "api/arrays.h"
#include "api/grid_range.h"
#include "api/kernel_selection.h"
#include "api/setup.h"
#include "base/text.h"
#include "infer/method.h"
#include <math.h>

/* Rejects options that would otherwise be ignored. */
static vi_status check_options(vi_context *cx, const vi_problem *problem) {
  const vi_options *options = &problem->options;
  const vi_method *method = vi_get_method(&options->settings);
  if (options->settings.rule != VI_UNSET &&
      (options->settings.method != VI_TIKHONOV || !isnan(options->settings.eta)))
    return VI_INPUT_ERROR(cx, "--rule is for --method tikhonov, when --eta is not fixed");
  if (!isnan(options->settings.start_eta) && !method->is_iterative)
    return VI_INPUT_ERROR(cx, "--start-eta is for the methods vb, vb-point and map");
  if (!method->bayesian && !(isnan(options->settings.adapt) && isnan(options->settings.lambda_prior.shape) &&
                             isnan(options->settings.tau_prior.shape)))
    return VI_INPUT_ERROR(
        cx, "%s has no hyperpriors, so --lambda-prior, --tau-prior and --adapt do not apply", method->name);
  if (options->settings.method == VI_LSQ && (options->settings.eta > 0 || options->settings.lambda > 0))
    return VI_INPUT_ERROR(cx, "lsq has no weight; for a fixed one use --method tikhonov");
  if (!vi_is_nonlinear(problem) && (options->settings.log_errors || options->param_prior ||
                                    options->predict || options->fix || options->shared))
    return VI_INPUT_ERROR(
        cx, "--fix, --shared, --param-prior, --log-errors and --predict are for nonlinear models");
  if (vi_is_nonlinear(problem) && options->settings.background != 0)
    return VI_INPUT_ERROR(cx, "--background is for linear models; add the constant to the nonlinear model");
  if (options->check && options->settings.method == VI_MCMC)
    return VI_INPUT_ERROR(cx,
                          "--check compares another method with mcmc, so it does not go with --method mcmc");
  if (!(isnan(options->settings.draws) && isnan(options->settings.chains)) && !options->check &&
      options->settings.method != VI_MCMC && options->settings.method != VI_REFINED &&
      !(isnan(options->settings.chains) &&
        (vi_is_structured(problem) || options->settings.engine == VI_ENGINE_KRYLOV)))
    return VI_INPUT_ERROR(cx, "--draws and --chains are for --method mcmc or --check");
  if (options->boundary != VI_UNSET && !problem->psf.values)
    return VI_INPUT_ERROR(cx, "--boundary is for --psf; the prior's own is --ends");
  if (options->settings.trust_sigma && !problem->arrays[VI_SIGMAS].values &&
      !problem->arrays[VI_COVARIANCE].values)
    return VI_INPUT_ERROR(cx, "--trust-sigma needs a sigma column or a covariance");
  return VI_OK;
}

static vi_status prepare_model(vi_context *cx, vi_problem *problem, vi_matrix data,
                               vi_pilot_estimate extent) {
  if (problem->setup && problem->setup->model.matrix.rows == data.rows && extent.size == 0)
    return VI_OK;
  vi_invalidate_cache(problem);
  return vi_create_setup(cx, &problem->cache, problem, data, extent, &problem->setup);
}

static vi_status finish_result(vi_context *cx, void *results, size_t set) {
  return vi_finalise_result(cx, ((vi_result **)results)[set]);
}

static vi_status solve_batch(vi_context *cx, vi_problem *problem, const vi_options *options, vi_matrix data,
                             vi_result **results) {
  VI_TRY(vi_fit_models(cx, problem, data, results));
  VI_TRY(vi_report_progress(cx, "finding error bars", 0));
  VI_TRY(vi_run_parallel_tasks(cx, data.cols, finish_result, results));
  for (size_t set = 0; options->check && set < data.cols; set++)
    VI_TRY(vi_run_mcmc_check(cx, problem, vi_as_column(results[set]->observed, data.rows), results[set]));
  return VI_OK;
}

static vi_status solve_each(vi_context *cx, vi_problem *problem, vi_array array, vi_result **results) {
  VI_SCRATCH(scratch);
  const vi_matrix data = vi_borrow_matrix(&scratch, array);
  vi_pilot_estimate extent;
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(check_options(cx, problem));
  VI_TRY(vi_check_ranks(cx, problem, data.cols));
  VI_TRY(vi_check_entries(cx, data, "the data", true));
  VI_TRY(vi_infer_extent(cx, problem, data.rows, &extent));
  VI_TRY(prepare_model(cx, problem, data, extent));
  return solve_batch(cx, problem, &problem->options, data, results);
}

static void free_results(vi_result **results, size_t count) {
  for (size_t set = 0; set < count; set++) {
    vi_result_free(results[set]);
    results[set] = nullptr;
  }
}

static bool needs_dense_fallback(const vi_problem *problem, vi_status status, vi_result *const *results,
                                 size_t count) {
  bool has_failed = status == VI_ERROR_INPUT && *results;
  for (size_t set = 0; status == VI_OK && set < count; set++)
    has_failed = has_failed || results[set]->solution.needs_dense;
  return has_failed && problem->setup->model.system && problem->setup->model.system->has_fallback;
}

static vi_status solve_with_fallback(vi_context *cx, vi_problem *problem, vi_array data,
                                     vi_result **results) {
  const vi_status first = solve_each(cx, problem, data, results);
  if (!needs_dense_fallback(problem, first, results, data.cols))
    return first;
  free_results(results, data.cols);
  vi_invalidate_cache(problem);
  problem->forces_dense = true;
  const vi_status second = solve_each(cx, problem, data, results);
  problem->forces_dense = false;
  vi_invalidate_cache(problem);
  return second;
}

vi_status vi_solve_each(vi_problem *problem, vi_array data, vi_result **results, vi_error *error) {
  vi_context cx = vi_make_problem_context(problem, error);
  if (!problem->ranks.reduce || data.rows > 0)
    VI_TRY(vi_check_extent(&cx, data, "the array of data"));
  const double size = problem->options.kernel ? 1000 : (double)problem->arrays[VI_MATRIX].cols;
  /* A factorisation synchronises often, so threads help only from about 600 by 300. */
  const double work = vi_is_structured(problem) || problem->options.settings.engine >= VI_ENGINE_FOURIER
                          ? INFINITY
                          : (double)data.rows * size * (size / 30 + 20 * ((double)data.cols - 1));
  /* Chains would magnify the rounding that differs between thread counts, so only they get the threads. */
  VI_USE_THREADS(problem->options.settings.method == VI_MCMC ? 1
                                                             : vi_get_thread_count(&problem->options, work));
  for (size_t set = 0; set < data.cols; set++)
    results[set] = nullptr;
  const vi_status status = solve_with_fallback(&cx, problem, data, results);
  free_results(results, status == VI_OK ? 0 : data.cols);
  return status;
}

vi_status vi_solve(vi_problem *problem, vi_array data, vi_result **result, vi_error *error) {
  vi_context cx = {.error = error};
  *result = nullptr;
  if (data.rows > 1 && data.cols > 1)
    return VI_INPUT_ERROR(
        &cx, "the data must be one row or one column, not %zu by %zu; vi_solve_each takes several sets",
        data.rows, data.cols);
  const vi_array column = {data.values, data.cols, data.rows, data.col_stride, data.row_stride};
  return vi_solve_each(problem, data.cols > 1 ? column : data, result, error);
}
