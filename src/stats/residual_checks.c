/* The scores are clipped at a multiple of their mean magnitude, so that the chi-squared approximations hold
 * for heavy-tailed and skewed noise too. */
#include "stats/residual_checks.h"

#include "base/policy.h"
#include "base/simd.h"
#include "stats/distributions.h"
#include "stats/order_statistics.h"
#include <math.h>

/* In mean magnitudes; it is 2.8 sds of a normal distribution. */
static constexpr double CLIPPING_LIMIT = 3.5;

static constexpr size_t MAX_BLOCK_LEVELS = 8;
static constexpr size_t MIN_BLOCK_COUNT = 3;
static constexpr size_t MIN_BIN_SIZE = 12;
static constexpr size_t MAX_EQUAL_BINS = 6;
static constexpr size_t QUANTILE_SAMPLE_SIZE = 251;

/* From this size on, the top quantile has its own bin, because a sparse signal occupies few rows. */
static constexpr size_t MIN_COUNT_FOR_TOP_BIN = 1000;
static constexpr double TOP_BIN_PROBABILITY = 0.97;

static double compute_clipping_limit(const double *scores, size_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < count; i++)
    sum += fabs(scores[i]);
  return CLIPPING_LIMIT * sum / (double)count;
}

static double clip_score(double score, double limit) {
  const double capped = score < limit ? score : limit;
  return capped > -limit ? capped : -limit;
}

static bool is_chi_squared_significant(double statistic, double dof, double significance) {
  return statistic > dof && 1 - vi_gamma_cdf(statistic / 2, dof / 2) < significance;
}

vi_residual_test vi_test_longest_run(const double *scores, const double *sign_bits, size_t count) {
  vi_residual_test test = {};
  size_t first = 0;
  double run_bits = 0;
  for (size_t i = 0; i < count; i++) {
    const bool continues_run = i > 0 && scores[i] * scores[i - 1] > 0;
    first = continues_run ? first : i;
    run_bits = run_bits * continues_run + (sign_bits ? sign_bits[i] : 1);
    if (run_bits > test.statistic)
      test = (vi_residual_test){.statistic = run_bits, .first = first, .last = i};
  }
  test.is_rejected = test.statistic > log2((double)count) + VI_SIGN_RUN_MARGIN;
  return test;
}

/* squares[level] is the sum of squares of the sums over complete blocks of 2^level scores. */
static void sum_block_squares(const double *scores, size_t count, double squares[MAX_BLOCK_LEVELS + 1]) {
  constexpr size_t max_length = (size_t)1 << MAX_BLOCK_LEVELS;
  const double limit = compute_clipping_limit(scores, count);
  for (size_t first = 0; first < count; first += max_length) {
    double sums[max_length];
    size_t length = vi_min(max_length, count - first);
    for (size_t i = 0; i < length; i++)
      sums[i] = clip_score(scores[first + i], limit);
    for (size_t level = 0; length > 0; level++) {
      for (size_t i = 0; i < length; i++)
        squares[level] += vi_square(sums[i]);
      length /= 2;
      for (size_t i = 0; i < length; i++)
        sums[i] = sums[2 * i] + sums[2 * i + 1];
    }
  }
}

vi_residual_test vi_test_low_frequency_power(const double *scores, size_t count) {
  double squares[MAX_BLOCK_LEVELS + 1] = {};
  sum_block_squares(scores, count, squares);
  size_t level_count = 0;
  while (level_count < MAX_BLOCK_LEVELS && count >> (level_count + 1) >= MIN_BLOCK_COUNT)
    level_count++;
  vi_residual_test test = {.statistic = NAN};
  for (size_t level = 1; level <= level_count && squares[0] > 0; level++) {
    const double block_count = (double)(count >> level);
    const double ratio = squares[level] * (double)count / (ldexp(block_count, (int)level) * squares[0]);
    test.statistic = fmax(test.statistic, ratio);
    if (ratio > VI_MAX_LOW_FREQUENCY_POWER &&
        is_chi_squared_significant(ratio * block_count, block_count,
                                   VI_CHECK_SIGNIFICANCE / (double)level_count))
      test.is_rejected = true;
  }
  return test;
}

typedef struct {
  size_t edge_count;
  double edges[MAX_EQUAL_BINS];
} bin_edges;

