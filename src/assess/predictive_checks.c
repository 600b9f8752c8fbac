#include "assess/predictive_checks.h"

#include "base/policy.h"
#include "stats/order_statistics.h"
#include "stats/residual_checks.h"
#include "stats/sample_statistics.h"
#include <math.h>

static constexpr size_t MAX_CHECK_COUNT = 9;
static constexpr size_t MEDIAN_SAMPLE_SIZE = 251;

/* Fitted values are rounded to this fraction of their sd before they are binned. Equal ones otherwise differ
 * by rounding errors that depend on the residual. */
static constexpr double FITTED_RESOLUTION = 1e-3;

static const char MISFIT_CHECK_NAME[] = "misfit";
static const char OUTLIER_CHECK_NAME[] = "outliers";

typedef struct {
  vi_solution *solution;
  const vi_residuals *residuals;
  vi_checked_data data;
  bool has_counts, is_fit_exact;
  double outlier_threshold, fitted_mean, fitted_sd;
  double *observed, *fitted; /* of the whitened rows, in the data's units; logarithms with log errors */
  vi_predictive_check *checks;
  size_t check_count;
} check_state;

/* Records a check, unless its statistic is NaN. Returns true if it failed. */
static bool record_check(check_state *state, const char *name, vi_residual_test test) {
  if (isnan(test.statistic))
    return false;
  state->checks[state->check_count++] =
      (vi_predictive_check){.name = name, .statistic = test.statistic, .passed = !test.is_rejected};
  return test.is_rejected;
}

#define WARN(state, ...)                                                                                     \
  vi_append_warning((state)->solution->pool, &(state)->solution->fit.warnings, __VA_ARGS__)

static size_t get_row_number(const check_state *state, size_t index) {
  return vi_get_row_number(state->solution->model, vi_get_source_row(state->solution->whitening, index));
}

static bool is_outlier(const check_state *state, size_t index) {
  return fabs(state->residuals->z_score[index]) > state->outlier_threshold;
}

/* Under white Gaussian noise, the residual is the leave-one-out residual times 1 - leverage, which needs no
 * product with H. A large problem takes that for any noise, although its error is then correlated with the
 * residual. */
