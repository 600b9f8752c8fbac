/* Corrects the posterior of a linearised model for the remainder of the linearisation. */
#ifndef VI_DRIVER_NONLINEAR_CORRECTION_H
#define VI_DRIVER_NONLINEAR_CORRECTION_H

#include "driver/nonlinear/global_search.h"

/* True for a cheap model with few parameters, whose prior has no weight. */
bool vi_can_sample_directly(const vi_nonlinear_data_set *set);

/* True for white Gaussian noise with one scale. */
bool vi_has_plain_noise(const vi_solution *solution);

/* `solution` solves the linearised problem on entry. It may be replaced by one whose pool `owner` retains. */
vi_status vi_correct_linearisation(vi_context *cx, vi_pool *owner, const vi_nonlinear_data_set *set,
                                   const vi_linearised_problem *linear, const vi_search_findings *findings,
                                   vi_solution *solution);

#endif
