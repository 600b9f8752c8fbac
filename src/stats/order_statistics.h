/* Order statistics. No value may be NaN. */
#ifndef VI_STATS_ORDER_STATISTICS_H
#define VI_STATS_ORDER_STATISTICS_H

#include "base/pool.h"
#include <stdint.h>

/* Returns the value of 0-based `rank`, and partitions `values` around it, like C++'s nth_element. */
double vi_select_order_statistic(double *values, size_t count, size_t rank);

/* Returns the upper median, and reorders `values`. */
static inline double vi_select_median(double *values, size_t count) {
  return vi_select_order_statistic(values, count, count / 2);
}

/* Computes the indices that sort `values` in ascending order. `count` must be below 2^32. */
vi_status vi_argsort(vi_context *cx, const double *values, size_t count, uint32_t *order);

/* Interpolates linearly between order statistics, as R and NumPy do by default. It reorders `values`. */
double vi_compute_quantile(double *values, size_t count, double probability);

#endif
