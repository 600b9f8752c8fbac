/* Fits one noise model on a dense engine, in a basis that is accurate at the eta that it finds. */
#ifndef VI_DRIVER_DENSE_CANDIDATE_H
#define VI_DRIVER_DENSE_CANDIDATE_H

#include "driver/steps.h"

vi_status vi_fit_dense_candidate(vi_context *cx, vi_site_fit *fit, vi_candidate_request request,
                                 vi_mode_search *search);

/* The same state, in a basis that is accurate down to `eta`. */
vi_status vi_change_basis(vi_context *cx, vi_site_fit *fit, const vi_approximation *source, double eta,
                          vi_approximation **moved);

#endif
