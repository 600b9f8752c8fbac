/* Ranks noise models and priors by the evidence, and by WAIC and PSIS-LOO, which both estimate
 *
 *   elpd = sum over i of log p(d_i | all other data). */
#include "api/study.h"

#include "base/policy.h"
#include "base/text.h"
#include "stats/psis.h"
#include <stdlib.h>
#include <string.h>

/* Splits and validates the comma-separated values of `option`. A null `text` gives the single value
 * nullptr. */
static vi_status parse_option_list(vi_context *cx, vi_pool *pool, const char *option, const char *text,
                                   vi_string_list *list) {
  *list = text ? vi_split_string(pool, text, ',') : (vi_string_list){VI_NEW(pool, char *, 1), 1};
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0; text && k < list->count; k++) {
    vi_options scratch_options = vi_default_options;
    VI_TRY(vi_set_option(cx, pool, &scratch_options, option, list->items[k], &(bool){false}));
    if (strcmp(option, "correlation") == 0 && !vi_is_correlation_model(list->items[k]))
      return VI_INPUT_ERROR(cx, "a list for --correlation takes none and ar1, not '%s'", list->items[k]);
  }
  return VI_OK;
}

static vi_status add_model(vi_context *cx, vi_study_builder *builder, const char *noise, const char *prior,
                           const char *correlation) {
  vi_options *options = &builder->problem.options;
  const vi_options saved_options = *options;
  vi_pool *pool = builder->study->pool;
  if (noise) {
    VI_TRY(vi_set_option(cx, pool, options, "noise", noise, &(bool){false}));
    vi_choose_family(&options->settings, (vi_noise_choice)options->settings.noise);
  }
  if (correlation)
    VI_TRY(vi_set_option(cx, pool, options, "correlation", correlation, &(bool){false}));
  const char *correlation_label = nullptr;
  if (correlation)
    correlation_label = vi_equals_ignoring_case(correlation, "ar1") ? "ar1" : "uncorrelated";
  char label[600] = "";
  const char *const parts[] = {noise, correlation_label, prior};
  for (size_t k = 0; k < VI_COUNT(parts); k++)
    if (parts[k])
      vi_append_formatted(label, sizeof label, "%s%s", *label ? ", " : "", parts[k]);
  const vi_status status = vi_prefix_error(
      cx, vi_add_study_variant(cx, builder, vi_format_string(pool, "%s", label)), "%s", label);
  *options = saved_options;
  return status;
}

static vi_status fit_models(vi_context *cx, vi_study_builder *builder, vi_rivals rivals) {
  vi_problem *problem = &builder->problem;
  vi_pool *pool = builder->study->pool;
  if (!rivals.noises && !rivals.priors && !rivals.correlations &&
      problem->options.settings.noise == VI_NOISE_AUTO)
    rivals.noises = "gaussian,t,skew-normal,skew-t";
  vi_string_list noises, priors, correlations;
  VI_TRY(parse_option_list(cx, pool, "noise", rivals.noises, &noises));
  VI_TRY(parse_option_list(cx, pool, "prior", rivals.priors, &priors));
  VI_TRY(parse_option_list(cx, pool, "correlation", rivals.correlations, &correlations));
  bool has_poisson = !rivals.noises;
  for (size_t k = 0; rivals.noises && k < noises.count; k++)
    has_poisson = has_poisson || vi_equals_ignoring_case(noises.items[k], "poisson");
  if (!has_poisson && (!isnan(problem->options.settings.gain) || problem->options.settings.read_noise > 0))
    return VI_INPUT_ERROR(cx, "--gain and --read-noise are for --noise poisson, which '%s' does not list",
                          rivals.noises);
  if (noises.count * priors.count * correlations.count < 2)
    return VI_INPUT_ERROR(
        cx, "a comparison needs at least two models, as in --noise gaussian,t or --prior diff1,diff2");
  for (size_t prior = 0; prior < priors.count; prior++) {
    if (rivals.priors) {
      problem->options.prior = priors.items[prior];
      problem->arrays[VI_PRIOR_MATRIX] = rivals.prior_matrices ? rivals.prior_matrices[prior] : (vi_array){};
      vi_invalidate_cache(problem);
    }
    for (size_t noise = 0; noise < noises.count; noise++)
      for (size_t correlation = 0; correlation < correlations.count; correlation++)
        VI_TRY(add_model(cx, builder, noises.items[noise], priors.items[prior],
                         correlations.items[correlation]));
  }
  return VI_OK;
}

