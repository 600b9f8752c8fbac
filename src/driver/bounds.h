/* The uses of least squares within bounds. */
#ifndef VI_DRIVER_BOUNDS_H
#define VI_DRIVER_BOUNDS_H

#include "driver/steps.h"

/* Replaces the solution's fit with a point method's exact answer within the bounds. */
vi_status vi_fit_bounded_point(vi_context *cx, const vi_site_fit *fit);

/* True if there are bounds, and one free sigma without a prior of the user's. */
bool vi_can_inflate_sigma(const vi_site_fit *fit);

/* The residual sd of least squares within bounds, without the rows that `residuals`, unless nullptr, marks as
 * outliers. NaN if sigma cannot be inflated, or there is no such fit. */
vi_status vi_compute_reference_sigma(vi_context *cx, const vi_site_fit *fit, const vi_residuals *residuals,
                                     double *sigma);

vi_conjugate_model vi_fix_conjugate_sigma(const vi_conjugate_model *conjugate, double sigma);
void vi_note_fixed_sigma(const vi_site_fit *fit);

#endif
