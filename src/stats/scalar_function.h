/* Root finding, maximisation and quadrature for a function of one variable that is evaluated in batches. */
#ifndef VI_STATS_SCALAR_FUNCTION_H
#define VI_STATS_SCALAR_FUNCTION_H

#include "base/pool.h"

typedef struct {
  void (*evaluate)(const void *state, const double *nodes, size_t count, double *values);
  const void *state;
} vi_scalar_function;

/* Returns the first zero crossing of a function that is positive at `lower`, to 1e-12. */
double vi_find_zero_crossing(vi_scalar_function function, double lower, double upper);

/* Returns the maximiser of a function that is unimodal on [lower, upper]. */
double vi_find_argmax(vi_scalar_function function, double lower, double upper);

/* The values of a function on a uniform grid. */
typedef struct {
  size_t count;
  double step;
  double *node;
  double *value;
} vi_function_table;

/* Tabulates the function on [lower, upper], endpoints included, with a spacing of at most `max_step`. */
vi_status vi_tabulate_function(vi_context *cx, vi_pool *pool, vi_scalar_function function, double lower,
                               double upper, double max_step, vi_function_table *table);

/* Tabulates `log_density` so that the trapezoid rule integrates its exponential over [lower, upper] to about
 * six digits. The table covers all significant modes, and omits the negligible tails. */
vi_status vi_tabulate_log_density(vi_context *cx, vi_pool *pool, vi_scalar_function log_density, double lower,
                                  double upper, vi_function_table *table);

/* Returns the index of the largest value, ignoring NaN. */
size_t vi_find_table_argmax(const vi_function_table *table);

/* Computes the normalised trapezoid weights of exp(value), and returns the log of its integral. */
double vi_compute_trapezoid_weights(const vi_function_table *table, double *weight);

/* Returns a quantile of the density exp(value). `weight` is the output of vi_compute_trapezoid_weights. */
double vi_compute_table_quantile(const vi_function_table *table, const double *weight, double probability);

#endif
