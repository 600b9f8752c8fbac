/* The posterior mode of x, with the hyperparameters at their posterior medians. */
#ifndef VI_DRIVER_MAP_ESTIMATE_H
#define VI_DRIVER_MAP_ESTIMATE_H

#include "driver/fit.h"

/* True if --method map reports this mode as the mean, with the hyperparameters and the sds of `refined`. */
static inline bool vi_reports_mode(const vi_model *model, const vi_settings *settings) {
  return settings->method == VI_MAP && model->prior.ops == &vi_laplace_prior && !model->nonlinear;
}

/* `mean` and `sd` are the solution's. `mode` may be `mean`. */
vi_status vi_compute_map_estimate(vi_context *cx, const vi_solution *solution, const double *mean,
                                  const double *sd, double *mode);

#endif
