#include "driver/counts.h"

#include "stats/distributions.h"

/* Every larger double is close to an integer. */
static constexpr double MAX_COUNT = 1e14;

/* No rate is below this many counts, so that no row's weight is unbounded. */
static constexpr double MIN_RATE = 0.02;

/* From this rate on, the deviance has a mean within 15% of 1. */
static constexpr double MIN_TESTED_RATE = 2;

/* Errors far below those of counts rule them out, however few rows there are. */
static constexpr double MIN_DISPERSION_ROOT = 0.2;

/* A sigma that was printed with three digits has a square within this fraction of the count. */
static constexpr double COUNT_SIGMA_TOLERANCE = 0.02;

bool vi_are_counts(const vi_context *cx, vi_matrix data) {
  double max_count = 0;
  for (size_t i = 0; isfinite(max_count) && i < data.rows; i++) {
    const double value = VI_AT(data, i, 0);
    const bool is_other = value < -0.5 || fabs(value - round(value)) > 1e-6;
    max_count = is_other ? INFINITY : fmax(max_count, round(value));
  }
  max_count = vi_allreduce_max(cx, max_count);
  return max_count > 0 && max_count < MAX_COUNT;
}

bool vi_are_count_sigmas(const vi_context *cx, vi_matrix data, const double *sigmas) {
  bool has_other = false;
  for (size_t i = 0; !has_other && i < data.rows; i++) {
    const double count = VI_AT(data, i, 0);
    const double variance = vi_square(sigmas[i]);
    has_other = sigmas[i] < 0 || variance < count * (1 - COUNT_SIGMA_TOLERANCE) ||
                variance > (count + 1) * (1 + COUNT_SIGMA_TOLERANCE);
  }
  return vi_allreduce_max(cx, has_other) == 0 && vi_are_counts(cx, data);
}

/* The mean of the fitted rate's normal posterior truncated at zero, approximately. */
static double compute_positive_mean(double mean, double variance) {
  return (mean + sqrt(mean * mean + 2 * variance)) / 2;
}

static bool has_narrow_range(const vi_context *cx, const vi_row_errors *rows) {
  double max_rate = -INFINITY, min_rate = INFINITY;
  for (const vi_row_error *row = rows->items; row < rows->items + rows->count; row++) {
    max_rate = fmax(max_rate, row->fitted);
    min_rate = fmin(min_rate, row->fitted);
  }
  max_rate = vi_allreduce_max(cx, max_rate);
  min_rate = -vi_allreduce_max(cx, -min_rate);
  return min_rate > VI_MAX_LOW_COUNT_RATE && max_rate < VI_MIN_COUNT_RATE_RATIO * min_rate;
}

/* Outliers and a wrong variance function both enlarge most errors, so only a fraction need be small, or
 * differ little from their neighbours. */
bool vi_could_be_poisson(const vi_context *cx, const vi_row_errors *rows) {
  if (has_narrow_range(cx, rows))
    return false;
  enum { WEIGHT, SMALL, SMALL_DIFFERENCE, SQUARES, RATE, RATE_SQUARES, SUM_COUNT };
  double sums[SUM_COUNT] = {};
  for (const vi_row_error *row = rows->items; row < rows->items + rows->count; row++) {
    const double weight = vi_get_residual_weight(row);
    const double rate = compute_positive_mean(row->fitted, row->fitted_variance);
    const double square = vi_square(vi_get_noise_residual(row));
    sums[WEIGHT] += weight;
    const double difference = row > rows->items ? row->error - row[-1].error : INFINITY;
    sums[SMALL] += square < rate ? weight : 0;
    sums[SMALL_DIFFERENCE] += difference * difference < 2 * rate ? weight : 0;
    sums[SQUARES] += weight * square;
    sums[RATE] += weight * rate;
    sums[RATE_SQUARES] += weight * rate * rate;
  }
  vi_allreduce_sum(cx, sums, SUM_COUNT);
  /* The cube root of a chi-squared variable is nearly normal (Wilson and Hilferty). */
  const double root_sd = sqrt(2 * sums[RATE_SQUARES]) / sums[RATE] / 3;
  const double min_root = fmax(1 - root_sd * root_sd - VI_DISPERSION_Z_SCORE * root_sd, MIN_DISPERSION_ROOT);
  const bool is_too_smooth = cbrt(2 * sums[SQUARES] / sums[RATE]) < min_root;
  return !is_too_smooth &&
         fmax(sums[SMALL], sums[SMALL_DIFFERENCE]) > VI_MIN_SMALL_COUNT_ERROR_FRACTION * sums[WEIGHT];
}

