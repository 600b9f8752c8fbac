/* Rank-normalised split R-hat and effective sample size. Each chain is split in two, and the draws are
 * replaced by the normal scores of their ranks. With the within-chain variance W and the pooled variance V,
 *
 *   R-hat = sqrt(V / W),   ESS = n / (1 + 2 sum_k rho_k),   rho_k = 1 - (W - autocovariance_k) / V,
 *
 * where the sum is truncated by Geyer's initial monotone sequence. */
#include "stats/rhat_ess.h"

#include "stats/autocovariance.h"
#include "stats/distributions.h"
#include "stats/order_statistics.h"
#include "stats/sample_statistics.h"
#include <math.h>

/* Splitting drops the middle draw of a chain of odd length. */
static size_t count_split_draws(const vi_rank_normaliser *normaliser) {
  return normaliser->chain_length / 2 * 2 * normaliser->chain_count;
}

/* Blom's score of a 0-based rank. */
static double compute_normal_score(double rank, size_t count) {
  return vi_student_quantile((rank + 0.625) / ((double)count + 0.25), INFINITY);
}

vi_status vi_create_rank_normaliser(vi_context *cx, vi_pool *pool, size_t chain_length, size_t chain_count,
                                    vi_rank_normaliser *normaliser) {
  *normaliser = (vi_rank_normaliser){.chain_length = chain_length, .chain_count = chain_count};
  if (chain_length < VI_MIN_CHAIN_LENGTH || (double)chain_length * (double)chain_count > UINT32_MAX)
    return VI_INPUT_ERROR(
        cx,
        "the convergence tests need at least %d draws in each chain, and at most 4e9 in total; "
        "there are %zu chains of %zu draws",
        VI_MIN_CHAIN_LENGTH, chain_count, chain_length);
  const size_t count = count_split_draws(normaliser);
  double *scores = vi_allocate_doubles(pool, count);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t rank = 0; rank < count / 2; rank++) {
    scores[rank] = compute_normal_score((double)rank, count);
    scores[count - 1 - rank] = -scores[rank];
  }
  normaliser->normal_score = scores;
  return VI_OK;
}

/* `order` sorts `values`. Tied values get the score of their mean rank. */
static void assign_normal_scores(const vi_rank_normaliser *normaliser, const double *values,
                                 const uint32_t *order, double *scores) {
  const size_t count = count_split_draws(normaliser);
  for (size_t first = 0, end = 0; first < count; first = end) {
    while (end < count && values[order[end]] == values[order[first]])
      end++;
    const size_t twice_rank = first + end - 1;
    const double score = twice_rank % 2 ? compute_normal_score((double)twice_rank / 2, count)
                                        : normaliser->normal_score[twice_rank / 2];
    for (size_t k = first; k < end; k++)
      scores[order[k]] = score;
  }
}

/* Replaces the values by their absolute deviations from the median. The two halves of `order` then run in
 * opposite directions, and merging them gives `folded_order` without another sort. */
static void fold_about_median(double *values, const uint32_t *order, size_t count, uint32_t *folded_order) {
  const double median = (values[order[count / 2 - 1]] + values[order[count / 2]]) / 2;
  for (size_t i = 0; i < count; i++)
    values[i] = fabs(values[i] - median);
  size_t below = count / 2;
  size_t above = count / 2;
  for (size_t k = 0; k < count; k++) {
    const bool takes_lower = above == count || (below > 0 && values[order[below - 1]] < values[order[above]]);
    folded_order[k] = takes_lower ? order[--below] : order[above++];
  }
}

typedef struct {
  double within; /* W: the mean of the split chains' variances */
  double pooled; /* V: also includes the variance between their means */
} variance_components;

/* Centres each column of `chains` in place. The means' variance uses Welford's update. */
static variance_components decompose_variance(vi_matrix chains) {
  const double length = (double)chains.rows;
  const double chain_count = (double)chains.cols;
  double grand_mean = 0;
  double between_squares = 0;
  for (size_t j = 0; j < chains.cols; j++) {
    const double deviation = vi_subtract_mean(vi_get_column(chains, j), chains.rows) - grand_mean;
    grand_mean += deviation / (double)(j + 1);
    between_squares += deviation * deviation * (double)j / (double)(j + 1);
  }
  const double within_squares = vi_sum_squares(chains) / chain_count;
  return (variance_components){.within = within_squares / (length - 1),
                               .pooled = within_squares / length + between_squares / (chain_count - 1)};
}

/* Returns the integrated autocorrelation time, or NaN if Geyer's sequence needs more than `lag_count` lags.
 */
