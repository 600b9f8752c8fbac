/* Sample moments, weighted quantiles, and the Shapiro-Francia and Jarque-Bera tests of normality:
 *
 *   W' = correlation(sorted values, normal scores)^2,   JB = (n / 6) (skewness^2 + (kurtosis - 3)^2 / 4). */
#include "stats/sample_statistics.h"

#include "base/policy.h"
#include "base/simd.h"
#include "stats/distributions.h"
#include "stats/order_statistics.h"
#include <float.h>
#include <math.h>
#include <stdlib.h>

/* Larger samples are thinned to this size before they are sorted. */
static constexpr int MAX_SORTED_COUNT = VI_MAX_SHAPIRO_FRANCIA_SIZE;

/* The floor of sigma is at least these fractions of the data's variation, and of their magnitude. */
static constexpr double MIN_RELATIVE_SIGMA = 1e-8;
static constexpr double MIN_RESOLVED_SIGMA = 16 * DBL_EPSILON;

/* An outlier raises a root-mean-square deviation to at most this multiple of the median one. */
static constexpr double MAX_RMS_OVER_MEDIAN = 1e3;

/* `value` is first, so that compare_doubles also sorts these. */
typedef struct {
  double value, weight;
} weighted_value;

static int compare_doubles(const void *a, const void *b) {
  const double x = *(const double *)a;
  const double y = *(const double *)b;
  return (x > y) - (x < y);
}

static vi_status thin_and_sort(vi_context *cx, vi_pool *pool, const double *values, size_t count,
                               double **sorted) {
  const size_t sorted_count = vi_min(count, MAX_SORTED_COUNT);
  *sorted = vi_allocate_doubles(pool, sorted_count);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < sorted_count; i++)
    (*sorted)[i] = values[i * count / sorted_count];
  qsort(*sorted, sorted_count, sizeof **sorted, compare_doubles);
  return VI_OK;
}

/* Sums the differences from the first value, which reduces rounding error and is exact for a constant sample.
 */
VI_VECTORISED static double compute_mean(const double *values, size_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < count; i++)
    sum += values[i] - values[0];
  return values[0] + sum / (double)count;
}

VI_VECTORISED void vi_compute_mean_and_sd(const double *values, size_t count, double *mean, double *sd) {
  const double sample_mean = compute_mean(values, count);
  double sum_of_squares = 0;
#pragma omp simd reduction(+ : sum_of_squares)
  for (size_t i = 0; i < count; i++)
    sum_of_squares += vi_square(values[i] - sample_mean);
  *mean = sample_mean;
  *sd = sqrt(sum_of_squares / (double)(count - 1));
}

void vi_compute_column_moments(vi_matrix a, double *mean, double *sd) {
  VI_PARALLEL_FOR(a.rows * a.cols, j, a.cols, 1,
                  vi_compute_mean_and_sd(vi_get_column(a, j), a.rows, &mean[j], &sd[j]));
}

VI_VECTORISED double vi_subtract_mean(double *values, size_t count) {
  const double mean = compute_mean(values, count);
  for (size_t i = 0; i < count; i++)
    values[i] -= mean;
  return mean;
}

/* Uses Royston's normal approximation to the null distribution of log(1 - W'). */
static double compute_shapiro_francia_p_value(const double *sorted, size_t count) {
  const double n = (double)count;
  const double mean = compute_mean(sorted, count);
  double cross_sum = 0, score_squares = 0, value_squares = 0;
  for (size_t i = 0; i < count; i++) {
    const double score = vi_student_quantile(((double)i + 0.625) / (n + 0.25), INFINITY);
    cross_sum += score * (sorted[i] - mean);
    score_squares += score * score;
    value_squares += vi_square(sorted[i] - mean);
  }
  const double null_mean = 1.0521 * (log(log(n)) - log(n)) - 1.2725;
  const double null_sd = 1.0308 - 0.26758 * (log(log(n)) + 2 / log(n));
  const double statistic = cross_sum * cross_sum / (score_squares * value_squares);
  return vi_student_cdf((null_mean - log(fmax(1 - statistic, 1e-300))) / null_sd, INFINITY);
}

/* JB is asymptotically chi-squared with 2 degrees of freedom, so the p-value is exp(-JB / 2). */
static double compute_jarque_bera_p_value(const double *values, size_t count) {
  const double n = (double)count;
  const double mean = compute_mean(values, count);
  double m2 = 0, m3 = 0, m4 = 0; /* central moments */
  for (size_t i = 0; i < count; i++) {
    const double deviation = values[i] - mean;
    const double square = deviation * deviation;
    m2 += square / n;
    m3 += square * deviation / n;
    m4 += square * square / n;
  }
  const double skewness_squared = m3 * m3 / pow(m2, 3);
  const double excess_kurtosis = m4 / (m2 * m2) - 3;
  return exp(-n / 12 * (skewness_squared + vi_square(excess_kurtosis) / 4));
}

vi_status vi_test_normality(vi_context *cx, const double *values, size_t count, double *p_value) {
  VI_SCRATCH(scratch);
  *p_value = 1;
  if (count > VI_MAX_SHAPIRO_FRANCIA_SIZE) {
    *p_value = compute_jarque_bera_p_value(values, count);
  } else if (count >= VI_MIN_SHAPIRO_FRANCIA_SIZE) {
    double *sorted;
    VI_TRY(thin_and_sort(cx, &scratch, values, count, &sorted));
    *p_value = compute_shapiro_francia_p_value(sorted, count);
  }
  return VI_OK;
}

