/* The distribution function and quantiles of a finite location-scale mixture. */
#ifndef VI_STATS_MIXTURE_H
#define VI_STATS_MIXTURE_H

#include <stddef.h>

constexpr int VI_CDF_TABLE_CELLS = 256;

/* A tabulated distribution function. A library call for each component would dominate the run time. */
typedef struct {
  double cdf[VI_CDF_TABLE_CELLS + 1];
  double slope[VI_CDF_TABLE_CELLS + 1]; /* the derivative of the cdf with respect to the node index */
} vi_cdf_table;

void vi_tabulate_student_cdf(vi_cdf_table *table, double dof);

/* The distribution of sqrt(shape) log(G / shape), for G ~ Gamma(shape, 1). */
void vi_tabulate_log_gamma_cdf(vi_cdf_table *table, double shape);

typedef struct {
  const vi_cdf_table *table;
  size_t count;
  const double *weight;
  const double *location, *scale; /* a scale of 0 is a point mass */
} vi_mixture;

double vi_mixture_cdf(const vi_mixture *mixture, double x, double *density);

/* `standard_quantile` is the quantile of the tabulated distribution at `probability`. */
double vi_mixture_quantile(const vi_mixture *mixture, double probability, double standard_quantile);

#endif
