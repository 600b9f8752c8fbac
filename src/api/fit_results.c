#include "api/fit_results.h"

#include "api/kernel_model.h"
#include "driver/noise_rule.h"

/* Rounding errors are bounded and depend on the signal. Automatic selection would read them as skewed,
 * correlated or heteroscedastic noise. */
static vi_settings choose_settings(const vi_result *result) {
  vi_settings settings = result->options.settings;
  if (result->omitted.runs.rounding_step > 0)
    vi_choose_family(&settings, result->omitted.runs.has_spikes ? VI_NOISE_T : VI_NOISE_GAUSSIAN);
  return settings;
}

/* A batch shares its settings, so with a rounded set each is fitted alone. */
static vi_status fit_solutions(vi_context *cx, vi_problem *problem, vi_matrix data,
                               vi_result *const *results) {
  VI_SCRATCH(scratch);
  const vi_model *model = &problem->setup->model;
  vi_solution **solutions = VI_NEW(&scratch, vi_solution *, data.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  bool has_rounded_set = false;
  for (size_t set = 0; set < data.cols; set++) {
    solutions[set] = &results[set]->solution;
    has_rounded_set = has_rounded_set || results[set]->omitted.runs.rounding_step > 0;
  }
  if (!has_rounded_set)
    return vi_fit_data_sets(cx, &problem->workspace, model, &results[0]->options.settings, data, solutions);
  for (size_t set = 0; set < data.cols; set++) {
    const vi_settings settings = choose_settings(results[set]);
    const vi_status status = vi_fit_data_sets(cx, &problem->workspace, model, &settings,
                                              vi_view_columns(data, set, 1), &solutions[set]);
    VI_TRY(data.cols > 1 ? vi_prefix_error(cx, status, "data set %zu", set + 1) : status);
  }
  return VI_OK;
}

vi_status vi_fit_results(vi_context *cx, vi_problem *problem, vi_matrix data, vi_result *const *results) {
  VI_SCRATCH(scratch);
  vi_pool *shared = vi_create_pool(&scratch);
  vi_omitted_rows *omitted = VI_NEW(&scratch, vi_omitted_rows, data.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const vi_matrix observed = vi_clone_matrix(shared, data);
  vi_basis_image_cache *image_cache = VI_NEW(shared, vi_basis_image_cache, 1);
  VI_TRY(vi_check_allocation(cx, shared));
  image_cache->pool = shared;
  VI_TRY(vi_omit_rows(cx, problem, observed, omitted));
  for (size_t set = 0; set < data.cols; set++) {
    vi_retain_pool(results[set]->pool, shared);
    VI_TRY(vi_check_allocation(cx, results[set]->pool));
    results[set]->observed = vi_get_column(observed, set);
    results[set]->image_cache = data.cols > 1 ? image_cache : nullptr;
    results[set]->omitted = omitted[set];
  }
  vi_matrix shifted = observed;
  VI_TRY(vi_subtract_data_offset(cx, &scratch, &problem->setup->model, &shifted));
  VI_TRY(fit_solutions(cx, problem, shifted, results));
  for (size_t set = 0; set < data.cols; set++) {
    vi_result *result = results[set];
    if (result->solution.correlated && result->options.settings.correlation != VI_CORRELATION_AR1)
      vi_warn_of_selected_correlation(&result->solution);
    VI_TRY(vi_report_omitted_rows(cx, vi_view_columns(data, set, 1), result->observed, &result->omitted,
                                  &result->solution, &result->has_missing_rows));
  }
  return VI_OK;
}