static double estimate_autocorrelation_time(const double *covariance, size_t lag_count, size_t length,
                                            variance_components variance) {
  double time = -1;
  double even_rho = 1;
  double min_pair_sum = INFINITY;
  for (size_t lag = 1; lag < lag_count; lag += 2) {
    const double pair_sum = even_rho + 1 - (variance.within - covariance[lag]) / variance.pooled;
    if (pair_sum <= 0 || lag + 3 >= length)
      return time + (even_rho > 0 || pair_sum >= 0 ? even_rho : 0);
    min_pair_sum = fmin(min_pair_sum, pair_sum);
    time += 2 * min_pair_sum;
    even_rho = lag + 1 < lag_count ? 1 - (variance.within - covariance[lag + 1]) / variance.pooled : NAN;
  }
  return NAN;
}

/* Most chains need few lags, so their number starts small and grows until the sequence terminates. */
static vi_status estimate_ess(vi_context *cx, vi_matrix centred, variance_components variance, double *ess) {
  VI_SCRATCH(scratch);
  double *covariance = vi_allocate_doubles(&scratch, centred.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  double time = variance.pooled > 0 ? NAN : 1;
  size_t max_lag_count = 12;
  while (isnan(time)) {
    const size_t lag_count = vi_min(max_lag_count, centred.rows);
    VI_TRY(vi_compute_autocovariance(cx, centred, lag_count, covariance));
    time = estimate_autocorrelation_time(covariance, lag_count, centred.rows, variance);
    max_lag_count = max_lag_count < 100 ? 4 * max_lag_count : centred.rows;
  }
  const double count = (double)(centred.rows * centred.cols);
  *ess = count / fmax(time, 1 / log10(count));
  return VI_OK;
}

/* The minimum ESS of the indicators of the 5% and 95% quantiles. `workspace` has the size of `draws`, and
 * `indicators` is workspace of the shape of the split chains. */
static vi_status estimate_tail_ess(vi_context *cx, vi_matrix draws, const double *split_draws,
                                   double *workspace, vi_matrix indicators, double *ess) {
  static const double PROBABILITIES[] = {0.05, 0.95};
  *ess = INFINITY;
  vi_copy_matrix(draws, vi_as_column(workspace, draws.rows));
  for (size_t k = 0; k < VI_COUNT(PROBABILITIES); k++) {
    const double quantile = vi_compute_quantile(workspace, draws.rows, PROBABILITIES[k]);
    for (size_t i = 0; i < indicators.rows * indicators.cols; i++)
      indicators.values[i] = split_draws[i] <= quantile;
    const variance_components variance = decompose_variance(indicators);
    double quantile_ess;
    VI_TRY(estimate_ess(cx, indicators, variance, &quantile_ess));
    *ess = fmin(*ess, quantile_ess);
  }
  return VI_OK;
}

vi_status vi_compute_rhat_and_ess(vi_context *cx, const vi_rank_normaliser *normaliser, const double *draws,
                                  vi_mixing *mixing) {
  VI_SCRATCH(scratch);
  const size_t length = normaliser->chain_length;
  const size_t split_length = length / 2;
  const size_t count = count_split_draws(normaliser);
  const vi_matrix all_draws = vi_as_column(draws, length * normaliser->chain_count);
  const vi_matrix split = vi_allocate_matrix(&scratch, split_length, 2 * normaliser->chain_count);
  const vi_matrix scores = vi_allocate_matrix(&scratch, split_length, split.cols);
  uint32_t *order = vi_allocate(&scratch, 2 * count, sizeof *order);
  double *workspace = vi_allocate_doubles(&scratch, all_draws.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t j = 0; j < split.cols; j++) {
    const size_t first = j / 2 * length + j % 2 * (length - split_length);
    vi_copy_matrix(vi_view_rows(all_draws, first, split_length), vi_view_columns(split, j, 1));
  }
  VI_TRY(estimate_tail_ess(cx, all_draws, split.values, workspace, scores, &mixing->tail_ess));

  VI_TRY(vi_argsort(cx, split.values, count, order));
  assign_normal_scores(normaliser, split.values, order, scores.values);
  const variance_components bulk = decompose_variance(scores);
  VI_TRY(estimate_ess(cx, scores, bulk, &mixing->bulk_ess));

  uint32_t *folded_order = order + count;
  fold_about_median(split.values, order, count, folded_order);
  assign_normal_scores(normaliser, split.values, folded_order, scores.values);
  const variance_components folded = decompose_variance(scores);
  mixing->r_hat = sqrt(fmax(bulk.pooled / bulk.within, folded.pooled / folded.within));
  return VI_OK;
}

void vi_accumulate_worst_mixing(vi_mixing *worst, vi_mixing other) {
  worst->r_hat = fmax(worst->r_hat, other.r_hat);
  worst->bulk_ess = fmin(worst->bulk_ess, other.bulk_ess);
  worst->tail_ess = fmin(worst->tail_ess, other.tail_ess);
}