vi_status vi_detect_quantisation_step(vi_context *cx, const double *values, size_t count, double *step) {
  VI_SCRATCH(scratch);
  double *sorted;
  VI_TRY(thin_and_sort(cx, &scratch, values, count, &sorted));
  const size_t sorted_count = vi_min(count, MAX_SORTED_COUNT);
  size_t tie_count = 0;
  double min_difference = INFINITY;
  for (size_t i = 1; i < sorted_count; i++) {
    tie_count += sorted[i] == sorted[i - 1];
    if (sorted[i] > sorted[i - 1])
      min_difference = fmin(min_difference, sorted[i] - sorted[i - 1]);
  }
  bool is_quantised = VI_MAX_VALUES_PER_TIE * tie_count >= sorted_count &&
                      sorted_count - tie_count >= VI_MIN_QUANTISATION_LEVELS;
  for (size_t i = 1; is_quantised && i < sorted_count; i++)
    is_quantised = fabs(remainder(sorted[i] - sorted[i - 1], min_difference)) <= 1e-3 * min_difference;
  *step = is_quantised ? min_difference : 0;
  return VI_OK;
}

static double measure_deviation(const vi_context *cx, const double *values, size_t count, double centre,
                                double *workspace) {
  size_t nonzero_count = 0;
  for (size_t i = 0; i < count; i++)
    if (values[i] != centre)
      workspace[nonzero_count++] = fabs(values[i] - centre);
  double sums[] = {vi_dot(workspace, workspace, nonzero_count), (double)count};
  vi_allreduce_sum(cx, sums, 2);
  const double median = vi_allreduce_max(cx, nonzero_count ? vi_select_median(workspace, nonzero_count) : 0);
  return fmin(sqrt(sums[0] / sums[1]), MAX_RMS_OVER_MEDIAN * median);
}

vi_status vi_measure_data_scales(vi_context *cx, const double *values, size_t count, vi_data_scales *scales) {
  VI_SCRATCH(scratch);
  double *workspace = vi_clone_matrix(&scratch, vi_as_column(values, count)).values;
  VI_TRY(vi_check_allocation(cx, &scratch));
  double step;
  VI_TRY(vi_detect_quantisation_step(cx, values, count, &step));
  const double min_step = -vi_allreduce_max(cx, count ? -step : -INFINITY);
  const double median = vi_allreduce_max(cx, count ? vi_select_median(workspace, count) : -INFINITY);
  scales->magnitude = measure_deviation(cx, values, count, 0, workspace);
  scales->variation = measure_deviation(cx, values, count, median, workspace);
  const double numerical_floor =
      fmax(MIN_RELATIVE_SIGMA * scales->variation, MIN_RESOLVED_SIGMA * scales->magnitude);
  scales->min_sigma = fmax(numerical_floor, min_step / sqrt(12));
  return VI_OK;
}

/* Interpolates linearly, with half of each point's weight counted below the point. */
static double compute_weighted_quantile(const weighted_value *sorted, size_t count, double probability) {
  double remaining = probability - sorted[0].weight / 2;
  size_t i = 0;
  for (; i + 1 < count && remaining > (sorted[i].weight + sorted[i + 1].weight) / 2; i++)
    remaining -= (sorted[i].weight + sorted[i + 1].weight) / 2;
  double offset = 0;
  if (i + 1 < count && remaining > 0)
    offset =
        (sorted[i + 1].value - sorted[i].value) * 2 * remaining / (sorted[i].weight + sorted[i + 1].weight);
  return sorted[i].value + offset;
}

vi_status vi_summarise_weighted_sample(vi_context *cx, const double *values, const double *weights,
                                       size_t count, double (*transform)(double), double level,
                                       vi_summary *summary) {
  VI_SCRATCH(scratch);
  weighted_value *sorted = vi_allocate(&scratch, count, sizeof *sorted);
  VI_TRY(vi_check_allocation(cx, &scratch));
  double mean = 0;
  for (size_t i = 0; i < count; i++) {
    sorted[i] = (weighted_value){.value = values[i], .weight = weights[i]};
    mean += weights[i] * transform(values[i]);
  }
  double variance = 0;
  for (size_t i = 0; i < count; i++)
    variance += weights[i] * vi_square(transform(values[i]) - mean);
  qsort(sorted, count, sizeof *sorted, compare_doubles);
  *summary = (vi_summary){.name = summary->name,
                          .mean = mean,
                          .sd = sqrt(variance),
                          .lower = transform(compute_weighted_quantile(sorted, count, 0.5 - level / 2)),
                          .median = transform(compute_weighted_quantile(sorted, count, 0.5)),
                          .upper = transform(compute_weighted_quantile(sorted, count, 0.5 + level / 2))};
  return VI_OK;
}

vi_status vi_summarise_draws(vi_context *cx, const double *draws, size_t count, double level,
                             vi_summary *summary) {
  VI_SCRATCH(scratch);
  double *copy = vi_clone_matrix(&scratch, vi_as_column(draws, count)).values;
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_compute_mean_and_sd(draws, count, &summary->mean, &summary->sd);
  summary->median = vi_compute_quantile(copy, count, 0.5);
  summary->lower = vi_compute_quantile(copy, count, 0.5 - level / 2);
  summary->upper = vi_compute_quantile(copy, count, 0.5 + level / 2);
  return VI_OK;
}
