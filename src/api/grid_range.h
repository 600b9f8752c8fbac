/* Chooses the range of a kernel's default grid, and says which other choices the evidence may make. */
#ifndef VI_API_GRID_RANGE_H
#define VI_API_GRID_RANGE_H

#include "api/kernel_model.h"

/* The part of the choice that does not depend on the data. It leaves zeros for the kernel's own default. */
vi_status vi_infer_extent(vi_context *cx, const vi_problem *problem, size_t row_count,
                          vi_pilot_estimate *extent);

/* For a kernel with compute_min_extent: selects the grid's last point, the background and the sign of x, and
 * fits that model. The result reports the posterior of that point as `dmax`. */
vi_status vi_fit_with_inferred_extent(vi_context *cx, vi_kernel_model model, vi_result **result);

/* True if the options leave it to the evidence whether there is a constant background, or whether x is
 * non-negative. */
bool vi_selects_background(const vi_kernel_model *model);
bool vi_selects_sign(const vi_kernel_model *model);

/* The log of the prior probability that there is a background, times its density. */
double vi_compute_background_log_prior(vi_matrix data, double background);

#endif
