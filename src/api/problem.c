#include "api/problem.h"

#include "api/arrays.h"
#include "base/blas_buffers.h"
#include "driver/field_prior.h"
#include "infer/method.h"
#include <math.h>
#include <omp.h>
#include <stdio.h>

vi_problem *vi_problem_create() {
  vi_pool *pool = vi_create_pool(nullptr);
  vi_problem *problem = VI_NEW(pool, vi_problem, 1);
  vi_rate_limiter *pacer = VI_NEW(pool, vi_rate_limiter, 1);
  if (!problem || !pacer || !vi_prepare_blas()) {
    vi_release_pool(pool);
    return nullptr;
  }
  problem->pool = pool;
  problem->rate_limiter = pacer;
  problem->options = vi_default_options;
  return problem;
}

void vi_invalidate_cache(vi_problem *problem) {
  vi_clear_workspace(&problem->workspace);
  vi_clear_pool(&problem->cache);
  problem->setup = nullptr;
}

void vi_problem_free(vi_problem *problem) {
  if (!problem)
    return;
  vi_invalidate_cache(problem);
  vi_release_pool(problem->pool);
}

void vi_release_threads() { omp_pause_resource_all(omp_pause_soft); }

size_t vi_get_thread_count(const vi_options *options, double work) {
  return work < 1e6 ? 1 : isnan(options->threads) ? 0 : (size_t)options->threads;
}

vi_status vi_set(vi_problem *problem, const char *name, const char *value, vi_error *error) {
  vi_context cx = {.error = error};
  const bool was_unpenalised = vi_is_unpenalised(&problem->options.settings);
  const bool was_bayesian = vi_get_method(&problem->options.settings)->bayesian;
  const bool had_field_obstacle = vi_find_field_obstacle(&problem->options.settings);
  bool invalidates_model;
  VI_TRY(vi_set_option(&cx, problem->pool, &problem->options, name, value, &invalidates_model));
  for (size_t k = problem->options.penalties.count; k < VI_MAX_PENALTIES; k++)
    problem->penalty_matrices[k] = (vi_penalty_matrix){};
  const bool unpenalised = vi_is_unpenalised(&problem->options.settings);
  const bool engine_may_change = vi_is_structured(problem) ||
                                 problem->options.settings.engine >= VI_ENGINE_FOURIER ||
                                 (problem->setup && problem->setup->model.system);
  if (invalidates_model || engine_may_change || unpenalised != was_unpenalised ||
      had_field_obstacle != (vi_find_field_obstacle(&problem->options.settings) != nullptr) ||
      problem->options.param_prior ||
      (unpenalised && was_bayesian != vi_get_method(&problem->options.settings)->bayesian))
    vi_invalidate_cache(problem);
  return VI_OK;
}

vi_status vi_set_number(vi_problem *problem, const char *name, double value, vi_error *error) {
  VI_USE_C_LOCALE();
  char text[32];
  snprintf(text, sizeof text, "%.17g", value);
  return vi_set(problem, name, text, error);
}

vi_status vi_set_array(vi_problem *problem, vi_array_role role, vi_array array, vi_error *error) {
  vi_context cx = {.error = error};
  if ((unsigned)role >= VI_ARRAY_ROLES)
    return VI_INPUT_ERROR(&cx, "there is no array role %d", (int)role);
  if (array.values && (!problem->ranks.reduce || array.rows > 0))
    VI_TRY(vi_check_extent(&cx, array, "the array"));
  if (role == VI_VARIABLES && array.values && array.cols != problem->variable_count)
    return VI_INPUT_ERROR(&cx, "the variables need names, which vi_set_variables takes");
  problem->arrays[role] = array;
  problem->source = (vi_row_source){};
  vi_invalidate_cache(problem);
  return VI_OK;
}

vi_status vi_set_variables(vi_problem *problem, const char *const *names, vi_array columns, vi_error *error) {
  vi_context cx = {.error = error};
  const char **copies = VI_NEW(problem->pool, const char *, columns.values ? columns.cols : 0);
  for (size_t v = 0; copies && columns.values && v < columns.cols; v++)
    copies[v] = vi_format_string(problem->pool, "%s", names[v]);
  VI_TRY(vi_check_allocation(&cx, problem->pool));
  problem->variable_names = copies;
  problem->variable_count = columns.values ? columns.cols : 0;
  return vi_set_array(problem, VI_VARIABLES, columns, error);
}

void vi_set_forward(vi_problem *problem, vi_forward forward) {
  problem->forward = forward;
  vi_invalidate_cache(problem);
}
