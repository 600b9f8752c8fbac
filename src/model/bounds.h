/* Box constraints low <= x <= high. They truncate the prior without renormalising it. */
#ifndef VI_MODEL_BOUNDS_H
#define VI_MODEL_BOUNDS_H

#include "base/pool.h"
#include <math.h>

/* The arrays cover all unknowns, or are nullptr if there are no bounds. An unknown that the prior fixes at
 * zero has low = high = 0. */
typedef struct {
  const double *low, *high;
  const double *shifted_low, *shifted_high; /* minus the prior mean */
} vi_bounds;

/* Fills the shifted bounds. `prior_mean` may be nullptr. */
vi_status vi_shift_bounds(vi_context *cx, vi_pool *pool, const double *prior_mean, size_t count,
                          vi_bounds *bounds);

/* Returns true if unknown j is not fixed and has a finite bound. */
static inline bool vi_has_finite_bound(const vi_bounds *bounds, size_t j) {
  return bounds->low && bounds->low[j] < bounds->high[j] &&
         (isfinite(bounds->low[j]) || isfinite(bounds->high[j]));
}

static inline double vi_clip_to_bounds(const vi_bounds *bounds, size_t j, double x) {
  if (!bounds->low)
    return x;
  if (x < bounds->low[j])
    return bounds->low[j];
  return x > bounds->high[j] ? bounds->high[j] : x;
}

#endif
