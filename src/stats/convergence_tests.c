/* Geweke's test, the Heidelberger-Welch test and the spectral effective sample size. Each uses
 *
 *   var(mean of n draws) = S(0) / n,   S(0) = innovation variance / (1 - sum_k phi_k)^2,
 *
 * where S(0) is the spectral density at frequency 0 of an autoregression with coefficients phi_k. */
#include "stats/convergence_tests.h"

#include "base/policy.h"
#include "stats/autocovariance.h"
#include "stats/distributions.h"
#include "stats/sample_statistics.h"
#include <math.h>

static constexpr int MAX_AR_ORDER = 100;

/* The statistics of a contiguous segment of one chain. */
typedef struct {
  double count, mean, variance;
  double spectral_density; /* S(0) */
} segment_statistics;

/* Returns S(0) of the autoregression with the minimum AIC, fitted by the Levinson-Durbin recursion. */
static double estimate_spectral_density(const double *covariance, size_t max_order, double count) {
  double phi[MAX_AR_ORDER + 1];
  double innovation_variance = covariance[0];
  double one_minus_phi_sum = 1;
  double min_aic = INFINITY;
  double spectral_density = 0;
  for (size_t order = 0; order <= max_order && innovation_variance > 0; order++) {
    const double aic = count * log(innovation_variance) + 2 * (double)order;
    if (aic < min_aic) {
      min_aic = aic;
      const double dof = count - (double)order - 1;
      spectral_density = innovation_variance * count / (dof * one_minus_phi_sum * one_minus_phi_sum);
    }
    double reflection = covariance[order + 1];
    for (size_t k = 1; k <= order; k++)
      reflection -= phi[k] * covariance[order + 1 - k];
    reflection /= innovation_variance;
    for (size_t left = 1, right = order; left <= right; left++, right--) {
      const double left_phi = phi[left];
      const double right_phi = phi[right];
      phi[left] = left_phi - reflection * right_phi;
      phi[right] = right_phi - reflection * left_phi;
    }
    phi[vi_min(order + 1, MAX_AR_ORDER)] = reflection;
    innovation_variance *= 1 - reflection * reflection;
    one_minus_phi_sum *= 1 - reflection;
  }
  return spectral_density;
}

/* Tests whether a linear trend explains the series exactly. Unlike coda's, the test is scale-invariant. */
static bool is_linear(const double *centred, size_t count, double sum_of_squares) {
  const double n = (double)count;
  double moment = 0;
  for (size_t i = 0; i < count; i++)
    moment += centred[i] * (double)i;
  const double explained = 12 * moment * moment / (n * (n * n - 1));
  return sum_of_squares - explained <= 1e-13 * sum_of_squares;
}

/* `centred` receives the values minus their mean. */
static vi_status summarise_segment(vi_context *cx, const double *values, size_t count, double *centred,
                                   segment_statistics *out) {
  const double n = (double)count;
  const size_t max_order = vi_min(count - 1, (size_t)(10 * log10(n)));
  double covariance[MAX_AR_ORDER + 2];
  vi_copy_matrix(vi_as_column(values, count), vi_as_column(centred, count));
  const double mean = vi_subtract_mean(centred, count);
  VI_TRY(vi_compute_autocovariance(cx, vi_as_column(centred, count), max_order + 2, covariance));
  *out = (segment_statistics){.count = n, .mean = mean, .variance = covariance[0] * n / (n - 1)};
  if (!is_linear(centred, count, n * covariance[0]))
    out->spectral_density = estimate_spectral_density(covariance, max_order, n);
  return VI_OK;
}

/* Compares the mean of the first 10% of the chain with that of the last 50%. */
static vi_status run_geweke_test(vi_context *cx, const double *chain, size_t length, double *workspace,
                                 double *z_score) {
  const double last_index = (double)length - 1;
  const size_t early_count = (size_t)ceil(1 + 0.1 * last_index);
  const size_t late_start = (size_t)floor(last_index / 2);
  segment_statistics early, late;
  VI_TRY(summarise_segment(cx, chain, early_count, workspace, &early));
  VI_TRY(summarise_segment(cx, chain + late_start, length - late_start, workspace, &late));
  const double variance = early.spectral_density / early.count + late.spectral_density / late.count;
  *z_score = (early.mean - late.mean) / sqrt(variance);
  return VI_OK;
}

/* For a stationary series, the scaled partial sums converge to a Brownian bridge. */
static double compute_cramer_von_mises_statistic(const double *centred, size_t count,
                                                 double spectral_density) {
  double partial_sum = 0;
  double sum_of_squares = 0;
  for (size_t i = 0; i < count; i++) {
    partial_sum += centred[i];
    sum_of_squares += vi_square(partial_sum);
  }
  return sum_of_squares / (vi_square((double)count) * spectral_density);
}

/* Discards the first 0%, 10%, ... of the chain, up to half, until the remainder passes the stationarity test.
 */
