/* Sample autocovariances of time series. */
#ifndef VI_STATS_AUTOCOVARIANCE_H
#define VI_STATS_AUTOCOVARIANCE_H

#include "base/matrix.h"

/* Computes the biased estimate at lags 0 to lag_count - 1, averaged over the columns of `centred`, each of
 * which has mean 0. A lag beyond the length of the series gives 0. */
vi_status vi_compute_autocovariance(vi_context *cx, vi_matrix centred, size_t lag_count, double *covariance);

#endif