static double get_gain(const vi_settings *settings) { return isnan(settings->gain) ? 1 : settings->gain; }

/* Read noise adds its variance to both the count and the rate. */
static double convert_to_count(const vi_settings *settings, double value) {
  return value / get_gain(settings) + vi_square(settings->read_noise / get_gain(settings));
}

double vi_compute_count_variance(const vi_settings *settings, const vi_row_error *row) {
  const double squared_gain = vi_square(get_gain(settings));
  const double rate =
      compute_positive_mean(convert_to_count(settings, row->fitted), row->fitted_variance / squared_gain);
  return squared_gain * (rate + MIN_RATE);
}

double vi_compute_count_correction(const vi_settings *settings, const vi_row_error *row) {
  const double count = fmax(convert_to_count(settings, row->datum), 0);
  const double rate = fmax(convert_to_count(settings, row->fitted), count > 0 ? MIN_RATE : 0);
  const double log_poisson =
      (count > 0 ? count * log(rate) : 0) - rate - vi_log_gamma(count + 1) - log(get_gain(settings));
  return log_poisson +
         (log(2 * M_PI * row->variance) + vi_square(row->datum - row->fitted) / row->variance) / 2;
}

/* The prediction is uncertain, so the rate minimises the deviance plus its own squared z-score. */
double vi_compute_count_score(const vi_settings *settings, const vi_row_error *row) {
  const double count = fmax(convert_to_count(settings, row->datum), 0);
  const double mean = fmax(convert_to_count(settings, row->datum - row->error), MIN_RATE);
  const double variance = row->cavity_variance / vi_square(get_gain(settings)) + 1e-6 * mean;
  const double linear_term = mean - variance;
  const double root = sqrt(linear_term * linear_term + 4 * count * variance);
  const double rate =
      linear_term >= 0 ? (linear_term + root) / 2 : 2 * count * variance / (root - linear_term);
  const double deviance = 2 * (rate - count + (count > 0 ? count * log(count / rate) : 0));
  return copysign(sqrt(fmax(deviance, 0) + vi_square(rate - mean) / variance), count - mean);
}

typedef struct {
  double weight, squares;
} square_sum;

static void add_square(square_sum *sum, double weight, double score) {
  sum->weight += weight;
  sum->squares += weight * score * score;
}

static bool has_unit_variance(square_sum sum, double z_score) {
  const double log_sd = log((sum.squares + 1) / (sum.weight + 1)) / 2;
  return fabs(log_sd) < log(VI_MAX_COUNT_DISPERSION) + z_score / sqrt(2 * sum.weight);
}

typedef struct {
  square_sum halves[2];                     /* of the inliers below and above their mean log rate */
  square_sum differences[2];                /* between neighbouring inliers, in the same halves */
  double outlier_count, outlier_pair_count; /* the pairs are neighbours of one sign */
} count_sums;

static double compute_mean_log_rate(const vi_context *cx, const vi_row_errors *rows) {
  double sums[2] = {};
  for (const vi_row_error *row = rows->items; row < rows->items + rows->count; row++)
    if (row->fitted >= MIN_TESTED_RATE) {
      sums[0]++;
      sums[1] += log(row->fitted);
    }
  vi_allreduce_sum(cx, sums, 2);
  return sums[1] / fmax(sums[0], 1);
}

