/* The noise of a new datum at a point where a nonlinear model is predicted. */
#ifndef VI_ASSESS_PREDICTION_NOISE_H
#define VI_ASSESS_PREDICTION_NOISE_H

#include "driver/fit.h"

/* If the noise differs between rows, a point takes that of the row with the nearest fitted value. */
typedef struct {
  const vi_solution *solution;
  const vi_settings *settings;
  double *fitted;  /* of the whitened rows */
  uint32_t *order; /* which sorts them; nullptr if all rows have the same noise */
} vi_prediction_noise;

vi_status vi_create_prediction_noise(vi_context *cx, vi_pool *pool, const vi_solution *solution,
                                     const vi_settings *settings, vi_prediction_noise *noise);

/* Draws one standardised error for each draw of the hyperparameters. */
void vi_draw_standard_errors(const vi_prediction_noise *noise, vi_sample sample, double *errors);

/* Adds the noise to each draw of the value at one point, whose posterior mean is `mean`. */
void vi_add_prediction_noise(const vi_prediction_noise *noise, vi_sample sample, const double *errors,
                             double mean, double *values);

/* For a point method: widens the value's summary to that of a new datum, by the delta method. */
vi_summary vi_widen_prediction(const vi_prediction_noise *noise, vi_summary value);

#endif
