/* Peak detection, and a test of the grid's range, for a distribution on a 1-D grid. */
#ifndef VI_ASSESS_PEAKS_H
#define VI_ASSESS_PEAKS_H

#include "assess/derived.h"

/* The cells from `first` to `end` - 1, between two minima of |x| or changes of sign. */
typedef struct {
  size_t first, end, argmax;
  double area;
  double probability; /* the fraction of the draws that have a peak of this sign there */
} vi_peak;

/* Finds the peaks of `mean` that are probable enough to report. `draws` has a column for each draw. */
vi_status vi_find_peaks(vi_context *cx, vi_pool *pool, const vi_grid *grid, const double *mean,
                        vi_matrix draws, vi_peak **peaks, size_t *count);

/* Appends the quantities peakK_position, which is the centroid, and peakK_area, where K is `number`. */
vi_status vi_add_peak_quantities(vi_context *cx, const vi_grid *grid, const double *mean, const vi_peak *peak,
                                 size_t number, vi_quantity_list *list);

/* Warns if the area is concentrated at an end of the grid. `affected` names the quantities that this
 * biases. */
void vi_check_grid_edges(vi_solution *solution, const double *mean, const char *affected);

#endif