static vi_status compute_fitted_values(vi_context *cx, check_state *state) {
  VI_SCRATCH(scratch);
  const vi_solution *solution = state->solution;
  const vi_residuals *residuals = state->residuals;
  const bool is_gaussian = solution->family == VI_NOISE_GAUSSIAN;
  const bool needs_moments = solution->correlated || solution->model->covariance.values || solution->point ||
                             (!is_gaussian && !solution->model->system);
  state->is_fit_exact = needs_moments || is_gaussian;
  const vi_matrix moments =
      vi_allocate_matrix(&scratch, needs_moments ? solution->whitening->source_rows : 0, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (needs_moments)
    VI_TRY(vi_compute_fitted_moments(cx, solution, moments));
  for (size_t i = 0; i < residuals->count; i++) {
    const size_t row = vi_get_source_row(solution->whitening, i);
    state->observed[i] = solution->log_data ? solution->log_data[row] : state->data.values[row];
    if (needs_moments) {
      state->fitted[i] = solution->log_data ? log(moments.values[row]) : moments.values[row];
    } else {
      const bool is_ignored = residuals->is_heavy_tailed && is_outlier(state, i);
      const double shrinkage = is_ignored ? 1 : 1 + residuals->prediction_variance[i];
      state->fitted[i] =
          state->observed[i] -
          residuals->loo_residual[i] / (shrinkage * vi_get_whitening_scale(state->solution->whitening, i));
    }
    if (!isfinite(state->fitted[i]))
      state->fitted[i] = state->observed[i];
  }
  vi_compute_mean_and_sd(state->fitted, residuals->count, &state->fitted_mean, &state->fitted_sd);
  return VI_OK;
}

/* ---- The misfit beside that of a constant ---- */

static double estimate_median(const double *values, size_t count) {
  double sample[MEDIAN_SAMPLE_SIZE];
  const size_t sample_size = vi_min(count, MEDIAN_SAMPLE_SIZE);
  for (size_t k = 0; k < sample_size; k++)
    sample[k] = values[k * count / sample_size];
  return vi_select_median(sample, sample_size);
}

static void check_misfit(check_state *state) {
  const size_t count = state->residuals->count;
  const double median = estimate_median(state->observed, count);
  double misfit = 0, constant_misfit = 0;
  for (size_t i = 0; i < count; i++) {
    misfit +=
        vi_get_whitening_scale(state->solution->whitening, i) * fabs(state->observed[i] - state->fitted[i]);
    constant_misfit +=
        vi_get_whitening_scale(state->solution->whitening, i) * fabs(state->observed[i] - median);
  }
  /* The median of sparse or skewed data lies closer to them than their expectation does. */
  const bool is_skewed = state->has_counts || state->residuals->is_skewed;
  const double ratio = constant_misfit > 0 ? misfit / constant_misfit : NAN;
  const double limit = (is_skewed ? 2 : 1) * VI_MAX_MISFIT_RATIO + 2 / sqrt((double)count);
  if (record_check(state, MISFIT_CHECK_NAME,
                   (vi_residual_test){.statistic = ratio, .is_rejected = ratio > limit}))
    WARN(state,
         "the residuals are %.3g times those of a constant: the model cannot follow the data; check the "
         "kernel or formula, its start, the bounds and the data's sign, or add a background",
         ratio);
}

/* ---- Runs ---- */

/* A sign counts as one bit, or less where it is nearly certain: a count of 0 has the probability exp(-rate),
 * and the score sqrt(2 rate). */
static vi_status check_runs(vi_context *cx, check_state *state) {
  VI_SCRATCH(scratch);
  const vi_residuals *residuals = state->residuals;
  const bool has_fair_signs = !state->has_counts && !residuals->is_skewed;
  double *sign_bits = vi_allocate_doubles(&scratch, has_fair_signs ? 0 : residuals->count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t i = 0; !has_fair_signs && i < residuals->count; i++)
    sign_bits[i] = state->has_counts ? fmin(vi_square(residuals->z_score[i]) / (2 * M_LN2), 1)
                                     : 1 / VI_SKEWED_SIGN_RUN_FACTOR;
  const vi_residual_test test =
      vi_test_longest_run(residuals->z_score, has_fair_signs ? nullptr : sign_bits, residuals->count);
  if (record_check(state, "runs", test))
    WARN(state,
         "the residuals of rows %zu to %zu all have one sign: the kernel or formula may be wrong, a "
         "background missing, or the noise correlated",
         get_row_number(state, test.first), get_row_number(state, test.last));
  return VI_OK;
}

/* ---- Trends and the spectrum of the inliers ---- */

typedef struct {
  double *scores, *fitted, *positions;
  size_t count;
} inlier_series;

/* The score of a row of high leverage tests the prior and not the noise. That of a low count has neither zero
 * mean nor unit variance. */
static bool is_score_standard(const check_state *state, size_t index) {
  const vi_residuals *residuals = state->residuals;
  if (!(fabs(residuals->z_score[index]) <= state->outlier_threshold) ||
      residuals->prediction_variance[index] > VI_MAX_CHECKED_PREDICTION_VARIANCE)
    return false;
  return !state->has_counts || state->fitted[index] >= VI_MIN_CHECKED_COUNT * state->data.gain;
}

static vi_status select_inliers(vi_context *cx, vi_pool *pool, const check_state *state,
                                inlier_series *series) {
  const vi_residuals *residuals = state->residuals;
  const double *positions = state->data.positions;
  *series = (inlier_series){.scores = vi_allocate_doubles(pool, residuals->count),
                            .fitted = vi_allocate_doubles(pool, residuals->count),
                            .positions = positions ? vi_allocate_doubles(pool, residuals->count) : nullptr};
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < residuals->count; i++) {
    if (!is_score_standard(state, i))
      continue;
    if (positions)
      series->positions[series->count] = positions[vi_get_source_row(state->solution->whitening, i)];
    series->fitted[series->count] =
        floor((state->fitted[i] - state->fitted_mean) / (FITTED_RESOLUTION * state->fitted_sd) + M_SQRT1_2);
    series->scores[series->count++] = residuals->z_score[i];
  }
  if (series->count > 0 && (state->has_counts || residuals->is_skewed))
    vi_subtract_mean(series->scores, series->count);
  return VI_OK;
}

