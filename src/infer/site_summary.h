/* What a fit with sites reports of its hyperparameters and its rows. */
#ifndef VI_INFER_SITE_SUMMARY_H
#define VI_INFER_SITE_SUMMARY_H

#include "infer/approximation.h"
#include "infer/fit.h"
#include "stats/cubature.h"

/* In each of these, `is_matched` tells expectation propagation from variational Bayes. */

/* Gives the fit the noise model, the residuals and the warnings of the state at theta's mode. */
vi_status vi_summarise_state(vi_context *cx, const vi_approximation *q, bool is_matched, vi_fit *fit);

vi_status vi_summarise_hyperparameters(vi_context *cx, const vi_site_model *model,
                                       const vi_cubature *cubature, double level, bool is_matched,
                                       vi_fit *fit);

/* Both of the above. */
vi_status vi_summarise_sites(vi_context *cx, const vi_approximation *q, const vi_cubature *cubature,
                             double level, bool is_matched, vi_fit *fit);

vi_status vi_compute_site_residuals(vi_context *cx, vi_pool *pool, const vi_approximation *q, bool is_matched,
                                    vi_residuals *residuals);

bool vi_is_sigma_at_floor(const vi_approximation *q);

#endif
