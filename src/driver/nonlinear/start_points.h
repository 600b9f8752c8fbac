/* Starting points for the global search. Their scales come from the model, the data and the bounds. */
#ifndef VI_DRIVER_NONLINEAR_START_POINTS_H
#define VI_DRIVER_NONLINEAR_START_POINTS_H

#include "driver/nonlinear/separable.h"

/* Points in the order of their costs, of which only the best `x.cols` are kept. */
typedef struct {
  vi_matrix x;
  double *costs;
  size_t count;
} vi_start_list;

/* Returns minus the log posterior density, up to a constant, with sigma profiled out. */
double vi_compute_search_cost(const vi_nonlinear_data_set *set, const double *x, double misfit);

/* Projects x, and gives its cost, which is infinite if the model fails there. */
vi_status vi_evaluate_search_cost(vi_context *cx, const vi_projector *projector, double *x, double *cost);

/* Varies each nonlinear unknown of `centre` in turn over `count` values, and adds the local minima. */
vi_status vi_scan_unknowns(vi_context *cx, const vi_projector *projector, const vi_tangent *centre,
                           size_t count, vi_start_list *starts);

/* Adds `count` points at which all nonlinear unknowns of `centre` vary at random. */
vi_status vi_draw_start_points(vi_context *cx, const vi_projector *projector, const vi_tangent *centre,
                               size_t count, vi_start_list *starts);

/* The optimiser may have driven an unknown so far that the model no longer depends on it, as when a rate is
 * too fast for the data. This moves it back towards the user's start, to the edge of that plateau. */
vi_status vi_return_from_plateaus(vi_context *cx, const vi_nonlinear_data_set *set,
                                  const vi_tangent *tangent);

#endif
