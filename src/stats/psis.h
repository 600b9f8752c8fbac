/* Pareto-smoothed importance sampling (PSIS; Vehtari, Simpson, Gelman, Yao and Gabry, 2024), and pointwise
 * predictive scores. The conventions are those of R's loo package, with a relative efficiency of 1. */
#ifndef VI_STATS_PSIS_H
#define VI_STATS_PSIS_H

#include "base/policy.h"
#include "base/pool.h"

/* Converts log weights, in place, to weights that sum to 1. */
void vi_normalise_log_weights(double *values, size_t count);

/* Systematic resampling with a fixed offset: index i appears about count * weights[i] times in `indices`. */
void vi_resample_systematic(const double *weights, size_t weight_count, size_t count, size_t *indices);

/* Converts log ratios, in place, to smoothed and normalised log weights. `pareto_k` is infinite if there are
 * too few draws to estimate it. */
vi_status vi_smooth_importance_ratios(vi_context *cx, double *log_ratios, size_t count, double *pareto_k);

/* Computes one datum's WAIC and PSIS leave-one-out terms from its log likelihood in each of `count` draws. */
vi_status vi_compute_pointwise_elpd(vi_context *cx, const double *log_likelihood, size_t count,
                                    vi_datum_score *score);

#endif