static count_sums sum_scores(const vi_context *cx, const vi_row_errors *rows, const double *scores) {
  const double middle_rate = exp(compute_mean_log_rate(cx, rows));
  const double threshold = vi_get_outlier_threshold((size_t)rows->global_count);
  count_sums sums = {};
  for (size_t i = 0; i < rows->count; i++) {
    const vi_row_error *row = &rows->items[i];
    const double previous = i > 0 ? scores[i - 1] : NAN;
    const double difference = (scores[i] - previous) * M_SQRT1_2;
    const double weight = row->fitted >= MIN_TESTED_RATE ? vi_get_residual_weight(row) : 0;
    const bool is_outlier = fabs(scores[i]) > threshold;
    sums.outlier_count += is_outlier;
    sums.outlier_pair_count += is_outlier && fabs(previous) > threshold && previous * scores[i] > 0;
    if (!is_outlier)
      add_square(&sums.halves[row->fitted > middle_rate], weight, scores[i]);
    if (fabs(difference) < threshold)
      add_square(&sums.differences[row->fitted > middle_rate], weight / 2, difference);
  }
  vi_allreduce_sum(cx, (double *)&sums, sizeof sums / sizeof(double));
  return sums;
}

static bool has_poisson_dispersion(const square_sum halves[2]) {
  const square_sum total = {.weight = halves[0].weight + halves[1].weight,
                            .squares = halves[0].squares + halves[1].squares};
  return has_unit_variance(total, VI_DISPERSION_Z_SCORE) &&
         has_unit_variance(halves[0], VI_DISPERSION_Z_SCORE + 0.5) &&
         has_unit_variance(halves[1], VI_DISPERSION_Z_SCORE + 0.5);
}

/* Scores at low rates are all negative but for a few, so only the others are tested for correlation. */
static bool are_scores_correlated(const vi_context *cx, const vi_row_errors *rows, double *scores) {
  const double threshold = vi_get_outlier_threshold((size_t)rows->global_count);
  double count = 0;
  for (size_t i = 0; i < rows->count; i++) {
    const bool is_tested = rows->items[i].fitted >= MIN_TESTED_RATE && fabs(scores[i]) < threshold;
    scores[i] = is_tested ? scores[i] : 0;
    count += is_tested;
  }
  vi_allreduce_sum(cx, &count, 1);
  const double correlation = vi_compute_clipped_autocorrelation(cx, scores, rows->count, threshold);
  return correlation > VI_MAX_COUNT_CORRELATION + VI_DISPERSION_Z_SCORE / sqrt(count);
}

vi_status vi_test_counts(vi_context *cx, const vi_settings *settings, const vi_row_errors *rows,
                         vi_count_verdict *verdict) {
  VI_SCRATCH(scratch);
  double *scores = vi_allocate_doubles(&scratch, rows->count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t i = 0; i < rows->count; i++)
    scores[i] = vi_compute_count_score(settings, &rows->items[i]);
  const count_sums sums = sum_scores(cx, rows, scores);
  const double outlier_fraction = sums.outlier_count / rows->global_count;
  const double chance_pair_count = outlier_fraction * sums.outlier_count;
  const bool has_runs = are_scores_correlated(cx, rows, scores) ||
                        sums.outlier_pair_count > chance_pair_count + 3 * sqrt(chance_pair_count);
  if (outlier_fraction > VI_MAX_COUNT_OUTLIER_FRACTION)
    *verdict = VI_NOT_COUNTS;
  else if (has_runs)
    *verdict = has_poisson_dispersion(sums.differences) ? VI_COUNTS_WITH_MISFIT : VI_NOT_COUNTS;
  else
    *verdict = has_poisson_dispersion(sums.halves) ? VI_POISSON_COUNTS : VI_NOT_COUNTS;
  return VI_OK;
}
