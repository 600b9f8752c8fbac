/* Runs of equal values in a measured series, which indicate coarse rounding or clipping. */
#ifndef VI_STATS_TIED_RUNS_H
#define VI_STATS_TIED_RUNS_H

#include "base/pool.h"

typedef struct {
  double rounding_step; /* if rounding exceeds the noise; else 0 */
  bool has_spikes;      /* the rounded series has jumps, which may be outliers */
  double clipped_value; /* if a noisy series repeats a value, as a saturated detector does; else NaN */
} vi_tied_runs;

/* Replaces by NaN the clipped values, or all but two values of each long run that rounding causes. */
vi_status vi_find_tied_runs(vi_context *cx, double *values, size_t count, vi_tied_runs *runs);

/* Estimates the sd of white noise on a smooth series. It is NaN if the series is not of that kind. */
vi_status vi_estimate_series_noise(vi_context *cx, const double *values, size_t count, double *sd);

#endif
