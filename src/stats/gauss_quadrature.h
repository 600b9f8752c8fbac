/* Gaussian quadrature for a discrete measure. */
#ifndef VI_STATS_GAUSS_QUADRATURE_H
#define VI_STATS_GAUSS_QUADRATURE_H

#include "base/pool.h"

/* Computes a rule of `*node_count` nodes for the measure with `point_count` ascending `points`, whose
 * `weights` sum to 1. It reduces `*node_count` if the measure has fewer points of significant weight. */
vi_status vi_compute_gauss_quadrature(vi_context *cx, const double *points, const double *weights,
                                      size_t point_count, size_t *node_count, double *nodes,
                                      double *node_weights);

#endif
