/* A posterior for an expensive model that no quadratic approximates. */
#ifndef VI_DRIVER_NONLINEAR_STATISTICAL_LINEARISATION_H
#define VI_DRIVER_NONLINEAR_STATISTICAL_LINEARISATION_H

#include "driver/nonlinear/importance_check.h"

/* It needs a covariance of all rows. */
constexpr int VI_ENSEMBLE_ROWS = 4000;

/* Starts from the latest trials. The sample is in their pool, and takes its noise from `noises`. */
vi_status vi_run_statistical_linearisation(vi_context *cx, vi_evaluated_draws *trials,
                                           const vi_linearised_problem *linear, vi_sample noises,
                                           vi_sample *sample);

#endif
