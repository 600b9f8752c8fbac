/* Marginals of bounded unknowns. In each component the marginal is the tilted distribution of expectation
 * propagation: the Gaussian cavity, truncated to [low, high]. */
#ifndef VI_INFER_POSTERIOR_TRUNCATED_MARGINALS_H
#define VI_INFER_POSTERIOR_TRUNCATED_MARGINALS_H

#include "infer/posterior/mixture.h"
#include "model/bounds.h"

/* Replaces the limits of the Gaussian intervals by the same quantiles of the truncated marginals. */
void vi_truncate_intervals(const vi_posterior *posterior, const vi_bounds *bounds, const double *prior_mean,
                           const vi_quantile_table *quantiles, const double *sd, vi_matrix intervals);

/* Maps each element of a draw from `component` to the same quantile of its truncated marginal (a Gaussian
 * copula). */
void vi_truncate_draw(const vi_posterior *posterior, const vi_bounds *bounds, size_t component,
                      vi_matrix draw);

#endif
