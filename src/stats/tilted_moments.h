/* Moment matching for power expectation propagation with a skew-t likelihood. The tilted distribution is the
 * Gaussian cavity times a power of the density; the matched Gaussian site gives it the same mean and
 * variance. */
#ifndef VI_STATS_TILTED_MOMENTS_H
#define VI_STATS_TILTED_MOMENTS_H

#include "stats/skew_t.h"

constexpr int VI_TILTED_LEVEL_COUNT = 4;
constexpr int VI_TILTED_NODE_COUNT = 384;

/* Nested uniform grids in asinh(u / width), on which the density is evaluated once for all sites. */
typedef struct {
  const vi_skew_t *distribution;
  double power;
  double width; /* the length scale of the density around 0 */
  /* The levels are stored consecutively, each with twice the spacing of the previous one. */
  double u[2 * VI_TILTED_NODE_COUNT], log_weight[2 * VI_TILTED_NODE_COUNT];
} vi_tilted_quadrature;

typedef struct {
  double mean, variance;                         /* of the cavity */
  double approximate_mean, approximate_variance; /* of the tilted distribution */
} vi_cavity;

/* The site exp(shift (u - m) - precision (u - m)^2 / 2), where m is the cavity's approximate_mean, and the
 * log of the tilted distribution's normaliser. */
typedef struct {
  double log_normaliser, shift, precision;
} vi_matched_site;

void vi_prepare_tilted_quadrature(vi_tilted_quadrature *rule, const vi_skew_t *distribution, double power);

/* `jet` is that of the log density at the approximate mean; the caller computes it for many sites at once.
 * The log normaliser is NaN if the cavity is invalid. */
vi_matched_site vi_match_tilted_moments(const vi_tilted_quadrature *rule, vi_cavity cavity, vi_jet jet);

#endif