static double get_elpd_term(const vi_variant *variant, size_t row, bool is_loo) {
  const vi_datum_score *score = &variant->result->scores[row];
  return is_loo ? score->loo : score->waic;
}

/* Returns a model's elpd, minus that of `subtracted` unless that is nullptr. Welford's algorithm gives the
 * error. */
static double sum_elpd(const vi_variant *variant, const vi_variant *subtracted, bool is_loo,
                       double *standard_error) {
  double count = 0, mean = 0, square_sum = 0;
  for (size_t i = 0; i < variant->result->info.data_count; i++) {
    const double term =
        get_elpd_term(variant, i, is_loo) - (subtracted ? get_elpd_term(subtracted, i, is_loo) : 0);
    const double deviation = term - mean;
    if (isnan(deviation))
      continue;
    count++;
    mean += deviation / count;
    square_sum += deviation * deviation * (count - 1) / count;
  }
  *standard_error = sqrt(count * square_sum / (count - 1));
  return count * mean;
}

static vi_status compute_criteria(vi_context *cx, vi_variant *variant) {
  const vi_datum_score *scores;
  double log_predictive_density = 0;
  VI_TRY(vi_result_scores(variant->result, &scores, cx->error));
  for (size_t i = 0; i < variant->result->info.data_count; i++) {
    log_predictive_density += isnan(scores[i].fit) ? 0 : scores[i].fit;
    variant->doubtful_count += scores[i].pareto_k > VI_MAX_PARETO_K;
  }
  for (int is_loo = 0; is_loo < 2; is_loo++) {
    vi_criterion *criterion = is_loo ? &variant->loo : &variant->waic;
    criterion->value = sum_elpd(variant, nullptr, is_loo, &criterion->error);
    criterion->parameters = log_predictive_density - criterion->value;
  }
  return VI_OK;
}

static int compare_waic_descending(const void *a, const void *b) {
  const double x = ((const vi_variant *)a)->waic.value;
  const double y = ((const vi_variant *)b)->waic.value;
  return (x < y) - (x > y);
}

static void rank_models(vi_study *study) {
  vi_variant *first = study->variants;
  const vi_variant *end = first + study->info.count;
  const vi_variant *best_loo = first;
  qsort(first, study->info.count, sizeof *first, compare_waic_descending);
  for (vi_variant *variant = first; variant < end; variant++)
    if (variant->loo.value > best_loo->loo.value)
      best_loo = variant;
  for (vi_variant *variant = first; variant < end; variant++) {
    variant->waic.gap = sum_elpd(first, variant, false, &variant->waic.gap_error);
    variant->loo.gap = sum_elpd(best_loo, variant, true, &variant->loo.gap_error);
    variant->waic.rank = (size_t)(variant - first) + 1;
    variant->loo.rank = 1;
    for (const vi_variant *other = first; other < end; other++)
      variant->loo.rank += other->loo.value > variant->loo.value;
  }
}

static vi_status count_free_hyperparameters(vi_context *cx, vi_result *result, size_t *free_count,
                                            bool *is_sigma_free) {
  const vi_summary *hypers;
  size_t count;
  VI_TRY(vi_result_hypers(result, &hypers, &count, cx->error));
  *is_sigma_free = hypers[0].sd != 0;
  *free_count = 0;
  for (size_t k = 0; k < count; k++)
    *free_count += hypers[k].sd != 0;
  return VI_OK;
}

/* Returns the reason why two evidences are not comparable, or nullptr. An improper prior contributes an
 * arbitrary constant, which cancels only if both models have it. */
