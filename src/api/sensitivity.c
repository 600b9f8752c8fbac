/* Changes one assumption at a time, and measures the shift of the posterior. */
#include "api/study.h"
#include "assess/statistics.h"

#include <string.h>

typedef struct {
  vi_study_builder *bench;
  vi_options base; /* with the first answer's noise model */
  const vi_solution *first;
} sensitivity_run;

/* A variant that the other options rule out is left out, with the reason. */
static vi_status try_variant(vi_context *cx, const sensitivity_run *run, const vi_options *options,
                             const char *label) {
  vi_study *study = run->bench->study;
  VI_TRY(vi_check_allocation(cx, study->pool));
  if (options->grid != run->bench->problem.options.grid)
    vi_invalidate_cache(&run->bench->problem);
  run->bench->problem.options = *options;
  const vi_status status = vi_add_study_variant(cx, run->bench, label);
  if (status != VI_ERROR_INPUT && status != VI_ERROR_NUMERIC)
    return status;
  vi_append_warning(study->pool, &study->warnings, "left out '%s': %s", label, cx->error->message);
  return VI_OK;
}

static vi_status vary_tails(vi_context *cx, const sensitivity_run *run) {
  static const double FIXED[] = {1, 2, 4, 10, 30}, PRIORS[][2] = {{0.5, 0.1}, {2, 0.5}, {2, 2}};
  if (!vi_has_free_scale(vi_get_likelihood(run->first->family)))
    return VI_OK;
  vi_pool *pool = run->bench->study->pool;
  const vi_noise original = vi_make_noise_model(&run->base.settings, &(vi_hyperpriors){}, 0,
                                                &(vi_noise_groups){1}, run->first->family, false);
  const bool skewed = original.shape.alpha != 0;
  const char *family = isinf(original.shape.nu) ? skewed ? "skew-t, " : "t, " : "";
  vi_options heavy = run->base;
  vi_choose_family(&heavy.settings, skewed ? VI_NOISE_SKEW_T : VI_NOISE_T);
  for (size_t k = 0; k < VI_COUNT(FIXED); k++) {
    heavy.settings.nu = FIXED[k];
    if (FIXED[k] != original.shape.nu)
      VI_TRY(try_variant(cx, run, &heavy, vi_format_string(pool, "%snu = %g", family, FIXED[k])));
  }
  heavy.settings.nu = NAN;
  for (size_t k = 0; k < VI_COUNT(PRIORS); k++) {
    heavy.settings.nu_min = PRIORS[k][0];
    heavy.settings.nu_rate = PRIORS[k][1];
    if (!isnan(original.shape.nu) || heavy.settings.nu_min != original.shape.nu_min ||
        heavy.settings.nu_rate != original.shape.nu_rate)
      VI_TRY(try_variant(cx, run, &heavy,
                         vi_format_string(pool, "%snu ~ %g + Exp(rate %g)", family, heavy.settings.nu_min,
                                          heavy.settings.nu_rate)));
  }
  vi_options symmetric = run->base;
  vi_choose_family(&symmetric.settings, isinf(original.shape.nu) ? VI_NOISE_GAUSSIAN : VI_NOISE_T);
  return skewed ? try_variant(cx, run, &symmetric, "no skewness") : VI_OK;
}

/* Priors that are flat in the value, and not in its log, are as free of units as the defaults. */
static vi_status vary_hyperpriors(vi_context *cx, const sensitivity_run *run) {
  vi_hyperpriors original;
  if (vi_has_adaptive_prior(run->bench->study->variants->result->solution.model))
    return VI_OK;
  VI_TRY(vi_resolve_hyperpriors(cx, &run->base.settings,
                                &run->bench->study->variants->result->setup->model.prior, &original));
  const int prior_count = vi_has_free_scale(vi_get_likelihood(run->first->family)) ? 2 : 1;
  for (int noise = vi_has_several_weights(original.prior); noise < prior_count; noise++) {
    const bool is_free =
        noise ? isnan(original.tau)
              : isnan(original.lambda) && isnan(original.eta) && isnan(run->base.settings.adapt);
    const vi_gamma reference = noise ? original.tau_prior : original.lambda_prior;
    for (int shape = 0; is_free && shape < 2; shape++) {
      vi_options options = run->base;
      *(noise ? &options.settings.tau_prior : &options.settings.lambda_prior) = (vi_gamma){shape, 0};
      if (reference.shape != shape || reference.rate > 0)
        VI_TRY(try_variant(cx, run, &options,
                           vi_format_string(run->bench->study->pool, "flat in %s%s", shape ? "" : "log ",
                                            noise ? "tau" : "lambda")));
    }
  }
  return VI_OK;
}

