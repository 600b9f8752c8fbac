/* Stepwise selection: Gaussian noise, heavy tails, skewness, and then AR(1) correlation. A test of the
 * residuals admits each candidate. vi_select_noise chooses among them. An engine without an evidence applies
 * stricter tests. */
#include "driver/model_selection.h"

#include "driver/bounds.h"
#include "driver/noise_rule.h"
#include "driver/sampling.h"
#include "infer/conjugate/ar1_profile.h"
#include "infer/method.h"
#include "infer/site_summary.h"

static constexpr size_t MAX_CANDIDATES = 6;

typedef struct {
  vi_noise_choice family;
  bool correlated;
  vi_mode_search search; /* without a start, it is the conjugate fit */
} candidate;

typedef struct {
  vi_site_fit *fit;
  vi_noise_plan plan;
  candidate candidates[MAX_CANDIDATES];
  size_t count;
} model_selection;

static bool has_evidence(const model_selection *selection) {
  return vi_steps_have(selection->fit->batch, VI_LOG_DETERMINANT);
}

static vi_approximation *get_state(const candidate *entry) { return vi_get_best_state(&entry->search); }

static const candidate *get_last(const model_selection *selection) {
  return &selection->candidates[selection->count - 1];
}

/* ---- The objections ---- */

/* Heavy tails can fit tied data, such as clipped ones, exactly, and call all the others outliers. */
static bool fits_only_ties(const candidate *entry) {
  const vi_approximation *q = get_state(entry);
  if (!q || !vi_is_sigma_at_floor(q))
    return false;
  const vi_site_block data = vi_get_data_block(q);
  size_t outlier_count = 0;
  for (size_t i = 0; i < data.row_count; i++)
    outlier_count += fabs(data.sites.residual[i]) > VI_TIED_FIT_SIGMAS * vi_get_row_sigma(q, i);
  return (double)outlier_count > VI_TIED_FIT_FRACTION * (double)data.row_count;
}

/* With correlation, they can read a drift or a misfit at the start as the decay of one huge first innovation.
 * The second innovation would undo the first if that row alone were an outlier. */
static bool fits_drift_as_noise(const candidate *entry) {
  const vi_approximation *q = get_state(entry);
  if (entry->family == VI_NOISE_GAUSSIAN || !(q->parameters.values.rho > 0))
    return false;
  const vi_site_block data = vi_get_data_block(q);
  const vi_ar1_noise shape = vi_get_row_whitening(&q->model->groups, &q->parameters.values, 0);
  const double *innovations = data.sites.residual;
  if (data.row_count < 2 || !(fabs(innovations[0]) > VI_DRIFT_FIT_SIGMAS * vi_get_row_sigma(q, 0)))
    return false;
  return fabs(innovations[1]) < shape.rho * fabs(innovations[0]) / 2 ||
         vi_compute_same_sign_fraction(shape, innovations, data.row_count) > VI_DRIFT_FIT_FRACTION;
}

static const char *find_objection(const candidate *entry) {
  const vi_approximation *q = get_state(entry);
  if (!q || !vi_get_likelihood(entry->family)->has_heavy_tails)
    return nullptr;
  if (fits_only_ties(entry))
    return "it fits only tied data";
  if (fits_drift_as_noise(entry))
    return "it takes a misfit for a transient";
  if (vi_is_heteroscedastic(&q->model->groups))
    return nullptr;
  /* The inliers' sd is up to this multiple of the scale of Student-t noise. */
  const double inlier_sd = 1.5 * vi_get_row_sigma(q, 0);
  const vi_site_block data = vi_get_data_block(q);
  return vi_object_to_outliers(data.sites.residual, data.row_count,
                               inlier_sd * vi_get_outlier_threshold(data.row_count));
}

static void score_candidates(const model_selection *selection, vi_noise_score *scores) {
  const bool is_scored = has_evidence(selection);
  for (size_t k = 0; k < selection->count; k++) {
    const candidate *entry = &selection->candidates[k];
    scores[k] = (vi_noise_score){.family = entry->family,
                                 .correlated = entry->correlated,
                                 .log_evidence = is_scored ? entry->search.log_evidence : NAN,
                                 .objection = is_scored ? find_objection(entry) : nullptr};
  }
}

static const candidate *select_model(const model_selection *selection) {
  vi_noise_score scores[MAX_CANDIDATES] = {};
  score_candidates(selection, scores);
  return &selection->candidates[vi_select_noise(scores, selection->count)];
}

