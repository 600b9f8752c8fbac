/* Integration of a log density with a small deterministic set of points around its mode. */
#ifndef VI_STATS_CUBATURE_H
#define VI_STATS_CUBATURE_H

#include "stats/log_density.h"

/* A callback for each evaluated point, before its state is freed. It may run on any thread. */
typedef struct {
  vi_status (*observe)(vi_context *cx, void *user, size_t index, const vi_density_point *point);
  void *user;
} vi_point_observer;

typedef struct {
  size_t count;
  double *weight; /* by point index: they sum to 1, and are 0 for points that the observer did not receive */
  /* A weighted sample of the density, one point in each column, for its marginals. */
  vi_matrix points;
  double *point_weight;
  double log_integral;
  double failed_fraction;  /* the fraction of the points that are near the mode and whose evaluation failed */
  bool has_spurious_point; /* a point exceeded VI_MAX_LOG_DENSITY_ABOVE_MODE, and was excluded */
} vi_cubature;

/* Returns the maximum number of points: every point index is below it. */
size_t vi_get_cubature_capacity(size_t dimension, size_t points_per_round);

/* Integrates by rounds of importance sampling. If `points_per_round` is 0 or the density is nearly Gaussian,
 * it uses only the mode and two points on each axis. `observer` may be nullptr. */
vi_status vi_integrate_density(vi_context *cx, vi_pool *pool, const vi_log_density *density,
                               const vi_laplace_approximation *laplace, size_t points_per_round,
                               const vi_point_observer *observer, vi_cubature *out);

#endif
