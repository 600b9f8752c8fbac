/* Cell weights for compact sources. Under a stationary prior, smooth data are explained by a long length or
 * by variance at the greatest depth, and never by a small body. */
#ifndef VI_INFER_FIELD_FOCUSING_H
#define VI_INFER_FIELD_FOCUSING_H

#include "infer/field/shape_evidence.h"

typedef struct {
  double *weights;
  vi_amplitude_fit fit; /* under those weights */
} vi_focused_prior;

/* Starts from the weights `initial`. `sigma` is NaN if it is free. */
vi_status vi_focus_prior(vi_context *cx, vi_pool *pool, const vi_grid *grid, vi_field_sketch sketch,
                         const vi_matern_shape *shape, const double *initial, double sigma,
                         vi_focused_prior *focused);

#endif