/* ---- The candidates ---- */

static vi_status add_candidate(vi_context *cx, model_selection *selection, vi_candidate_request request) {
  const vi_batch *batch = selection->fit->batch;
  const bool is_only_candidate =
      selection->plan.family != VI_NOISE_AUTO && selection->plan.correlation != VI_MAYBE_AR1;
  candidate *entry = &selection->candidates[selection->count++];
  *entry = (candidate){.family = request.family, .correlated = !isnan(request.rho)};
  request.needs_mode = !is_only_candidate || batch->settings->method != VI_VB;
  return batch->steps->fit_candidate(cx, selection->fit, request, &entry->search);
}

static vi_status test_last_for_heavy_tails(vi_context *cx, const model_selection *selection,
                                           bool *is_non_normal) {
  VI_SCRATCH(scratch);
  const vi_site_fit *fit = selection->fit;
  vi_residuals residuals;
  VI_TRY(vi_compute_site_residuals(cx, &scratch, get_state(get_last(selection)), false, &residuals));
  if (has_evidence(selection))
    return vi_suspect_heavy_tails(cx, &residuals, INFINITY, is_non_normal);
  *is_non_normal = vi_residuals_reject_gaussian(cx, fit->batch->settings, &residuals, isnan(fit->hyper.tau));
  return VI_OK;
}

static vi_status add_heavy_tailed(vi_context *cx, model_selection *selection, vi_candidate_request request) {
  request.family = VI_NOISE_T;
  VI_TRY(add_candidate(cx, selection, request));
  if (!isnan(selection->fit->hyper.tau))
    return VI_OK;
  request.family = VI_NOISE_SKEW_T;
  request.symmetric = get_state(get_last(selection));
  vi_skewness_test test = {.is_significant = true};
  if (!has_evidence(selection))
    VI_TRY(vi_test_skewness(cx, selection->fit->batch->settings, request.symmetric, request.family, &test));
  return test.is_significant ? add_candidate(cx, selection, request) : VI_OK;
}

/* Adds the planned family; or Gaussian noise and then, if its residuals are not normal, t and skew-t. */
static vi_status add_families(vi_context *cx, model_selection *selection, double rho,
                              vi_conjugate_mode gaussian, bool is_non_normal) {
  const vi_site_fit *fit = selection->fit;
  const bool is_open = selection->plan.family == VI_NOISE_AUTO;
  const bool is_white = isnan(rho) && !vi_is_heteroscedastic(&fit->shared.groups);
  const vi_candidate_request request = {
      .family = is_open ? VI_NOISE_GAUSSIAN : selection->plan.family, .rho = rho, .gaussian = gaussian};
  if (request.family == VI_NOISE_GAUSSIAN && is_white && !fit->is_constrained)
    selection->candidates[selection->count++] =
        (candidate){.family = VI_NOISE_GAUSSIAN, .search.log_evidence = fit->conjugate_mode.log_evidence};
  else
    VI_TRY(add_candidate(cx, selection, request));
  if (is_open && (!is_white || fit->is_constrained))
    VI_TRY(test_last_for_heavy_tails(cx, selection, &is_non_normal));
  return is_open && is_non_normal ? add_heavy_tailed(cx, selection, request) : VI_OK;
}

/* The correlation of a normal pair is sin(pi / 2 times that of their signs), which outliers barely change. */
static double estimate_rho_from_signs(const vi_approximation *q) {
  const vi_site_block data = vi_get_data_block(q);
  const double *residual = data.sites.residual;
  double mean = 0, mean_product = 0;
  for (size_t i = 1; i < data.row_count; i++) {
    mean += copysign(1, residual[i]) / (double)data.row_count;
    mean_product += copysign(1, residual[i] * residual[i - 1]) / (double)data.row_count;
  }
  return sin(M_PI_2 * (mean_product - mean * mean) / (1 - mean * mean));
}

/* Heavy tails can set aside a run of smooth misfit, and leave white inliers. Gaussian AR(1) noise describes
 * that run better, and an abrupt burst of outliers far worse. */