static vi_status try_grid(vi_context *cx, const sensitivity_run *run, const char *kind, double first,
                          double last, size_t size) {
  vi_pool *pool = run->bench->study->pool;
  const char *scale = run->first->model->grid.is_logarithmic ? "log:" : "";
  vi_options options = run->base;
  options.grid = vi_format_string(pool, "%s%.17g:%.17g:%zu", scale, first, last, size);
  return try_variant(cx, run, &options,
                     vi_format_string(pool, "%s grid %s%.3g:%.3g:%zu", kind, scale, first, last, size));
}

/* The wider grid keeps the spacing, and does not cross zero. */
static vi_status vary_grid(vi_context *cx, const sensitivity_run *run) {
  vi_study *study = run->bench->study;
  const vi_grid *grid = &run->first->model->grid;
  if (!run->base.kernel || run->base.settings.eta > 0 || run->base.settings.lambda > 0) {
    vi_append_warning(study->pool, &study->warnings, "no other grids were tried: %s",
                      run->base.kernel ? "a fixed weight would mean something else on them"
                                       : "only a kernel can build H for them");
    return VI_OK;
  }
  run->bench->problem.arrays[VI_GRID] = (vi_array){};
  const double first = grid->position[0], last = grid->position[grid->size - 1];
  VI_TRY(try_grid(cx, run, "coarser", first, last, (grid->size + 1) / 2));
  VI_TRY(try_grid(cx, run, "finer", first, last, 2 * grid->size - 1));
  const size_t added_count = (grid->size + 7) / 8;
  const double extension = (double)added_count * (grid->coordinate[grid->size - 1] - grid->coordinate[0]) /
                           (double)(grid->size - 1);
  if (grid->is_logarithmic)
    return try_grid(cx, run, "wider", first * exp(-extension), last * exp(extension),
                    grid->size + 2 * added_count);
  const bool extends_both_ends = first < 0 || first > extension;
  return try_grid(cx, run, "wider", extends_both_ends ? first - extension : first, last + extension,
                  grid->size + (extends_both_ends ? 2 : 1) * added_count);
}

/* Peaks are left out, because another variant may number them differently. */
static vi_status measure_shift(vi_context *cx, vi_result *first, vi_variant *variant) {
  const vi_nonlinear_model *nonlinear = first->solution.model->nonlinear;
  const vi_summary *original, *reference;
  size_t count;
  VI_TRY(vi_compare_results(cx, first, variant->result, &variant->gaps));
  VI_TRY(vi_result_derived(first, &reference, &count, cx->error));
  VI_TRY(vi_result_derived(variant->result, &original, &count, cx->error));
  const vi_summary_list varied = {.items = (vi_summary *)original, .count = count};
  for (size_t k = 0; k < first->setup->quantities.count + (nonlinear ? nonlinear->derived.rows : 0); k++) {
    const double shift =
        fabs(vi_find_summary(&varied, reference[k].name).mean - reference[k].mean) / reference[k].sd;
    if (isfinite(shift) && !(shift <= variant->derived_gap)) {
      variant->derived_gap = shift;
      variant->derived_name = reference[k].name;
    }
  }
  return VI_OK;
}

static vi_status run_sensitivity(vi_context *cx, vi_study_builder *bench, const void *) {
  vi_study *study = bench->study;
  VI_TRY(vi_add_study_variant(cx, bench, "as given"));
  sensitivity_run run = {bench, bench->problem.options, &study->variants->result->solution};
  vi_fix_noise_model(run.first, &run.base.settings);
  run.base.check = run.base.settings.profile_nu = false;
  if (run.base.settings.method != VI_REFINED && run.base.settings.method != VI_MCMC)
    run.base.settings.draws = run.base.settings.chains = NAN;
  VI_TRY(vary_tails(cx, &run));
  VI_TRY(vary_hyperpriors(cx, &run));
  VI_TRY(vary_grid(cx, &run));
  for (size_t k = 0; k < study->info.count; k++) {
    VI_TRY(measure_shift(cx, study->variants->result, &study->variants[k]));
    if (study->variants[k].gaps.mean > study->variants[study->info.choice].gaps.mean)
      study->info.choice = k;
  }
  return VI_OK;
}

vi_status vi_sensitivity(const vi_problem *problem, vi_array data, vi_study **study, vi_error *error) {
  return vi_run_study(problem, data, run_sensitivity, nullptr, study, error);
}
