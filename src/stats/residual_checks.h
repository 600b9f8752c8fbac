/* Tests for structure in a series of residuals, in linear time. A test fails only if its effect is both
 * significant and large, because enough data reject any model. */
#ifndef VI_STATS_RESIDUAL_CHECKS_H
#define VI_STATS_RESIDUAL_CHECKS_H

#include <stddef.h>

typedef struct {
  double statistic; /* NaN if there are too few residuals */
  bool is_rejected;
  size_t first, last; /* the rows of the longest run */
} vi_residual_test;

/* The longest run of one sign, in bits: -log2 of its probability. Each sign has the number of bits in
 * `sign_bits`, or 1 if that is nullptr. A zero ends a run. */
vi_residual_test vi_test_longest_run(const double *scores, const double *sign_bits, size_t count);

/* The power at low frequencies relative to white noise: the variance of sums over blocks of 2, 4, 8, ...
 * scores, divided by the block length times the scores' mean square. */
vi_residual_test vi_test_low_frequency_power(const double *scores, size_t count);

/* These divide the rows into quantile bins of `covariate`, or of the row index if it is nullptr. The first
 * statistic is the fraction of the scores' variance that the bins' means explain. The second is the ratio of
 * the largest mean magnitude of a bin to the smallest. */
vi_residual_test vi_test_mean_trend(const double *scores, const double *covariate, size_t count);
vi_residual_test vi_test_scale_trend(const double *scores, const double *covariate, size_t count);

/* True if the runs, the low-frequency power or the trend against `fitted`, which may be nullptr, reject white
 * noise. The scores may have any unit. */
bool vi_has_systematic_misfit(const double *scores, const double *fitted, size_t count);

#endif