static vi_status add_correlated_gaussian(vi_context *cx, model_selection *selection, const candidate *leader,
                                         double rho) {
  const vi_site_fit *fit = selection->fit;
  vi_ar1_fit lag;
  VI_TRY(
      vi_profile_ar1(cx, fit->conjugate, fit->solution->data, fit->solution->whitening, nullptr, rho, &lag));
  if (!(lag.rho > 0 && lag.mode.log_evidence > leader->search.log_evidence))
    return VI_OK;
  return add_candidate(
      cx, selection,
      (vi_candidate_request){.family = VI_NOISE_GAUSSIAN, .rho = lag.rho, .gaussian = lag.mode});
}

/* Outliers can both hide correlation and mimic it, so the scan leaves them out. Negative correlation is rare,
 * safe to ignore, and typical of a prior that is too rough. */
static vi_status add_correlated(vi_context *cx, model_selection *selection, vi_screen screen) {
  const vi_site_fit *fit = selection->fit;
  const candidate *leader = selection->count ? select_model(selection) : nullptr;
  const bool is_reweighted =
      leader && (leader->family != VI_NOISE_GAUSSIAN || vi_is_heteroscedastic(&fit->shared.groups));
  const bool is_required = selection->plan.correlation == VI_AR1;
  if (!is_reweighted && !screen.is_correlated && !is_required)
    return VI_OK;
  vi_residuals residuals;
  double rho = screen.rho;
  if (is_reweighted) {
    VI_TRY(vi_compute_site_residuals(cx, fit->pool, get_state(leader), leader->search.mode, &residuals));
    rho = estimate_rho_from_signs(get_state(leader));
  }
  vi_ar1_fit lag;
  VI_TRY(vi_profile_ar1(cx, fit->conjugate, fit->solution->data, fit->solution->whitening,
                        is_reweighted ? &residuals : nullptr, rho, &lag));
  const bool is_promising =
      lag.rho > 0 && lag.log_bayes_factor > (is_reweighted ? VI_DECISIVE_LOG_EVIDENCE : VI_MIN_AR1_SCAN_GAIN);
  if (is_promising || is_required)
    return add_families(cx, selection, lag.rho, lag.mode, false);
  const bool may_have_misfit =
      is_reweighted && screen.is_correlated && selection->plan.family == VI_NOISE_AUTO;
  return may_have_misfit ? add_correlated_gaussian(cx, selection, leader, screen.rho) : VI_OK;
}

static vi_status fit_candidates(vi_context *cx, model_selection *selection, vi_screen screen) {
  vi_site_fit *fit = selection->fit;
  selection->count = 0;
  VI_TRY(vi_prepare_stage(cx, fit));
  if (selection->plan.correlation != VI_AR1)
    VI_TRY(add_families(cx, selection, NAN, fit->conjugate_mode, screen.is_non_normal));
  if (selection->plan.correlation == VI_WHITE || !vi_steps_have(fit->batch, VI_ROW_WHITENING))
    return VI_OK;
  return add_correlated(cx, selection, screen);
}

/* ---- The reasons ---- */

static void explain_selection(const model_selection *selection, const candidate *selected) {
  vi_solution *solution = selection->fit->solution;
  const bool was_correlation_open = selection->plan.correlation == VI_MAYBE_AR1;
  vi_noise_score scores[MAX_CANDIDATES] = {};
  score_candidates(selection, scores);
  const char *reason = nullptr;
  if (selection->count > 1)
    reason = vi_explain_noise_selection(solution->pool, scores, selection->count,
                                        (size_t)(selected - selection->candidates));
  else if (has_evidence(selection) && selection->plan.family == VI_NOISE_AUTO)
    reason = vi_explain_gaussian_noise(was_correlation_open);
  if (reason)
    vi_append_warning(solution->pool, &solution->reasons, "%s", reason);
  for (const candidate *entry = selection->candidates; entry <= get_last(selection); entry++)
    if (has_evidence(selection) && entry != selected && entry->family == VI_NOISE_T && fits_only_ties(entry))
      vi_append_warning(
          solution->pool, &solution->fit.warnings,
          "many data are tied, perhaps clipped or filled in, so heavy tails were ruled out; mark those "
          "data as missing");
}

/* ---- The constrained stage ---- */

