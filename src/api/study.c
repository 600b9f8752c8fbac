#include "api/study.h"

#include "api/arrays.h"
#include "api/compact_result.h"
#include "assess/pointwise.h"
#include "stats/psis.h"

vi_status vi_run_study(const vi_problem *problem, vi_array data,
                       vi_status (*populate)(vi_context *cx, vi_study_builder *builder,
                                             const void *arguments),
                       const void *arguments, vi_study **study, vi_error *error) {
  VI_USE_C_LOCALE();
  vi_error local_error; /* A study reads its variants' error messages, even if `error` is nullptr. */
  vi_context cx = vi_make_problem_context(problem, error ? error : &local_error);
  vi_pool *pool = vi_create_pool(nullptr);
  vi_study_builder builder = {.study = VI_NEW(pool, vi_study, 1), .problem = *problem, .data = data};
  builder.problem.cache = (vi_pool){};
  builder.problem.workspace = (vi_workspace){};
  builder.problem.setup = nullptr;
  vi_status status = vi_check_allocation(&cx, pool);
  if (status == VI_OK) {
    builder.study->pool = pool;
    status = populate(&cx, &builder, arguments);
  }
  vi_invalidate_cache(&builder.problem);
  if (status == VI_OK)
    status = vi_check_allocation(&cx, pool);
  if (status != VI_OK) {
    *study = nullptr;
    vi_release_pool(pool);
    return status;
  }
  *study = builder.study;
  (*study)->info.warnings = (*study)->warnings.items;
  (*study)->info.warning_count = (*study)->warnings.count;
  return VI_OK;
}

vi_status vi_add_study_variant(vi_context *cx, vi_study_builder *builder, const char *label) {
  vi_study *study = builder->study;
  vi_variant *variants =
      vi_reserve_capacity(study->pool, study->variants, study->info.count + 1, sizeof *variants);
  VI_TRY(vi_check_allocation(cx, study->pool));
  study->variants = variants;
  study->info.variants = variants;
  vi_result *result;
  VI_TRY(vi_solve(&builder->problem, builder->data, &result, cx->error));
  vi_adopt_pool(study->pool, result->pool);
  VI_TRY(vi_check_allocation(cx, study->pool));
  variants[study->info.count++] =
      (vi_variant){.label = label, .result = result, .evidence_gap = NAN, .derived_gap = NAN};
  return VI_OK;
}

const vi_study_info *vi_study_findings(const vi_study *study) { return &study->info; }

void vi_study_free(vi_study *study) {
  if (study)
    vi_release_pool(study->pool);
}

vi_status vi_result_scores(vi_result *result, const vi_datum_score **scores, vi_error *error) {
  vi_context cx = {.error = error};
  VI_TRY(vi_get_full_result(&cx, result->pool, &result));
  VI_USE_THREADS(vi_get_thread_count(&result->options, INFINITY));
  if (result->options.settings.method != VI_REFINED && result->options.settings.method != VI_MCMC)
    return VI_INPUT_ERROR(&cx,
                          "WAIC and LOO need the whole posterior, which refined and mcmc give, but not %s",
                          result->info.method);
  if (result->solution.model->system || result->setup->factors)
    return VI_INPUT_ERROR(&cx, "WAIC and LOO need the dense or lowrank engine, not %s", result->info.engine);
  if (!result->scores) {
    vi_datum_score *new_scores = VI_NEW(result->solution.pool, vi_datum_score, result->info.data_count);
    VI_TRY(vi_check_allocation(&cx, result->solution.pool));
    VI_TRY(vi_score_data(&cx, &result->solution, (uint64_t)result->options.settings.seed, new_scores));
    result->scores = new_scores;
  }
  *scores = result->scores;
  return VI_OK;
}

vi_status vi_score_draws(vi_array log_likelihood, vi_datum_score *score, vi_error *error) {
  VI_SCRATCH(scratch);
  vi_context cx = {.error = error};
  const size_t count = log_likelihood.rows * log_likelihood.cols;
  const double *values;
  if (!log_likelihood.values || count < 2)
    return VI_INPUT_ERROR(&cx, "a score needs at least 2 draws");
  VI_TRY(vi_copy_validated_vector(&cx, &scratch, log_likelihood, "the log likelihood", 0, false, &values));
  return vi_compute_pointwise_elpd(&cx, values, count, score);
}
