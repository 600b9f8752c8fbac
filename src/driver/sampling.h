/* Decides when a fit goes on to the sampler, and gives it the chains. */
#ifndef VI_DRIVER_SAMPLING_H
#define VI_DRIVER_SAMPLING_H

#include "driver/steps.h"

/* Makes a sample the fit's posterior. The fit's pool must own it. */
vi_status vi_adopt_sample(vi_context *cx, vi_sample sample, double level, vi_fit *fit);

vi_chain_plan vi_make_chain_plan(const vi_settings *settings, const vi_solution *solution);

/* Makes the chains the fit's posterior, with a warning if they have not mixed. */
vi_status vi_adopt_chains(vi_context *cx, const vi_chains *chains, const vi_settings *settings, vi_fit *fit);

/* For a solution that holds the conjugate fit. */
vi_status vi_sample_conjugate(vi_context *cx, const vi_settings *settings, vi_solution *solution);

/* For a solution that holds the fit from `search`. It samples if the method is mcmc, or if that fit has a
 * caveat and chains are affordable. Otherwise the caveat becomes a warning. */
vi_status vi_sample_if_needed(vi_context *cx, vi_site_fit *site_fit, const vi_mode_search *search);

#endif
