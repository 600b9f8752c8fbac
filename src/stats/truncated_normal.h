/* Truncated normal distributions, and normals tilted by a Laplace density. All are accurate far into the
 * tails. */
#ifndef VI_STATS_TRUNCATED_NORMAL_H
#define VI_STATS_TRUNCATED_NORMAL_H

#include <stddef.h>

typedef struct {
  double log_normaliser, mean, variance;
} vi_moments;

/* The moments of N(mean, variance) truncated to [lower, upper]. Either bound may be infinite. */
vi_moments vi_compute_truncated_moments(double mean, double variance, double lower, double upper);

/* The moments of the distribution proportional to N(x; mean, variance) exp(-rate |x|). */
vi_moments vi_compute_laplace_tilted_moments(double mean, double variance, double rate);

/* A mixture of normals that are all truncated to the same interval. */
typedef struct {
  size_t count;
  const double *weight, *mean, *variance;
  double lower, upper;
} vi_truncated_mixture;

/* The search starts at `initial_guess`, and stays within 100 times `approximate_sd` of it. */
double vi_truncated_mixture_quantile(const vi_truncated_mixture *mixture, double probability,
                                     double initial_guess, double approximate_sd);

#endif
