/* Summary statistics and tests of a univariate sample. */
#ifndef VI_STATS_SAMPLE_STATISTICS_H
#define VI_STATS_SAMPLE_STATISTICS_H

#include "base/matrix.h"

/* The standard deviations use the divisor count - 1. */
void vi_compute_mean_and_sd(const double *values, size_t count, double *mean, double *sd);
void vi_compute_column_moments(vi_matrix a, double *mean, double *sd);

/* Centres `values` in place, and returns their mean. */
double vi_subtract_mean(double *values, size_t count);

/* Tests whether the sample is normal with any mean and variance. A sample too small to test has p_value 1. */
vi_status vi_test_normality(vi_context *cx, const double *values, size_t count, double *p_value);

/* If the sample has many ties and all its differences are multiples of one step, sets `step` to that, and
 * otherwise to 0. */
vi_status vi_detect_quantisation_step(vi_context *cx, const double *values, size_t count, double *step);

/* Scales of data that no outlier moves, over all ranks. */
typedef struct {
  double magnitude, variation; /* about zero, and about the median */
  /* The floor of the noise's sd. A flat prior on its logarithm is improper once many rows are fitted exactly.
   * The floor follows the variation and the rounding of the data, and not their offset. */
  double min_sigma;
} vi_data_scales;

vi_status vi_measure_data_scales(vi_context *cx, const double *values, size_t count, vi_data_scales *scales);

/* Computes the mean, sd, median and central interval of probability `level` of transform(values). `transform`
 * must be increasing, and `weights` must sum to 1. */
vi_status vi_summarise_weighted_sample(vi_context *cx, const double *values, const double *weights,
                                       size_t count, double (*transform)(double), double level,
                                       vi_summary *summary);

/* Computes the same statistics for equally weighted draws. */
vi_status vi_summarise_draws(vi_context *cx, const double *draws, size_t count, double level,
                             vi_summary *summary);

#endif