/* NaN unless the bounds inflate sigma. */
static vi_status find_sigma_to_fix(vi_context *cx, const model_selection *selection, double *sigma) {
  const vi_site_fit *fit = selection->fit;
  const candidate *selected = select_model(selection);
  const vi_hyperparameter_values *values = &get_state(selected)->parameters.values;
  double reference = fit->reference_sigma;
  *sigma = NAN;
  if (!vi_can_inflate_sigma(fit))
    return VI_OK;
  if (fit->form && vi_get_likelihood(selected->family)->has_heavy_tails) {
    vi_residuals residuals;
    VI_TRY(vi_compute_site_residuals(cx, fit->pool, get_state(selected), selected->search.mode, &residuals));
    VI_TRY(vi_compute_reference_sigma(cx, fit, &residuals, &reference));
  }
  if (values->typical_sigma * sqrt(1 - vi_square(values->rho)) > VI_MAX_SIGMA_INFLATION * reference)
    *sigma = reference;
  return VI_OK;
}

static vi_status fit_constrained(vi_context *cx, model_selection *selection, vi_screen screen,
                                 bool *is_sigma_fixed) {
  vi_site_fit *fit = selection->fit;
  double sigma;
  fit->is_constrained = true;
  VI_TRY(vi_compute_reference_sigma(cx, fit, nullptr, &fit->reference_sigma));
  VI_TRY(fit_candidates(cx, selection, screen));
  VI_TRY(find_sigma_to_fix(cx, selection, &sigma));
  *is_sigma_fixed = !isnan(sigma);
  if (!*is_sigma_fixed)
    return VI_OK;
  vi_conjugate_model *conjugate = VI_NEW(fit->pool, vi_conjugate_model, 1);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  *conjugate = vi_fix_conjugate_sigma(fit->conjugate, sigma);
  fit->conjugate = conjugate;
  fit->hyper = vi_fix_sigma(&fit->hyper, sigma);
  return fit_candidates(cx, selection, screen);
}

static vi_status complete_fit(vi_context *cx, vi_site_fit *fit, const candidate *selected) {
  const vi_settings *settings = fit->batch->settings;
  vi_solution *solution = fit->solution;
  solution->fit = vi_init_fit(solution->pool);
  solution->family = selected->family;
  solution->correlated = selected->correlated;
  solution->noise_free = solution->noise_free && !vi_has_prior_factors(solution->model) &&
                         !fit->conjugate->interpolant &&
                         vi_has_free_scale(vi_get_likelihood(selected->family));
  VI_TRY(vi_get_method(settings)->sites(cx, &selected->search, settings, &solution->fit));
  VI_TRY(vi_sample_if_needed(cx, fit, &selected->search));
  return settings->profile_nu ? vi_profile_nu(cx, &selected->search, &solution->fit) : VI_OK;
}

/* The noise is selected without the bounds. With them, skewness and heavy tails would win merely by letting
 * the unknowns that lie on a bound rise. A sum of penalties selects it under the prior itself, because the
 * misfit of the one-weight approximation would look like correlated noise. */
vi_status vi_select_and_fit_model(vi_context *cx, vi_site_fit *fit, vi_screen screen) {
  const vi_batch *batch = fit->batch;
  const bool has_constraints = vi_has_prior_factors(batch->model);
  const bool is_open = batch->plan.family == VI_NOISE_AUTO || batch->plan.correlation == VI_MAYBE_AR1;
  model_selection unconstrained = {.fit = fit, .plan = batch->plan};
  model_selection constrained = unconstrained;
  const candidate *selected = nullptr;
  vi_hyperpriors hyper = batch->hyper;
  VI_TRY(vi_limit_weights(cx, fit, &hyper));
  const bool has_one_stage = vi_has_several_weights(hyper.prior) && !batch->model->bounds.low;
  if ((is_open || !has_constraints) && !has_one_stage) {
    fit->hyper = fit->conjugate->hyperpriors;
    VI_TRY(fit_candidates(cx, &unconstrained, screen));
    selected = select_model(&unconstrained);
    constrained.plan =
        (vi_noise_plan){.family = selected->family, .correlation = selected->correlated ? VI_AR1 : VI_WHITE};
  }
  const candidate *final = selected;
  bool is_sigma_fixed = false;
  if (has_constraints) {
    fit->hyper = hyper;
    VI_TRY(fit_constrained(cx, &constrained, has_one_stage ? screen : (vi_screen){}, &is_sigma_fixed));
    final = select_model(&constrained);
  }
  if (final && final->search.start)
    VI_TRY(complete_fit(cx, fit, final));
  if (is_sigma_fixed)
    vi_note_fixed_sigma(fit);
  if (selected)
    explain_selection(&unconstrained, selected);
  else if (is_open)
    explain_selection(&constrained, final);
  return vi_check_allocation(cx, fit->solution->pool);
}
