/* Expresses a model's bounds, prior mean and fixed ends in the terms of an adaptive problem. */
#ifndef VI_DRIVER_ADAPTIVE_BOUNDS_H
#define VI_DRIVER_ADAPTIVE_BOUNDS_H

#include "infer/adaptive/adaptive.h"
#include "model/model.h"

/* The model's bounds, or else x >= 0. An end that the kernel holds at zero takes its neighbour's bounds. */
vi_status vi_create_log_smooth_bounds(vi_context *cx, vi_pool *pool, const vi_model *model,
                                      vi_bounds *bounds);

/* Makes the problem's positive variable the distance from one bound, which must be the same for all unknowns,
 * relative to the prior mean's distance. It prefers the bound that `estimate` exceeds more. `is_supported`
 * is cleared if neither qualifies. */
vi_status vi_map_bounds(vi_context *cx, vi_pool *pool, const vi_model *model, const double *estimate,
                        vi_adaptive_problem *problem, bool *is_supported);

/* Gives the unknowns that the kernel holds at zero a scale of 0. */
vi_status vi_hold_fixed_unknowns(vi_context *cx, vi_pool *pool, const vi_model *model,
                                 vi_adaptive_problem *problem);

/* Of the rows of `draws`, which are x less `offset`, or x itself if that is nullptr. */
double vi_compute_feasible_fraction(const vi_model *model, vi_matrix draws, const double *offset);

#endif
