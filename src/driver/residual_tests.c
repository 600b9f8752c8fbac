#include "driver/residual_tests.h"

#include "driver/row_errors.h"
#include "infer/method.h"
#include "infer/residual_mle.h"
#include "stats/sample_statistics.h"

/* A fixed sigma that is too large would make skewness or correlation win, only because they narrow the noise.
 * So neither is then selected automatically. */
bool vi_has_fixed_sigma(const vi_settings *settings) {
  return settings->trust_sigma || !isnan(settings->sigma) || settings->eta * settings->lambda > 0;
}

static vi_status check_conjugate_only(vi_context *cx, const vi_model *model, const vi_settings *settings,
                                      vi_noise_plan plan) {
  const vi_method *method = vi_get_method(settings);
  const char *option = isnan(settings->adapt) ? "--start-eta" : "--adapt";
  if (plan.family != VI_NOISE_GAUSSIAN || plan.correlation == VI_AR1 || vi_is_heteroscedastic(&model->groups))
    return VI_INPUT_ERROR(
        cx,
        "%s takes white Gaussian noise with one scale; other noise needs refined, vb or mcmc, without "
        "--adapt and --start-eta",
        method->sites ? option : method->name);
  if (method->sites && (model->prior.ops || model->bounds.low))
    return VI_INPUT_ERROR(cx, "--adapt and --start-eta do not go with %s",
                          model->prior.ops ? model->prior.name : "bounds");
  if (vi_has_several_weights(&model->prior))
    return VI_INPUT_ERROR(cx, "several penalties need the method refined, vb or mcmc");
  if (model->prior.ops)
    return VI_INPUT_ERROR(cx, "the %s prior needs the method refined, vb, map or mcmc", model->prior.name);
  return VI_OK;
}

/* For a likelihood whose variance follows from the data; nullptr if there is no conflict. */
static const char *find_variance_conflict(const vi_model *model, vi_noise_plan plan) {
  if (model->sigmas || model->covariance.values)
    return "a sigma column or a covariance";
  if (plan.correlation != VI_WHITE)
    return "--correlation";
  if (vi_is_heteroscedastic(&model->groups))
    return "noise groups or --scale-model";
  return model->stacked ? "complex data" : nullptr;
}

static vi_correlation_plan plan_correlation(const vi_model *model, const vi_settings *settings,
                                            bool has_sites) {
  if (settings->correlation == VI_CORRELATION_AR1)
    return VI_AR1;
  const bool is_open_by_default = vi_get_noise_family(settings) == VI_NOISE_AUTO &&
                                  !model->covariance.values && !model->stacked && !model->unordered &&
                                  !vi_has_fixed_sigma(settings);
  const bool is_open = settings->correlation == VI_CORRELATION_AUTO ||
                       (settings->correlation == VI_CORRELATION_DEFAULT && is_open_by_default);
  return is_open && has_sites ? VI_MAYBE_AR1 : VI_WHITE;
}

vi_status vi_plan_noise(vi_context *cx, const vi_model *model, const vi_settings *settings,
                        vi_noise_plan *plan) {
  VI_TRY(vi_check_noise_settings(cx, settings));
  const bool has_sites =
      vi_get_method(settings)->sites && isnan(settings->adapt) && isnan(settings->start_eta);
  const vi_noise_choice family = vi_get_noise_family(settings);
  const vi_likelihood *likelihood = vi_get_likelihood(family);
  *plan = (vi_noise_plan){.family = family == VI_NOISE_AUTO && !has_sites ? VI_NOISE_GAUSSIAN : family,
                          .correlation = plan_correlation(model, settings, has_sites)};
  if (!has_sites)
    VI_TRY(check_conjugate_only(cx, model, settings, *plan));
  if (!vi_has_free_scale(likelihood) && find_variance_conflict(model, *plan))
    return VI_INPUT_ERROR(cx, "--noise %s does not go with %s", likelihood->name,
                          find_variance_conflict(model, *plan));
  if (model->groups.group_of_row && vi_has_fixed_sigma(settings))
    return VI_INPUT_ERROR(
        cx, "noise groups each have their own scale, so sigma cannot be fixed; give a sigma column");
  if (settings->profile_nu && (family == VI_NOISE_AUTO || !likelihood->has_heavy_tails))
    return VI_INPUT_ERROR(cx, "--profile-nu needs --noise t or skew-t");
  return VI_OK;
}

bool vi_needs_sites(const vi_model *model, vi_noise_plan plan, vi_screen screen) {
  const bool is_prescribed = plan.family > VI_NOISE_GAUSSIAN || plan.correlation == VI_AR1 ||
                             vi_is_heteroscedastic(&model->groups) || vi_has_prior_factors(model);
  return is_prescribed || screen.is_non_normal || screen.is_correlated;
}