/* False if the fitted values vary little more than the noise that they absorb, with which the residuals are
 * correlated. */
static bool has_fitted_signal(const check_state *state) {
  const size_t count = state->residuals->count;
  double squared_misfit = 0;
  for (size_t i = 0; i < count; i++)
    squared_misfit += is_outlier(state, i) ? 0 : vi_square(state->observed[i] - state->fitted[i]);
  return vi_square(state->fitted_sd * (double)count) >
         VI_MIN_FITTED_VARIANCE_RATIO * state->solution->fit.dof * squared_misfit;
}

static void check_scale(check_state *state, const inlier_series *series, bool has_signal) {
  const vi_residual_test by_position = vi_test_scale_trend(series->scores, series->positions, series->count);
  const vi_residual_test by_value = has_signal
                                        ? vi_test_scale_trend(series->scores, series->fitted, series->count)
                                        : (vi_residual_test){.statistic = NAN};
  if (record_check(state, "scale_by_value", by_value))
    WARN(state,
         "the size of the residuals changes %.2g-fold with the fitted value, so some error bars are too "
         "narrow: the noise may grow with the signal, or the model fit the largest values badly",
         by_value.statistic);
  if (record_check(state, "scale_by_position", by_position))
    WARN(state,
         "the size of the residuals changes %.2g-fold along the data, so some error bars are too narrow: "
         "the noise level may vary, or the model fit one part badly; a sigma or noise-group column "
         "describes varying noise, and so does --scale-model smooth",
         by_position.statistic);
}

static vi_status check_inliers(vi_context *cx, check_state *state) {
  VI_SCRATCH(scratch);
  inlier_series series;
  VI_TRY(select_inliers(cx, &scratch, state, &series));
  const bool has_signal = state->is_fit_exact && has_fitted_signal(state);
  const vi_residual_test spectrum = vi_test_low_frequency_power(series.scores, series.count);
  if (record_check(state, "spectrum", spectrum))
    WARN(state,
         "the residuals have %.2g times the low-frequency power of white noise: the model misses a slow "
         "feature or a background, or the noise drifts",
         spectrum.statistic);
  if (has_signal &&
      record_check(state, "trend", vi_test_mean_trend(series.scores, series.fitted, series.count)))
    WARN(state, "the mean of the residuals depends on the fitted value: the formula may have the wrong "
                "shape, or the detector a nonlinear response");
  check_scale(state, &series, has_signal);
  return VI_OK;
}

/* Unrounded data that pile up at their minimum were clipped there, usually at zero. */
static vi_status check_clipping(vi_context *cx, check_state *state, bool *is_clipped) {
  const size_t count = state->residuals->count;
  double minimum = INFINITY, step = 0;
  size_t tie_count = 0;
  for (size_t i = 0; i < count; i++) {
    tie_count = state->observed[i] < minimum ? 1 : tie_count + (state->observed[i] == minimum);
    minimum = state->observed[i] < minimum ? state->observed[i] : minimum;
  }
  const double fraction = (double)tie_count / (double)count;
  const bool has_ties = tie_count >= VI_MIN_CLIPPED_RUN && fraction >= 1.0 / VI_MAX_VALUES_PER_TIE;
  if (has_ties)
    VI_TRY(vi_detect_quantisation_step(cx, state->observed, count, &step));
  const vi_residual_test test = {.statistic = fraction, .is_rejected = has_ties && step == 0};
  *is_clipped = record_check(state, "clipping", test);
  if (*is_clipped)
    WARN(state,
         "%zu data equal their minimum, %g, exactly: if they were clipped or filled in, they bias the fit "
         "and its sigma; use the original values, or mark them as missing",
         tie_count, minimum);
  return VI_OK;
}

/* Without a free scale, excess variance does not widen the error bars. Low counts have scores of less than
 * unit variance, so the test is one-sided. */
