/* The peaks of a distribution on two axes, whose second index is fastest. */
#ifndef VI_ASSESS_SURFACE_PEAKS_H
#define VI_ASSESS_SURFACE_PEAKS_H

#include "assess/derived.h"

typedef struct {
  double *weights;    /* the quadrature weights of its cells, and zero elsewhere */
  double probability; /* the fraction of the draws that have a local maximum there */
} vi_surface_peak;

/* Finds the peaks of `mean` by a watershed, in the order of their maxima along the first axis. `draws` has a
 * column for each draw. */
vi_status vi_find_surface_peaks(vi_context *cx, vi_pool *pool, const vi_grid *grid, const double *mean,
                                vi_matrix draws, vi_surface_peak **peaks, size_t *count);

/* Appends the three quantities in `names`: the sum with `weights`, and the geometric means along the two axes
 * under it. */
vi_status vi_add_region_quantities(vi_context *cx, const vi_grid *axes, const double *weights,
                                   const char *const *names, vi_quantity_list *list);

#endif