static bin_edges find_bin_edges(const double *covariate, size_t count) {
  const size_t bin_count = vi_min(count / MIN_BIN_SIZE, MAX_EQUAL_BINS);
  const size_t sample_size = vi_min(count, QUANTILE_SAMPLE_SIZE);
  double sample[QUANTILE_SAMPLE_SIZE];
  for (size_t k = 0; covariate && k < sample_size; k++)
    sample[k] = covariate[k * count / sample_size];
  bin_edges bins = {.edge_count = bin_count - (count < MIN_COUNT_FOR_TOP_BIN)};
  for (size_t k = 0; k < bins.edge_count; k++) {
    const double probability = k + 1 < bin_count ? (double)(k + 1) / (double)bin_count : TOP_BIN_PROBABILITY;
    const size_t rank = (size_t)(probability * (double)sample_size);
    bins.edges[k] =
        covariate ? vi_select_order_statistic(sample, sample_size, rank) : probability * (double)count;
  }
  return bins;
}

typedef struct {
  double explained_fraction, min_mean, max_mean;
  bool is_significant;
} variance_analysis;

/* One-way analysis of variance. Under permutation, (n - 1) R^2 is nearly chi-squared. */
static variance_analysis analyse_variance(const double *scores, const double *covariate, size_t count,
                                          bool uses_magnitudes) {
  const double limit = compute_clipping_limit(scores, count);
  const bin_edges bins = find_bin_edges(covariate, count);
  double sums[MAX_EQUAL_BINS + 1] = {}, sizes[MAX_EQUAL_BINS + 1] = {};
  double total = 0, squares = 0;
  for (size_t i = 0; i < count; i++) {
    const double position = covariate ? covariate[i] : (double)i;
    const double value = clip_score(uses_magnitudes ? fabs(scores[i]) : scores[i], limit);
    size_t bin = 0;
    for (size_t k = 0; k < bins.edge_count; k++)
      bin += position >= bins.edges[k];
    sums[bin] += value;
    sizes[bin]++;
    total += value;
    squares += value * value;
  }
  variance_analysis analysis = {.min_mean = INFINITY, .max_mean = -INFINITY};
  double explained = 0, dof = -1;
  for (size_t bin = 0; bin <= bins.edge_count; bin++) {
    if (sizes[bin] == 0)
      continue;
    const double mean = sums[bin] / sizes[bin];
    explained += sizes[bin] * vi_square(mean - total / (double)count);
    analysis.min_mean = fmin(analysis.min_mean, mean);
    analysis.max_mean = fmax(analysis.max_mean, mean);
    dof++;
  }
  analysis.explained_fraction = explained / (squares - total * total / (double)count);
  analysis.is_significant =
      dof > 0 && is_chi_squared_significant((double)(count - 1) * analysis.explained_fraction, dof,
                                            VI_CHECK_SIGNIFICANCE);
  return analysis;
}

vi_residual_test vi_test_mean_trend(const double *scores, const double *covariate, size_t count) {
  if (count < 2 * MIN_BIN_SIZE)
    return (vi_residual_test){.statistic = NAN};
  const variance_analysis analysis = analyse_variance(scores, covariate, count, false);
  return (vi_residual_test){.statistic = analysis.explained_fraction,
                            .is_rejected = analysis.is_significant &&
                                           analysis.explained_fraction > VI_MAX_TREND_VARIANCE_FRACTION};
}

vi_residual_test vi_test_scale_trend(const double *scores, const double *covariate, size_t count) {
  if (count < 2 * MIN_BIN_SIZE)
    return (vi_residual_test){.statistic = NAN};
  const variance_analysis analysis = analyse_variance(scores, covariate, count, true);
  const double ratio = analysis.max_mean / analysis.min_mean;
  return (vi_residual_test){.statistic = ratio,
                            .is_rejected = analysis.is_significant && ratio > VI_MAX_RESIDUAL_SCALE_RATIO};
}

bool vi_has_systematic_misfit(const double *scores, const double *fitted, size_t count) {
  return vi_test_longest_run(scores, nullptr, count).is_rejected ||
         vi_test_low_frequency_power(scores, count).is_rejected ||
         (fitted && vi_test_mean_trend(scores, fitted, count).is_rejected);
}