static void check_dispersion(check_state *state) {
  const vi_residuals *residuals = state->residuals;
  const bool skips_outliers = residuals->is_heavy_tailed ||
                              (state->solution->has_working_weights && state->solution->is_selected_by_tests);
  const double count = (double)residuals->count;
  double squares = 0;
  for (size_t i = 0; i < residuals->count; i++)
    squares += skips_outliers && is_outlier(state, i) ? 1 : vi_square(residuals->z_score[i]);
  const double rms = sqrt(squares / count);
  const bool is_rejected = log(rms) > log(VI_MAX_SIGMA_RATIO) + VI_SIGMA_RATIO_Z_SCORE / sqrt(2 * count);
  if (record_check(state, "dispersion", (vi_residual_test){.statistic = rms, .is_rejected = is_rejected}))
    WARN(state,
         "the data are overdispersed: the residuals are %.3g times the size of %s noise, so the error bars "
         "are too narrow; check --gain, --read-noise and the model",
         rms, vi_get_noise_name(state->solution->family));
}

/* ---- Outliers ---- */

/* True if the outliers are so concentrated at the largest fitted values that chance cannot explain it. Each
 * run of consecutive outliers counts once. */
static bool are_outliers_at_peak(const check_state *state) {
  const size_t count = state->residuals->count;
  double min_fitted = INFINITY, run_count = 0, larger_count = 0;
  for (size_t i = 0; i < count; i++) {
    if (!is_outlier(state, i))
      continue;
    min_fitted = fmin(min_fitted, state->fitted[i]);
    const double *z_score = state->residuals->z_score;
    run_count += i == 0 || !is_outlier(state, i - 1) || z_score[i] * z_score[i - 1] < 0;
  }
  for (size_t i = 0; i < count; i++)
    larger_count += state->fitted[i] >= min_fitted;
  return run_count >= VI_MIN_OUTLIER_RUN &&
         pow(larger_count / (double)count, run_count) < VI_CHECK_SIGNIFICANCE;
}

/* True if `neighbour` exists, and continues the misfit of the outlier at `end`. */
static bool continues_misfit(const check_state *state, size_t end, size_t neighbour) {
  const double *z_score = state->residuals->z_score;
  return neighbour < state->residuals->count &&
         z_score[neighbour] * copysign(1, z_score[end]) > VI_GRADUAL_ONSET_Z_SCORE;
}

/* Finds a run of outliers of one sign that lies at an end of the data, or begins and ends gradually. A burst
 * of gross errors is abrupt. */
static bool find_systematic_run(const check_state *state, size_t *first, size_t *last) {
  const size_t count = state->residuals->count;
  for (*first = 0; *first < count; *first = *last + 1) {
    *last = *first;
    if (!is_outlier(state, *first))
      continue;
    while (continues_misfit(state, *last, *last + 1) && is_outlier(state, *last + 1))
      ++*last;
    const bool is_at_edge = *first == 0 || *last + 1 == count;
    const bool is_gradual =
        continues_misfit(state, *first, *first - 1) && continues_misfit(state, *last, *last + 1);
    if (*last - *first + 1 >= VI_MIN_OUTLIER_RUN && (is_at_edge || is_gradual))
      return true;
  }
  return false;
}

/* Returns true if it appended a warning. */
static bool warn_of_outliers(check_state *state, size_t outlier_count, size_t count) {
  const vi_solution *solution = state->solution;
  size_t first, last;
  if (!state->residuals->is_heavy_tailed && !vi_is_noise_selected(solution))
    WARN(state, "the data hold outliers, which %s noise does not allow for; the default method and noise do",
         vi_get_noise_name(solution->family));
  else if (!solution->model->unordered && find_systematic_run(state, &first, &last))
    WARN(state,
         "rows %zu to %zu are outliers of one sign: the model may miss a feature or a background there, or "
         "the measurement has a transient",
         get_row_number(state, first), get_row_number(state, last));
  else if (are_outliers_at_peak(state))
    WARN(state, "the outliers lie at the largest fitted values: the noise may grow with the signal, the "
                "detector saturate, or the model be too smooth there");
  else if ((double)outlier_count > VI_MAX_OUTLIER_FRACTION * (double)count)
    WARN(state,
         "%zu of the %zu data are outliers, and have almost no weight: unless they are known to be corrupt, "
         "the model or the noise level is wrong for them",
         outlier_count, count);
  else
    return false;
  return true;
}