static vi_status run_heidelberger_welch_test(vi_context *cx, const double *chain, size_t length,
                                             double *workspace, vi_chain_tests *tests) {
  const size_t middle = (length + 1) / 2 - 1;
  segment_statistics second_half, retained;
  VI_TRY(summarise_segment(cx, chain + middle, length - middle, workspace, &second_half));
  for (size_t tenths = 0; !tests->stationary && 10 + tenths * length <= 5 * length; tenths++) {
    tests->start = (tenths * length + 9) / 10;
    const size_t count = length - tests->start;
    VI_TRY(summarise_segment(cx, chain + tests->start, count, workspace, &retained));
    const double statistic =
        compute_cramer_von_mises_statistic(workspace, count, second_half.spectral_density);
    tests->p_value = vi_cramer_von_mises_p_value(statistic);
    tests->stationary = tests->p_value > VI_STATIONARITY_TEST_LEVEL;
    tests->mean = tests->stationary ? retained.mean : NAN;
    tests->half_width = tests->stationary ? 1.96 * sqrt(retained.spectral_density / retained.count) : NAN;
  }
  return VI_OK;
}

/* Fills `tests`, and adds the chain's autocorrelation and effective sample size to `diagnosis`. */
static vi_status test_chain(vi_context *cx, const double *chain, size_t length, double *workspace,
                            vi_diagnosis *diagnosis, vi_chain_tests *tests) {
  segment_statistics whole;
  double covariance[VI_LAGS + 1];
  VI_TRY(summarise_segment(cx, chain, length, workspace, &whole));
  VI_TRY(vi_compute_autocovariance(cx, vi_as_column(workspace, length), VI_LAGS + 1, covariance));
  for (size_t lag = 0; lag <= VI_LAGS; lag++)
    diagnosis->autocorrelation[lag] += lag < length ? covariance[lag] / covariance[0] : NAN;
  *tests = (vi_chain_tests){};
  if (whole.spectral_density > 0)
    tests->spectral_ess = whole.count * whole.variance / whole.spectral_density;
  diagnosis->spectral_ess += tests->spectral_ess;
  VI_TRY(run_geweke_test(cx, chain, length, workspace, &tests->geweke));
  return run_heidelberger_welch_test(cx, chain, length, workspace, tests);
}

vi_status vi_diagnose_variable(vi_context *cx, const vi_rank_normaliser *normaliser, const double *draws,
                               vi_diagnosis *diagnosis, vi_chain_tests *tests) {
  VI_SCRATCH(scratch);
  const size_t length = normaliser->chain_length;
  const size_t count = length * normaliser->chain_count;
  const vi_matrix scaled = vi_clone_matrix(&scratch, vi_as_column(draws, count));
  double *workspace = vi_allocate_doubles(&scratch, length);
  VI_TRY(vi_check_allocation(cx, &scratch));
  /* Centre and scale the draws, so that their squares neither overflow nor underflow. */
  const double mean = vi_subtract_mean(scaled.values, count);
  const double scale = fmax(vi_compute_max_abs(scaled), 1e-300);
  vi_scale_matrix(scaled, 1 / scale);
  const double sd = scale * sqrt(vi_sum_squares(scaled) / (double)(count - 1));
  *diagnosis = (vi_diagnosis){.name = diagnosis->name, .mean = mean, .sd = sd, .chains = tests};
  for (size_t chain = 0; chain < normaliser->chain_count; chain++) {
    vi_chain_tests *result = &tests[chain];
    VI_TRY(test_chain(cx, scaled.values + chain * length, length, workspace, diagnosis, result));
    result->mean = mean + scale * result->mean;
    result->half_width *= scale;
    result->precise = result->half_width <= VI_MAX_RELATIVE_HALF_WIDTH * fabs(result->mean);
  }
  vi_scale_matrix(vi_as_column(diagnosis->autocorrelation, VI_LAGS + 1), 1 / (double)normaliser->chain_count);
  return vi_compute_rhat_and_ess(cx, normaliser, draws, &diagnosis->mixing);
}

typedef struct {
  vi_rank_normaliser normaliser;
  vi_matrix draws;
  vi_diagnosis *diagnoses;
  vi_chain_tests *tests;
} diagnosis_task;

static vi_status diagnose_column(vi_context *cx, void *state, size_t j) {
  const diagnosis_task *task = state;
  return vi_diagnose_variable(cx, &task->normaliser, vi_get_column(task->draws, j), &task->diagnoses[j],
                              task->tests + j * task->normaliser.chain_count);
}

vi_status vi_diagnose_variables(vi_context *cx, vi_pool *pool, vi_matrix draws, size_t chain_count,
                                const char *const *names, const vi_diagnosis **diagnoses) {
  VI_SCRATCH(scratch);
  diagnosis_task task = {.draws = draws,
                         .diagnoses = VI_NEW(pool, vi_diagnosis, draws.cols),
                         .tests = VI_NEW(pool, vi_chain_tests, draws.cols * chain_count)};
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_create_rank_normaliser(cx, &scratch, draws.rows / chain_count, chain_count, &task.normaliser));
  for (size_t j = 0; j < draws.cols; j++)
    task.diagnoses[j].name = names[j];
  VI_TRY(vi_run_parallel_tasks(cx, draws.cols, diagnose_column, &task));
  *diagnoses = task.diagnoses;
  return VI_OK;
}
