/* Queries of a solution's posterior, for every representation. */
#ifndef VI_DRIVER_SOLUTION_H
#define VI_DRIVER_SOLUTION_H

#include "driver/fit.h"
#include "infer/posterior/interface.h"

/* The view is valid until the solution is changed or moved. */
vi_posterior_view vi_get_posterior(const vi_solution *solution);
vi_posterior_info vi_get_posterior_info(const vi_solution *solution);

/* Fills the two columns of `moments` with the mean and sd of the fitted value in every row. */
vi_status vi_compute_fitted_moments(vi_context *cx, const vi_solution *solution, vi_matrix moments);

/* Fills fit.residuals for white Gaussian noise, in the fit's pool. */
vi_status vi_compute_residuals(vi_context *cx, vi_solution *solution);

/* Returns "none", "fitted", "smooth" or "column". */
const char *vi_get_scale_model_name(const vi_solution *solution);

/* Returns true if model selection, and not the user, chose the noise model. */
bool vi_is_noise_selected(const vi_solution *solution);

#endif