/* The statistic is the fraction of outliers. A complex datum is an outlier if either of its parts is. */
static void check_outliers(check_state *state) {
  const size_t imaginary_offset = state->solution->model->stacked ? state->residuals->count / 2 : 0;
  const size_t count = state->residuals->count - imaginary_offset;
  size_t outlier_count = 0;
  for (size_t i = 0; i < count; i++)
    outlier_count += is_outlier(state, i) || is_outlier(state, i + imaginary_offset);
  const bool is_rejected = outlier_count > 0 && warn_of_outliers(state, outlier_count, count);
  record_check(
      state, OUTLIER_CHECK_NAME,
      (vi_residual_test){.statistic = (double)outlier_count / (double)count, .is_rejected = is_rejected});
}

vi_status vi_run_predictive_checks(vi_context *cx, vi_solution *solution, vi_checked_data data,
                                   vi_verdict *verdict) {
  VI_SCRATCH(scratch);
  const vi_residuals *residuals = &solution->fit.residuals;
  if (solution->noise_free || residuals->count == 0)
    return VI_OK;
  check_state state = {.solution = solution,
                       .residuals = residuals,
                       .data = data,
                       .has_counts = !vi_has_free_scale(vi_get_likelihood(solution->family)),
                       .outlier_threshold = vi_get_outlier_threshold(residuals->global_count),
                       .observed = vi_allocate_doubles(&scratch, residuals->count),
                       .fitted = vi_allocate_doubles(&scratch, residuals->count),
                       .checks = VI_NEW(solution->pool, vi_predictive_check, MAX_CHECK_COUNT)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, solution->pool));
  VI_TRY(compute_fitted_values(cx, &state));
  if (residuals->count >= VI_MIN_SCREENED_ROWS)
    check_misfit(&state);
  bool is_clipped = false;
  if (!state.has_counts)
    VI_TRY(check_clipping(cx, &state, &is_clipped));
  if (!data.is_rounding_dominated && !is_clipped) { /* Such errors are a function of the signal. */
    VI_TRY(check_runs(cx, &state));
    VI_TRY(check_inliers(cx, &state));
  }
  if (state.has_counts)
    check_dispersion(&state);
  check_outliers(&state);
  verdict->checks = state.checks;
  verdict->check_count = state.check_count;
  return vi_check_allocation(cx, solution->pool);
}

/* ---- The verdict ---- */

/* Returns why the method understates the error bars of this model, or nullptr. */
static const char *get_method_caveat(const vi_solution *solution, int method) {
  if (method == VI_REFINED || method == VI_MCMC)
    return nullptr;
  if (method == VI_VB) {
    if (solution->family == VI_NOISE_GAUSSIAN && !vi_has_prior_factors(solution->model))
      return nullptr;
    return "with this model, the error bars of vb are often too narrow; the default method corrects them";
  }
  if (solution->model->prior.penalty.rank == 0 && !solution->model->bounds.low)
    return nullptr;
  return "this method's error bars treat the regularisation weight as known, and ignore any bounds; the "
         "default method accounts for both";
}

static bool is_failure_severe(const vi_predictive_check *check) {
  const bool ignores_most_data = check->name == OUTLIER_CHECK_NAME && check->statistic > 0.5;
  return !check->passed && (check->name == MISFIT_CHECK_NAME || ignores_most_data);
}

void vi_update_verdict(const vi_solution *solution, const vi_settings *settings, size_t benign_warning_count,
                       vi_verdict *verdict) {
  static const char *const NAMES[] = {
      [VI_VERDICT_OK] = "ok", [VI_VERDICT_WARNING] = "warning", [VI_VERDICT_FAILURE] = "failure"};
  bool has_failed = !solution->fit.converged;
  for (const vi_predictive_check *check = verdict->checks; check < verdict->checks + verdict->check_count;
       check++)
    has_failed = has_failed || is_failure_severe(check);
  verdict->caveat = get_method_caveat(solution, settings->method);
  const bool has_warning = verdict->caveat || solution->fit.warnings.count > benign_warning_count;
  verdict->level = has_warning ? VI_VERDICT_WARNING : VI_VERDICT_OK;
  if (has_failed)
    verdict->level = VI_VERDICT_FAILURE;
  verdict->name = NAMES[verdict->level];
}
