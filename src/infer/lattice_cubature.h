/* Integration over theta for a prior with several weights, on an engine that has the evidence's value. */
#ifndef VI_INFER_LATTICE_CUBATURE_H
#define VI_INFER_LATTICE_CUBATURE_H

#include "infer/hyperparameter_integration.h"
#include "stats/cubature.h"

/* Raises the number of points in one round of an ordinary cubature, which is 0 for an expensive model. */
vi_status vi_adjust_lattice_point_count(vi_context *cx, const vi_approximation *mode, size_t *point_count);

/* As vi_integrate_density, with `point_count` points in all. */
vi_status vi_integrate_on_lattice(vi_context *cx, vi_pool *pool, const vi_mode_search *search,
                                  size_t point_count, const vi_point_observer *observer, vi_cubature *out);

#endif