static const char *explain_incomparable_evidence(const vi_result *first, const vi_result *second) {
  const vi_model *a = &first->setup->model, *b = &second->setup->model;
  if (vi_has_adaptive_prior(first->solution.model) || vi_has_adaptive_prior(second->solution.model)) {
    const bool is_same = first->solution.model->prior_choice == second->solution.model->prior_choice;
    return is_same ? nullptr : "the priors on their weights are not the same";
  }
  if (a == b || (a->prior.name == b->prior.name && vi_is_built_in_prior(a->prior.name)))
    return nullptr;
  if (a->bounds.low)
    return "bounds cut these priors off without renormalising them";
  if (a->prior.ops != b->prior.ops)
    return "the flat priors on their weights are not the same";
  if (a->prior.penalty.nullity > 0 || b->prior.penalty.nullity > 0)
    return "these priors are improper, and flat in different directions";
  return nullptr;
}

/* Selects the model with the fewest free hyperparameters among those near the best WAIC, and compares the
 * evidences. */
static vi_status select_model(vi_context *cx, vi_study *study) {
  const vi_variant *first = study->variants;
  const char *reason = nullptr;
  size_t min_free_count = SIZE_MAX, free_sigma_count = 0;
  double max_log_evidence = -INFINITY;
  for (size_t k = 0; k < study->info.count; k++) {
    size_t free_count;
    bool is_sigma_free;
    VI_TRY(count_free_hyperparameters(cx, first[k].result, &free_count, &is_sigma_free));
    if (first[k].waic.gap < VI_MIN_ELPD_DIFFERENCE && free_count < min_free_count) {
      min_free_count = free_count;
      study->info.choice = k;
    }
    free_sigma_count += is_sigma_free;
    if (!reason)
      reason = explain_incomparable_evidence(first->result, first[k].result);
    max_log_evidence = fmax(max_log_evidence, first[k].result->info.log_evidence);
  }
  if (free_sigma_count > 0 && free_sigma_count < study->info.count)
    reason = "sigma is held in some models, and has an improper prior in the others";
  if (reason)
    vi_append_warning(study->pool, &study->warnings, "the evidence ranks nothing here: %s", reason);
  for (size_t k = 0; !reason && k < study->info.count; k++)
    study->variants[k].evidence_gap = max_log_evidence - first[k].result->info.log_evidence;
  return VI_OK;
}

/* Unreliable estimates are biased upwards, so they matter only for models near the best. */
static void add_warnings(vi_study *study) {
  const vi_variant *choice = &study->variants[study->info.choice];
  if (choice->loo.gap > VI_MIN_ELPD_DIFFERENCE || choice->evidence_gap > VI_DECISIVE_LOG_EVIDENCE)
    vi_append_warning(study->pool, &study->warnings, "the criteria disagree: %s prefers another model to %s",
                      choice->loo.gap > VI_MIN_ELPD_DIFFERENCE ? "PSIS-LOO" : "the evidence", choice->label);
  for (const vi_variant *variant = study->variants; variant < study->variants + study->info.count; variant++)
    if (variant->doubtful_count > 0 && variant->waic.gap < VI_MIN_ELPD_DIFFERENCE)
      vi_append_warning(
          study->pool, &study->warnings,
          "%s: %zu of the data sway the fit too much to be left out by reweighting (Pareto k above %g), so "
          "its WAIC and LOO may be too high",
          variant->label, variant->doubtful_count, VI_MAX_PARETO_K);
}

static vi_status run_comparison(vi_context *cx, vi_study_builder *builder, const void *rivals) {
  vi_study *study = builder->study;
  builder->problem.options.needs_scores = true;
  VI_TRY(fit_models(cx, builder, *(const vi_rivals *)rivals));
  for (size_t k = 0; k < study->info.count; k++) {
    VI_TRY(vi_report_progress(cx, "scoring the models", (double)k / (double)study->info.count));
    VI_TRY(compute_criteria(cx, &study->variants[k]));
  }
  rank_models(study);
  VI_TRY(select_model(cx, study));
  add_warnings(study);
  return VI_OK;
}

vi_status vi_compare(const vi_problem *problem, vi_array data, vi_rivals rivals, vi_study **study,
                     vi_error *error) {
  return vi_run_study(problem, data, run_comparison, &rivals, study, error);
}