/* The expected penalty of all rows is about the degrees of freedom. */
static bool is_lambda_set_by_few_rows(const vi_residuals *residuals, double dof) {
  double count = 0, squares = 0;
  for (size_t i = 0; i < residuals->count; i++)
    if (residuals->prediction_variance[i] > VI_HIGH_LEVERAGE_VARIANCE) {
      count++;
      squares += vi_square(residuals->z_score[i]);
    }
  return count < dof / 2 && dof < (double)residuals->count / 2 &&
         squares > count + VI_HIGH_LEVERAGE_PENALTY_FRACTION * dof;
}

static double compute_gain_over_gaussian(const vi_histogram *histogram, const vi_settings *settings,
                                         vi_noise_choice family) {
  vi_hyperparameter_values values;
  const double gaussian = vi_fit_histogram(histogram, settings, VI_NOISE_GAUSSIAN, &values);
  return vi_fit_histogram(histogram, settings, family, &values) - gaussian;
}

static bool could_richer_family_win(const vi_context *cx, const vi_residuals *residuals, double dof) {
  if (residuals->count < VI_MIN_HISTOGRAM_ROWS ||
      dof > VI_MAX_HISTOGRAM_DOF_FRACTION * (double)residuals->count)
    return true;
  vi_histogram histogram;
  vi_build_histogram(cx, residuals->z_score, residuals->count, &histogram);
  return compute_gain_over_gaussian(&histogram, &(vi_settings)VI_DEFAULT_SETTINGS, VI_NOISE_SKEW_T) >
         VI_DECISIVE_LOG_EVIDENCE;
}

/* The largest residual alone would miss heavy corruption, so normality is tested too. */
vi_status vi_suspect_heavy_tails(vi_context *cx, const vi_residuals *residuals, double dof,
                                 bool *is_suspected) {
  double p_value;
  VI_TRY(vi_test_normality(cx, residuals->z_score, residuals->count, &p_value));
  const double max_z_score = vi_compute_max_abs(vi_as_column(residuals->z_score, residuals->count));
  *is_suspected = max_z_score > vi_get_outlier_threshold(residuals->count) ||
                  p_value < VI_REJECTED_NORMALITY ||
                  (p_value < VI_SUSPECT_NORMALITY && could_richer_family_win(cx, residuals, dof)) ||
                  is_lambda_set_by_few_rows(residuals, dof);
  return VI_OK;
}

/* The bias is minus the mean leverage while the fit spans only low frequencies. */
double vi_estimate_noise_correlation(const vi_context *cx, const vi_residuals *residuals, double dof) {
  const double max_bias = 0.25;
  return vi_compute_clipped_autocorrelation(cx, residuals->z_score, residuals->count, INFINITY) +
         fmin(dof / (double)residuals->global_count, max_bias);
}

static bool is_gain_significant(const vi_histogram *histogram, double gain) {
  return gain > fmax(VI_MIN_RESIDUAL_GAIN, VI_MIN_RESIDUAL_GAIN_PER_ROW * histogram->total);
}

bool vi_residuals_reject_gaussian(const vi_context *cx, const vi_settings *settings,
                                  const vi_residuals *residuals, bool allows_skewness) {
  vi_histogram histogram;
  vi_build_histogram(cx, residuals->z_score, residuals->count, &histogram);
  if (histogram.max_magnitude > vi_get_outlier_threshold((size_t)histogram.total) + VI_GROSS_OUTLIER_MARGIN)
    return true;
  const vi_noise_choice family = allows_skewness ? VI_NOISE_SKEW_T : VI_NOISE_T;
  return is_gain_significant(&histogram, compute_gain_over_gaussian(&histogram, settings, family));
}

vi_status vi_test_skewness(vi_context *cx, const vi_settings *settings, const vi_approximation *symmetric,
                           vi_noise_choice skewed_family, vi_skewness_test *test) {
  VI_SCRATCH(scratch);
  const vi_site_block data = vi_get_data_block(symmetric);
  double *z_scores = vi_allocate_doubles(&scratch, data.row_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t i = 0; i < data.row_count; i++) {
    const double one_minus_leverage = fmax(1 - data.sites.precision[i] * data.sites.variance[i], 1e-9);
    const double variance =
        vi_square(vi_get_row_sigma(symmetric, i)) + data.sites.variance[i] / one_minus_leverage;
    z_scores[i] = data.sites.residual[i] / one_minus_leverage / sqrt(variance);
  }
  vi_histogram histogram;
  vi_hyperparameter_values skewed_values, symmetric_values;
  vi_build_histogram(cx, z_scores, data.row_count, &histogram);
  const double gain =
      vi_fit_histogram(&histogram, settings, skewed_family, &skewed_values) -
      vi_fit_histogram(&histogram, settings, symmetric->model->noise.family, &symmetric_values);
  *test = (vi_skewness_test){.is_significant = is_gain_significant(&histogram, gain),
                             .alpha = skewed_values.alpha,
                             .sigma_ratio = skewed_values.sigma[0] / symmetric_values.sigma[0]};
  return VI_OK;
}
